"""The kit, written for small networks, and run by a Python that can't import TVM or relayq."""

import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.kit import jobs
from benchmarks.kit.folder import write_kit
from relayq.compat import gpu
from relayq.compiler.cuda import machine
from relayq.compiler.cuda.matmul import tiling
from tests import decoders
from tests.gpu import cases

pytestmark = [
    pytest.mark.parametrize("cuda", [80], indirect=True),
    pytest.mark.skipif(not gpu.can_generate_cuda(), reason="needs nvcc, and a TVM that generates CUDA"),
]
TRANSFORMER = {"kind": "transformer", "layers": 1, "width": 64, "heads": 2}


def run(kit, *flags):
    (blocked := kit.with_name("blocked")).mkdir(exist_ok=True)
    for name in ("tvm", "relayq"):
        (blocked / f"{name}.py").write_text("raise ImportError")
    command = [sys.executable, kit, "--repeats", "2", *flags]
    return subprocess.run(
        command, cwd=kit.parent, env={**os.environ, "PYTHONPATH": blocked}, capture_output=True, text=True
    )


def plant(kit, right, wrong):
    with zipfile.ZipFile(kit / "kernels.zip") as archive:
        sources = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(kit / "kernels.zip", "w") as archive:
        for name, text in sources.items():
            archive.writestr(name, text.replace(right, wrong))


@pytest.mark.slow
def test_from_writing_to_results(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "BLOCKS", tiling.BLOCKS[-1:])
    monkeypatch.setattr(tiling, "SPLITS", (1, 2))
    kit, device = tmp_path / "kit", replace(machine.describe({"arch": "sm_80"}), processors=8)
    work = [jobs.with_open_shapes("rows", cases.open_rows(), (3,)), *jobs.network("tiny", TRANSFORMER, [(4, 5, 64)])]
    write_kit(kit, work, device)
    with pytest.raises(FileExistsError, match="name a new folder"):
        write_kit(kit, work, device)

    done = run(kit)
    assert done.returncode == 0, done.stdout + done.stderr
    rows, tiny = json.loads((tmp_path / "results.json").read_text())["jobs"]
    assert (rows["mismatches"], tiny["mismatches"]) == ([], [])
    [down] = (step for step in tiny["steps"] if step["name"] == "0.down")
    assert down["product"] == [20, 256, 64]
    assert [(x["splits"], x["mismatch"], x["us"] > 0) for x in down["tilings"]] == [(1, "", True), (2, "", True)]
    assert "No job has 'huge'" in run(kit, "--only", "huge").stderr

    # Only tilings that the model doesn't use are wrong, and then a kernel that it does use.
    plant(kit, "count - 1) == count - 1", "count - 1) == 0")
    done = run(kit, "--only", "tiny")
    assert done.returncode == 1
    assert "WRONG: tiny, 4 x 5 tokens, 0.down in tiles of 32x32/2" in done.stdout
    assert "tokens: matches" in done.stdout
    plant(kit, "__shfl_xor_sync(", "0 * __shfl_xor_sync(")
    done = run(kit, "--only", "rows", "--check")
    assert (done.returncode, "WRONG: open rows at (3,), output 0: 72 of 72" in done.stdout) == (1, True)


@pytest.mark.slow
def test_a_decoder_and_a_layer_in_groups(cuda, tmp_path):
    kit, device = tmp_path / "kit", replace(machine.describe({"arch": "sm_80"}), processors=8)
    work = [*jobs.decoder(decoders.Sizes(layers=1), 4, [(9, 0), (1, 40)]), *jobs.grouped_layer(128, 4, [1])]
    write_kit(kit, work, device)
    done = run(kit)
    assert done.returncode == 0, done.stdout + done.stderr
    prompt, token, layer = json.loads((tmp_path / "results.json").read_text())["jobs"]
    products = [{x["name"]: x["product"] for x in job["steps"] if "product" in x} for job in (prompt, token, layer)]
    assert [products[0]["layer0.out"], products[1]["layer0.out"]] == [[9, 64, 64], [1, 64, 64]]
    assert (products[0]["head"], products[2]["layer"]) == ([1, 64, decoders.WORDS], [1, 128, 128])
    assert token["launches"] == prompt["launches"], "the token copies its cache"
    # A scale of 16 bits serves 64 weights.
    assert layer["weights_gb_per_s"] * 1e3 * layer["us"] == pytest.approx(128 * 128 * (4 + 16 / 64) / 8)
    assert done.stdout.count("of a copy's bandwidth") == 2


def test_the_weights_compress(cuda, tmp_path):
    write_kit(kit := tmp_path / "kit", jobs.grouped_layer(1024, 8, [1]), machine.describe({"arch": "sm_80"}))
    held = sum(x.nbytes for x in np.load(kit / "tensors.npz").values())
    assert (kit / "tensors.npz").stat().st_size < held / 2
