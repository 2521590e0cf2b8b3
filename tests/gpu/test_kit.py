"""The kit, written for small networks, and run by a Python that can't import TVM or relayq."""

import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

from benchmarks.kit import jobs
from benchmarks.kit.folder import write_kit
from relayq.compat import gpu
from relayq.compiler.cuda import machine
from relayq.compiler.cuda.matmul import tiling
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
