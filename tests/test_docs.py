"""The docs' code runs, and what they list is what the code has."""

import ast
import dataclasses
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from PIL import Image

import relayq
from relayq.cli import main
from relayq.rules import registry
from tests import decoders, nets, onnx_models, supported_ops
from tests.paths import FIXTURES, ROOT

GUIDE = ROOT / "docs" / "guide.md"
REFERENCE = sorted(set(ROOT.glob("docs/*.md")) - {GUIDE})
PAGES = [GUIDE, *REFERENCE, *sorted(ROOT.glob("*.md")), FIXTURES / "README.md"]


def blocks(page, language):
    """Without those for the other TVM, or for the environment that has PyTorch."""
    other = r"\brelax\.|tvm\.compile" if relayq.compat.HAS_RELAY else r"\brelay\."
    found = re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for code in found if not re.search(other, code) and "import torch" not in code]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Small stand-ins for the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx_models.classifier(classes=1000), "resnet18.onnx")
    Path("photos").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), "uint8")).save("photos/a.png")


def run_examples(page, names):
    for code in blocks(page, "python"):
        as_on_relay = code.replace("runtime.tensor", "nd.array").replace("runtime.empty", "nd.empty")
        exec(compile(as_on_relay if relayq.compat.HAS_RELAY else code, page, "exec"), names)


def test_python_examples(files, monkeypatch):
    for table in (registry.ANNOTATE, registry.REALIZE):
        monkeypatch.setitem(table, "sort", None)
    run_examples(GUIDE, names := {})
    assert names["report"].output_db > 30
    assert nets.sqnr(names["output"], names["served"]) > 100
    assert nets.sqnr(names["served"], onnx_models.in_onnxruntime(onnx.load("int8.onnx"))(names["dataset"][0])[0]) > 30
    assert Path("lib/libmodel.so").exists()
    assert [layer.precision for layer in relayq.report(names["wider"]).layers] == ["int8/int16", "int8"]
    assert relayq.report(names["searched"], names["mod"], None, names["dataset"]).output_db >= 40
    for page in REFERENCE:
        if page.stem != "language-models":
            run_examples(page, names)


def test_the_readmes_example(files):
    run_examples(ROOT / "README.md", names := {"images": np.ones((2, 1, 3, 16, 16))})
    assert names["logits"].shape == (1, 1000)


@pytest.mark.parametrize("bits", [8, 3])
def test_a_saved_model_runs_as_its_format_says(files, bits):
    with relayq.qconfig(nbit_weight=bits):
        mod, _ = relayq.from_onnx("resnet18.onnx")
        model = relayq.build(relayq.quantize(mod, None, nets.samples(mod, 2)))
    model.save("model.rq")
    run_examples(ROOT / "docs" / "formats.md", names := {"np": np, "tvm": tvm})
    assert bits == 8 or any(part["from"].get("bits") == bits for part in names["program"]["derived"])
    nets.assert_same(model.run(names["inputs"][0].numpy()), [names["outputs"][0].numpy()])


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_the_language_models_example():
    decoder = decoders.decoder(decoders.Sizes(words=20_000))  # or its code alone would exceed the budget
    names = {"relayq": relayq, "decoder": decoder, "texts": decoders.texts(2), "prompt": {"ids": [[1, 2]]}}
    exec("".join(blocks(ROOT / "docs" / "language-models.md", "python")), names)
    nets.assert_same(names["small"].run(decoders.feed([1, 2]))[:1], [names["logits"]])


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_command_line_examples(files):
    for label in (0, 7):
        shutil.copytree("photos", f"val/{label}")
    lines = [line for code in blocks(ROOT / "docs" / "command-line.md", "sh") for line in code.splitlines()]
    assert [main(shlex.split(line)[1:]) for line in lines] == [0] * 6


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_deploying_commands(files):
    if not shutil.which("qemu-aarch64") or not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs qemu-aarch64 and aarch64-linux-gnu-gcc")
    assert main(["quantize", "resnet18.onnx", "--calibration", "photos", "-o", "model.rq"]) == 0
    (image := np.random.default_rng(0).random((1, 3, 16, 16), "float32")).tofile("input.bin")
    for line in "".join(blocks(page := ROOT / "docs" / "deploying.md", "sh")).splitlines():
        assert (main(shlex.split(line)[1:]) if line.startswith("relayq") else subprocess.call(line, shell=True)) == 0
    [expected] = relayq.load("model.rq").run(image)
    assert Path("output.bin").read_bytes() == expected.tobytes()
    assert nets.sqnr(expected.ravel(), np.fromfile("arm.bin", "float32")) > 35
    for name in ("int8.onnx", "tensorrt.onnx"):
        assert nets.sqnr(expected, onnx_models.in_onnxruntime(onnx.load(name))({"x": image})[0]) > 30
    subprocess.run(["cc", "-xc", "-", "-Ilib", "-Llib", "-lmodel"], input=blocks(page, "c")[0], text=True, check=True)
    printed = subprocess.check_output("./a.out", env={"LD_LIBRARY_PATH": "lib"}, text=True)
    assert printed.endswith(f"starts with {relayq.load('model.rq').run(0 * image)[0][0, 0]:g}\n")


def test_every_option_is_listed_with_its_default():
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", (ROOT / "docs" / "options.md").read_text(), re.MULTILINE)
    assert {name: ast.literal_eval(default) for name, default in rows} == dataclasses.asdict(relayq.qconfig())


def test_the_list_of_ops_is_current():
    assert (ROOT / "docs" / "ops.md").read_text() == supported_ops.page()


def test_every_fixture_is_listed():
    patterns = re.findall(r"`([\w*]+\.\w+)`", (FIXTURES / "README.md").read_text())
    assert {path for x in patterns for path in FIXTURES.glob(x)} == set(FIXTURES.iterdir()) - {FIXTURES / "README.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
