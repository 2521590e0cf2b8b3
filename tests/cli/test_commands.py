import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import relayq
from relayq import examples
from relayq.compat import tvm
from tests import nets, onnx_models


def test_the_main_job(relayq_command):
    quantized = relayq_command("quantize net.onnx --calibration photos -o model.rq")
    assert "100.0% of the multiply-adds are quantized" in quantized.out
    assert all(text in quantized.err for text in ("mean 0.485 0.456 0.406", "broken.jpg is not an image"))
    timed = relayq_command("benchmark model.rq --json --profile --runs 2")
    assert "mean 0.485" in timed.err
    assert json.loads(timed.out)["median_ms"] > 0
    assert "/block/Conv" in relayq_command("report model.rq --html page.html").out
    assert json.loads(relayq_command("report model.rq --json").out)["output_db"] > 30
    assert "/block/Conv" in Path("page.html").read_text()


@pytest.mark.slow
def test_run_remembers_the_preprocessing(relayq_command):
    relayq_command(
        "quantize net.onnx --calibration photos -o model.rq --mean 0.5 --std 0.5 --skip-layers /stem/*,/fc/Gemm"
    )
    assert [bool(layer.reason) for layer in relayq.report(relayq.load("model.rq")).layers] == [True, False, True]
    relayq_command("run model.rq photos -o int8.npz")
    in_float = json.loads(relayq_command("run net.onnx photos --mean 0.5 --std 0.5 --json").out)
    saved = np.load("int8.npz")
    assert [Path(name).name for name in saved["names"]] == ["B.JPEG", "a.jpg", "c.png", "d.GIF"]
    assert nets.sqnr([result["outputs"][0] for result in in_float], saved["output0"]) > 35


@pytest.mark.slow
@pytest.mark.parametrize("name", ["data.npy", "data.npz", "saved.stats"])
def test_a_tvm_module_with_arrays_or_statistics(mod, qmod, name, relayq_command):
    Path("net.json").write_text(tvm.ir.save_json(mod))
    images = np.concatenate([sample["x"] for sample in nets.samples(mod, 16)])
    np.save("data.npy", images), np.savez("data.npz", x=images, labels=np.arange(16))
    relayq.calibrate(mod, None, images).save("saved.stats")
    relayq_command(f"quantize net.json --calibration {name} -o model.rq")
    assert nets.worst_db(nets.in_numpy(qmod), relayq.load("model.rq").run, nets.samples(mod)) > 60


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_dynamic_dimensions_take_flags(relayq_command):
    onnx.save(onnx_models.classifier("batch", "height", "width"), "open.onnx")
    assert "stay dynamic" in relayq_command("quantize open.onnx --calibration photos --mean 0 --std 1 -o model.rq").err
    assert "--shape x=1,3,N,N" in relayq_command("benchmark model.rq", 1).err
    assert "/stem/Conv" in relayq_command("benchmark model.rq --shape 2,3,9,20 --profile --runs 1").out
    Path("arrays").mkdir(), np.save("arrays/a.npy", np.ones((3, 8, 5))), np.save("arrays/b.npy", np.ones((2, 3, 4, 9)))
    relayq_command("run model.rq arrays -o outputs.npz")
    assert np.load("outputs.npz")["output0"].shape == (3, 1, 10)
    for flags, shape in {"--size 12x20": (1, 3, 12, 20), "--shape x=2,3,8,8": (2, 3, 8, 8)}.items():
        relayq_command(f"quantize open.onnx -o model.rq {flags}")
        assert relayq.load("model.rq").inputs == {"x": (shape, "float32")}


BAD_FILES = {
    "empty": lambda whole: b"",
    "cut": lambda whole: whole[: len(whole) // 2],
    "text": lambda whole: b"hello\n",
}


@pytest.mark.relax_is_enough
@pytest.mark.parametrize("damage", BAD_FILES)
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("net.onnx", "quantize net.onnx -o out.rq"),
        ("net.json", "quantize net.json -o out.rq"),
        ("model.rq", "benchmark model.rq"),
        ("model.rq", "report model.rq"),
        ("data.npy", "quantize net.onnx --calibration data.npy -o out.rq"),
        ("data.npz", "quantize net.onnx --calibration data.npz -o out.rq"),
        ("photos/a.jpg", "run net.onnx photos/a.jpg"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(qmod, name, line, damage, relayq_command):
    np.save("data.npy", np.ones((4, 3, 16, 16))), np.savez("data.npz", x=np.ones((4, 3, 16, 16)))
    Path("net.json").write_text(tvm.ir.save_json(qmod))
    if name == "model.rq":
        relayq.build(qmod).save(name)
    Path(name).write_bytes(BAD_FILES[damage](Path(name).read_bytes()))
    result = relayq_command(line, 1)
    assert result.err.splitlines()[-1].startswith(f"relayq: error: {name} ")
    assert not result.out
    assert not Path("out.rq").exists()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("quantize missing.onnx -o out.rq", 1, "missing.onnx: No such file"),
        ("quantize net.onnx -o net.onnx", 1, "is one of the inputs"),
        ("quantize net.onnx -o nowhere/out.rq", 1, "no such folder"),
        ("quantize net.onnx -o out.rq --calibration nothing", 1, "nothing: No such file"),
        ("quantize net.onnx -o out.rq --calibration photos/labels.txt", 1, "has no images"),
        ("quantize net.onnx -o out.rq --calibration photos --mean 1,2", 1, "take 1 or 3 numbers"),
        ("quantize net.onnx -o out.rq --shape y=1,3,16,16", 1, "no input 'y'"),
        ("quantize net.onnx -o out.rq --nbit-input 99", 1, "between 2 and 16"),
        ("quantize net.onnx -o out.rq --weight-scale min", 2, "invalid choice"),
        ("quantize net.onnx", 2, "required: -o"),
    ],
)
def test_mistakes(line, status, message, relayq_command):
    assert message in relayq_command(line, status).err.splitlines()[-1]


def test_version(relayq_command):
    assert relayq_command("--version").out == f"relayq {relayq.__version__}\n"


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_the_demo(relayq_command):
    result = json.loads(relayq_command("demo --json").out)
    assert "cat" in result["int8"]["predictions"]["chelsea.png"]
    assert result["sqnr_db"] > 28
    assert result["int8"]["weight_bytes"] < 0.26 * result["float"]["weight_bytes"]


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_the_demo_says_what_to_do_when_the_download_fails(relayq_command, monkeypatch):
    def refuse(*args):
        raise OSError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    error = relayq_command("demo", 1).err
    assert f"{examples.RESNET18} from huggingface.co failed" in error
    assert "--model FILE" in error


def test_json_has_words_for_what_is_not_a_number(relayq_command):
    net = onnx_models.OnnxNet(1, 3)
    onnx.save(net.model(net.op("Log", "x")), "log.onnx")
    np.save("x.npy", np.array([[0, 1, -1]], "float32"))
    [result] = json.loads(relayq_command("run log.onnx x.npy --json").out, parse_constant=pytest.fail)
    assert result["outputs"] == [[["-Infinity", 0, "NaN"]]]
    assert json.loads(relayq.Report((), np.nan).to_json(), parse_constant=pytest.fail)["output_db"] == "NaN"


def test_an_input_with_a_default_is_refused_unless_shape_names_it(relayq_command):
    onnx.save(onnx_models.with_a_default(), "net.onnx")
    np.savez("x.npz", x=np.ones((1, 4), "float32"), temperature=np.float32(4))
    for command in ("run net.onnx x.npz", "quantize net.onnx --calibration x.npz -o net.rq"):
        assert "x.npz gives 'temperature'" in relayq_command(command, 1).err
    [result] = json.loads(relayq_command("run net.onnx x.npz --shape temperature=[] --json").out)
    assert result["outputs"] == [[[0.25] * 4]]
