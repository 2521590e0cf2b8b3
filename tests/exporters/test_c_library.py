import copy
import platform
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

import relayq
from relayq.dialects import dialect
from relayq.formats import output_names
from relayq.ir import Symbol, ops
from tests import control_cases, decoders, nets, onnx_models

STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compile_example(*options, compiler="cc"):
    subprocess.run(
        [compiler, *STRICT, *options, "example.c", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN", "-oexample"], check=True
    )


def example(*words, emulator=()):
    return subprocess.run([*emulator, "./example", *words], env={}, capture_output=True, text=True, timeout=60)


def check(model, feed, **options):
    for number, array in enumerate(feed.values()):
        array.tofile(f"in{number}")
    inputs = [f"in{n}:{'x'.join(map(str, x.shape))}" if x.ndim else f"in{n}" for n, x in enumerate(feed.values())]
    expected = model.run(feed)
    result = example(*inputs, *(f"out{number}" for number in range(len(expected))), **options)
    assert result.returncode == 0, result.stderr
    assert [Path(f"out{number}").read_bytes() for number in range(len(expected))] == [x.tobytes() for x in expected]
    return result.stdout


def test_dynamic_shapes_odd_names_and_every_kind_of_tensor():
    net, name = nets.Net(), 'a "b" */ ??/ \\\n%s é'
    net.inputs = x, y, flag = (
        ops.var(name, (Symbol("n"), 2, Symbol("h"))),
        ops.var("y", (Symbol("m"), 1, 1)),
        ops.var("z", (), "bool"),
    )
    sums = ops.add(net.conv(x, 4, strides=[2], padding=[0], name=name), y)
    results = dialect.call(dialect.ops.atan, [sums]), ops.make("logical_not", flag)
    model = relayq.build(output_names.attach(net.module(*results), [name, "flag"]))
    assert relayq.export(model, ".") == [Path("model.h"), Path("libmodel.so"), Path("example.c")]
    compile_example("-std=c99")
    for rows, length in ((3, 8), (0, 5)):
        feed = {
            name: net.rng.random((rows, 2, length), "float32"),
            "y": np.ones((rows, 1, 1), "float32"),
            "z": np.array(True),
        }
        assert check(model, feed) == f"output {name}: float32 [{rows}, 4, {(length - 1) // 2}]\noutput flag: bool []\n"
    for inputs, problem in [
        ("in0 in1", "several dimensions are open"),
        ("in0:2x2x5 in1:3x1x1", "can't take these shapes"),
        ("in0:1x2x1 in1:1x1x1", "can't take these shapes"),
        ("in0:1x2x5 in1:1x1x1", "its size is not"),
        ("missing:1x2x5 in1", "No such file"),
    ]:
        result = example(*inputs.split(), "in2", "out0", "out1")
        assert (result.returncode, problem in result.stderr) == (1, True), result.stderr
    needed = re.findall(r"NEEDED.*\[(.*)\]", subprocess.check_output(["readelf", "-d", "libmodel.so"], text=True))
    assert all(re.match(r"lib(c|m|pthread)\.so|ld-linux", x) for x in needed), needed
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", "libmodel.so"], text=True).split()
    assert set(symbols) == set(re.findall(r"(model_\w+)\(", Path("model.h").read_text()))


@pytest.fixture(scope="module")
def two_models():
    net = nets.Net()
    image = net.module(net.conv(nets.relu(net.conv(net.input(1, 3, 24, 24), 32)), 32))
    # Winograd's kernel, which this target gets, takes scratch memory on each thread.
    target = "llvm -mcpu=haswell" if platform.machine() == "x86_64" else "llvm"
    text = nets.Net()
    tokens = text.module(
        text.dense(nets.look_up(text.const(50, 32), text.input(Symbol("n"), Symbol("s"), dtype="int64")), 32)
    )
    return relayq.build(nets.quantized(image, False), target), relayq.build(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_two_models_in_one_program_under_a_sanitizer(sanitizer, two_models, monkeypatch):
    (image, text), rng, options = (
        two_models,
        np.random.default_rng(0),
        [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"],
    )
    monkeypatch.setenv("CFLAGS", " ".join([*options, "-O0"]))
    pixels, ids = rng.random((1, 3, 24, 24), "float32"), rng.integers(0, 50, (1, 40))
    for name, array in {
        "pixels": pixels,
        "scores": image.run(pixels)[0],
        "ids": ids,
        "states": text.run(ids)[0],
    }.items():
        array.tofile(name)
    relayq.export(image, ".", "image"), relayq.export(text, ".", "text")
    assert b"_report_" in Path("libtext.so").read_bytes() or b"__tsan_read" in Path("libtext.so").read_bytes()
    source = Path(__file__).with_name("two_models.c")
    subprocess.run(["cc", *options, source, "-I.", "-L.", "-limage", "-ltext", "-pthread", "-oboth"], check=True)
    environment = {
        "LD_LIBRARY_PATH": ".",
        **dict.fromkeys(("ASAN_OPTIONS", "TSAN_OPTIONS"), "allocator_may_return_null=1"),
    }
    result = subprocess.run(["./both"], env=environment, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr


def test_it_refuses_what_a_model_does():
    net = nets.Net()
    x, ids = net.input(Symbol("n"), 16), net.input(2, dtype="int64")
    mod = net.module(net.dense(x), nets.look_up(net.const(51, 4), ops.add(ids, 1)).named("words"))
    relayq.export(model := relayq.build(nets.quantized(mod)), ".")
    compile_example()
    [feed] = nets.samples(mod, 1)
    for change in ({"y": np.array([0, -53])}, {"x": feed["x"] * np.nan}, {"x": feed["x"] * 255}):
        check(model, feed)
        with pytest.raises(relayq.QuantizationError) as refusal:
            model.run(feed | change)
        for number, array in enumerate((feed | change).values()):
            array.tofile(f"in{number}")
        result = example("in0", "in1", "out0", "out1")
        assert (result.returncode, result.stderr) == (1, f"error: {refusal.value}\n")


def test_only_what_an_export_wrote_is_replaced():
    first, second = (
        relayq.build(net.module(nets.relu(net.input(n)))) for n, net in enumerate((nets.Net(), nets.Net()), 1)
    )
    relayq.export(first, ".", "other")
    for model in (first, second):
        assert relayq.export(model, ".") == [Path("model.h"), Path("libmodel.so"), Path("example.c")]
    Path("example.c").write_text(edited := Path("example.c").read_text() + "// mine\n")
    assert relayq.export(first, ".") == [Path("model.h"), Path("libmodel.so")]
    assert Path("example.c").read_text() == edited
    for file in (Path("model.h"), Path("libmodel.so")):
        before = {x: x.read_bytes() for x in Path().iterdir()}
        file.write_bytes(own := before[Path("model.h")] + b"// mine\n")
        with pytest.raises(relayq.QuantizationError, match=f"{file} was edited"):
            relayq.export(second, ".")
        assert {x: x.read_bytes() for x in Path().iterdir()} == before | {file: own}
        file.write_bytes(before[file])


@pytest.mark.slow
def test_for_aarch64_from_a_file_for_this_machine():
    if not (emulator := shutil.which("qemu-aarch64")) or not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs qemu-aarch64 and aarch64-linux-gnu-gcc")
    net = nets.Net()
    qmod = nets.quantized(net.module(net.conv(nets.relu(net.conv(net.input(Symbol("n"), 3, 24, 24))))))
    (model := relayq.build(qmod)).save("model.rq")
    relayq.export("model.rq", ".", target="llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76")
    compile_example(compiler="aarch64-linux-gnu-gcc")
    on = emulator, "-L", "/usr/aarch64-linux-gnu", "-cpu"
    check(model, nets.samples(qmod, 1)[0], emulator=(*on, "cortex-a76"))
    assert "lacks dotprod" in example("in0", "out0", emulator=(*on, "cortex-a53")).stderr


@pytest.mark.parametrize(
    "case", ["a predicted length", "branches of different shapes", "a loop that ends on data", "a state that grows"]
)
@pytest.mark.slow
def test_shapes_that_depend_on_data(case):
    onnx_model, feeds = control_cases.CASES[case]
    relayq.export(model := relayq.build(relayq.from_onnx(onnx_model)[0]), ".")
    compile_example("-std=c99")
    for feed in feeds:
        assert f"float32 {list(model.run(feed)[0].shape)}" in check(model, feed)


def test_data_that_gives_no_shape_is_an_error():
    onnx_model, [feed, *_] = control_cases.CASES["a shape that is an input"]
    relayq.export(model := relayq.build(relayq.from_onnx(onnx_model)[0]), ".")
    compile_example()
    check(model, feed)
    np.array([5, 5]).tofile("in1")
    assert "it needs 24 to be equal to 25" in example("in0", "in1", "out0").stderr


@pytest.mark.slow
def test_a_session():
    relayq.export(model := relayq.build(decoders.decoder()), ".")
    shutil.copy(Path(__file__).with_name("session.c"), "example.c")
    compile_example("-std=c99")
    assert (result := example()).returncode == 0, result.stderr
    first = model.session(decoders.CACHE, last_token=True)
    expected = [first.run([[1, 2, 3]]), *(first.run([[token]]) for token in range(300))]
    second = copy.copy(first)
    first.trim(2)
    expected += first.run([[7]]), second.run([[7]]), model.session(decoders.CACHE, last_token=True).run([[7]])
    second.reset()
    expected.append(second.run([[1], [2], [3]]))
    second.select([2, 0])
    expected.append(second.run([[1], [2]]))
    assert Path("logits").read_bytes() == b"".join(logits.tobytes() for logits, *_ in expected)


def test_what_is_refused_leaves_nothing(monkeypatch):
    def built(op, *operands, **attrs):
        net = onnx_models.OnnxNet(8)
        return relayq.build(relayq.from_onnx(net.model(np.ravel(net.op(op, "x", *operands, **attrs))[0]))[0])

    plain = built("Relu")
    for model, options, problem in [
        (relayq.build(nets.needing_tvms_runtime()), {}, "calls TVM's runtime for argsort"),
        (plain, {"name": "my-net"}, "letters, digits"),
        (plain, {"target": "llvm -mtriple=x86_64-apple-darwin"}, "under Linux"),
    ]:
        with pytest.raises(relayq.QuantizationError, match=problem):
            relayq.export(model, "out", **options)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(relayq.QuantizationError, match="needs a C compiler for this machine"):
        relayq.export(plain, "out")
    with pytest.raises(TypeError, match=r"relayq\.build"):
        relayq.export(nets.classifier(), "out")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("libc", ["gnu", "musl"])
def test_the_code_asks_for_no_version_of_libc(libc):
    net, target = nets.Net(), f"llvm -mtriple={platform.machine()}-linux-{libc}"
    mod = net.module(ops.make("power", ops.make("abs", y := net.conv(net.input(1, 3, 24, 24), 32)), y))
    relayq.build(mod, target).save("model.rq")
    relayq.export(model := relayq.load("model.rq"), ".")
    zipfile.ZipFile("model.rq").extractall()
    for file in ("model.so", "pool.so", "libmodel.so"):
        assert b"GLIBC" not in (content := Path(file).read_bytes())
        assert (b"libc.so.6" in content) == (b"libpthread.so.0" in content) == (libc == "gnu")
    if libc == "musl" and not shutil.which("musl-gcc"):
        pytest.skip("needs musl-gcc")
    compile_example(compiler="musl-gcc" if libc == "musl" else "cc")
    [feed] = nets.samples(mod, 1)
    feed["x"].tofile("in")
    assert example("in", "out").returncode == 0
    np.testing.assert_allclose(np.fromfile("out", "float32"), model.run(feed)[0].ravel(), 1e-6)
