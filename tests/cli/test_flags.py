import json
import shlex
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import relayq
from relayq.cli import unused
from relayq.cli.arguments import parser
from relayq.compat import tvm
from relayq.config import OPTION_TYPES
from tests import nets, onnx_models

pytestmark = pytest.mark.relax_is_enough


def parsed(flags):
    return parser().parse_args(["quantize", *shlex.split(flags), "net.onnx", "-o", "a.rq"])


LISTS = ["{},{},{}", "'[{}, {}, {}]'", "'({}, {}, {},)'", "'{} {} {}'", "{} {} {}", "[{}, {}, {}]", "'{};{};{}'"]
LISTS += ["'array([{}, {}, {}])'", "'torch.Size([{}, {}, {}])'", "{}\uff0c{}\uff0c{}"]


@pytest.mark.parametrize("form", LISTS)
def test_lists_as_people_type_them(form):
    assert parsed(f"--mean {form.format(-0.5, '.4', '3e-1')}").mean == [-0.5, 0.4, 0.3]
    assert parsed(f"--std={form.format(1, 2, 3)}").std == [1, 2, 3]
    assert parsed(f"--skip-conv-layers {form.format(0, 1, 2)}").skip_conv_layers == [0, 1, 2]
    assert parsed(f"--shape input:0={form.format(1, 2, 3)}").shape == [("input:0", [1, 2, 3])]


def test_other_values_as_people_type_them():
    assert [parsed(f"--size {x}").size for x in ("8X9", "8 x 9", "8\u00d79", "'(8, 9)'")] == [[8, 9]] * 4
    assert [parsed(f"--shape {x}").shape for x in ("x:1x2", "'x = 1, 2'", "\"{'x': [1, 2]}\"")] == [[("x", [1, 2])]] * 3
    assert parsed("--skip-layers \"['a b', 'c']\" --skip-layers '[de]*, f'").skip_layers == ["a b", "c", "[de]*", "f"]
    Path("2024").mkdir()
    assert parser().parse_args(["run", "net.onnx", "--size", "16", "2024"]).input == Path("2024")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--mean nan", 2, "'nan' is not a number"),
        ("--scale inf", 2, "'inf' is not a number"),
        ("--shape x=-1,3,16,16", 2, "'-1' is not a whole number"),
        ("--mean '0,5; 0,4; 0,3'", 1, "--mean has 6. Write decimals with a point"),
        ("--shape 1,3,16,16 --shape x=2,3,16,16", 1, "two shapes"),
    ],
)
def test_bad_values(flags, status, message, relayq_command):
    assert message in relayq_command(f"run net.onnx photos {flags}", status).err


def test_an_unknown_input_is_named_before_a_dynamic_one(relayq_command):
    onnx.save(onnx_models.classifier("batch", "height", "width"), "open.onnx")
    assert "no input 'y'. Its inputs are: x." in relayq_command("run open.onnx photos --shape y=1,3,8,8", 1).err


def test_a_model_is_cut_at_a_tensor(relayq_command):
    relayq_command("quantize net.onnx --cut-at value1_0 -o a.rq")
    assert relayq.load("a.rq").run(np.ones((1, 3, 16, 16), "float32"))[0].shape == (1, 8, 16, 16)


def test_a_saved_model_refuses_what_would_change_it(qmod, relayq_command):
    relayq.build(qmod).save("a.rq")
    for command in ("run a.rq photos", "benchmark a.rq --runs 1"):
        assert "--shape can't change a.rq" in relayq_command(f"{command} --shape x=1,3,32,32", 1).err
        assert "--shape: a.rq has no input 'y'" in relayq_command(f"{command} --shape y=1,3,12,12", 1).err
        assert "--params can't change a.rq" in relayq_command(f"{command} --params net.params", 1).err
        assert "--cut-at can't change a.rq" in relayq_command(f"{command} --cut-at y", 1).err
        assert "no effect" not in relayq_command(f"{command} --shape x=1,3,12,12 --size 12").err
    np.save("a.npy", np.ones((3, 12, 12)))
    said = relayq_command("run a.rq a.npy --mean 0 --no-bgr --size 32").err
    assert "--mean, --no-bgr have no effect: arrays are used as they are" in said
    assert "--size has no effect" in said
    assert "--scale has no effect: no images" in relayq_command("benchmark a.rq --runs 1 --scale 1").err


def test_shape_fixes_what_a_saved_model_leaves_open(relayq_command):
    relayq.build(relayq.from_onnx(onnx_models.classifier("batch"))[0]).save("a.rq")
    [result] = json.loads(relayq_command("run a.rq photos/a.jpg --shape x=2,3,16,16 --json").out)
    assert np.shape(result["outputs"]) == (1, 2, 10)
    assert json.loads(relayq_command("benchmark a.rq --runs 1 --shape x=2,3,16,16 --json").out)["median_ms"] > 0


def test_a_tvm_module_takes_its_shape_or_refuses_it(relayq_command):
    net = nets.Net()
    Path("net.json").write_text(tvm.ir.save_json(net.module(net.dense(net.input(1, 8)))), "utf-16")
    line = "quantize net.json --shape x=2,8 -o a.rq"
    if relayq.compat.HAS_RELAY:
        relayq_command(line)
        assert relayq.load("a.rq").inputs["x"][0] == (2, 8)
    else:
        assert "--shape can't change net.json, whose input 'x' is 1x8" in relayq_command(line, 1).err


def test_quantize_warns_of_what_it_does_not_read(qmod, relayq_command):
    said = relayq_command("quantize net.onnx -o a.rq --params net.params --samples 4 --crop 1").err
    assert all(f"{flag} has no effect" in said for flag in ("--params", "--samples", "--crop"))
    Path("done.json").write_text(tvm.ir.save_json(qmod))
    said = relayq_command("quantize done.json -o a.rq --calibration photos --nbit-weight 4").err
    assert "--calibration, --nbit-weight have no effect: the model is already quantized" in said


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--calibration photos --percentile 99", []),
        ("--calibration photos --global-scale 4 --calibrate-mode mse", ["--global-scale"]),
        ("--do-simulation --rounding TONEAREST", ["--rounding"]),
        ("--calibration photos --percentile 99 --calibrate-mode percentile --equalize --samples 4", []),
        ("--calibration photos --global-scale 4 --equalize", ["--equalize"]),
        ("--calibration photos --integer-only --token-ranges", ["--token-ranges"]),
        ("--weight-rounding compensated --no-equalize", ["--weight-rounding"]),
        ("--calibrate-chunk-by 2 --no-token-ranges", ["--calibrate-chunk-by", "--no-token-ranges"]),
    ],
)
def test_options_that_others_make_idle(flags, idle):
    args = parsed(flags)
    config = relayq.qconfig(**{name: x for name, x in vars(args).items() if name in OPTION_TYPES and x is not None})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unused.options(args, config, args.calibration is not None)
    assert [str(warning.message).partition(" has no effect")[0] for warning in caught] == idle
