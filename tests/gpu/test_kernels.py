"""The CUDA kernels' results, on a GPU or on the emulator."""

import zipfile

import numpy as np
import pytest

import relayq
from relayq.compat import cuda_compilers, tvm
from relayq.compiler.cuda.matmul import tiling
from relayq.dialects import dialect
from relayq.ir import Graph, Symbol, ops
from tests import control_cases, dynamic_cases, edge_values, host_cases, nets, rms_norms
from tests.gpu import cases as gpu_cases
from tests.kernel_cases import CASES, IntegerNet, case, with_results
from tests.onnx_models import in_onnxruntime
from tests.random_graphs import random_module
from tests.tvm_scripts import EXECUTORS, Script

once = pytest.mark.parametrize("cuda", [80], indirect=True)


def with_an_op_of_tvms():
    net = nets.Net()
    waves = dialect.call(dialect.ops.atan, [ops.Cos.of(ops.Sin.of(net.dense(net.input(4, 8))))])
    return nets.quantized(net.module(net.dense(waves)))


@pytest.mark.parametrize("name", CASES)
def test_bit_for_bit(cuda, name):
    mod, feed, expected = case(name)
    nets.assert_same(expected, nets.built(mod, cuda).run(feed))


def force(monkeypatch, block, splits):
    monkeypatch.setattr(tiling.Problem, "choices", lambda self: [tiling.Tiling(block, min(splits, self.iterations))])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cuda", "block", "splits"),
    [
        (capability, block, splits)
        for block, splits in zip(tiling.BLOCKS, [1, 2, 1, 2, 1, 3, 1, 4, 16], strict=True)
        for capability in (80, 75)[: 1 if block.strips > 1 else 2]
    ],
    indirect=["cuda"],
    ids=str,
)
def test_each_block_shape(cuda, block, splits, monkeypatch):
    force(monkeypatch, block, splits)
    mod, feed, expected = case("convolutions")
    nets.assert_same(expected, nets.built(mod, cuda).run(feed))


@once
def test_the_largest_block_takes_dynamic_shared_memory(cuda, monkeypatch, tmp_path):
    force(monkeypatch, tiling.BLOCKS[0], 1)
    net = IntegerNet()
    image = ops.pad_spatial(net.input(1, 48, 13, 11, dtype="int8"), (1, 1, 1, 1), -77)
    mod, feed, expected = with_results(net.module(net.sums(image, 264, 3, 3)))
    (model := nets.built(mod, cuda)).save(tmp_path / "model.rq")
    assert "extern __shared__" in model.source()
    # A run that repeats is a CUDA graph.
    for run in [model.run] * 3 + [relayq.load(tmp_path / "model.rq").run]:
        nets.assert_same(expected, run(feed))


@pytest.mark.parametrize(("cuda", "batch"), [(80, 3), (75, Symbol("batch"))], indirect=["cuda"], ids=str)
def test_a_shortcut_is_computed_beside_the_layer_that_it_is_added_to(cuda, batch):
    net = nets.Net()
    x = nets.relu(net.conv(net.input(batch, 3, 9, 9), 336, 1))
    y = net.conv(nets.relu(net.conv(x, 16, 1, strides=[2])), 72)
    qmod = nets.quantized(net.module(net.conv(nets.relu(ops.add(net.conv(x, 72, 1, strides=[2]), y)), 8, 1)))
    model, [feed] = nets.built(qmod, cuda), nets.samples(qmod, 1, symbol=3)
    assert [step.op for step in model._whole.program.steps].count("nn.conv2d") == 4
    nets.assert_same(nets.in_numpy(qmod)(feed), model.run(feed))


@pytest.mark.parametrize("name", gpu_cases.CASES)
def test_cases_of_its_own(cuda, name):
    mod, feed, expected = with_results(gpu_cases.CASES[name]())
    model = nets.built(mod, cuda)
    nets.assert_same(expected, model.run(feed))
    steps = [(x.op, x.dtype) for x in model._whole.program.steps]
    # Of two paddings with different values, the inner one is stored.
    assert steps.count(("pad", "int8")) == (name == "borders")
    assert name != "by rows" or [op for op, _ in steps] == ["rows"] * 4


@pytest.mark.parametrize(("block", "splits"), [(tiling.Block(4, 1, 2), 1), (tiling.Block(2, 2, 2), 3)], ids=str)
def test_int16_in_large_blocks(cuda, block, splits, monkeypatch):
    force(monkeypatch, block, splits)
    mod, feed, expected = with_results(gpu_cases.int16_layers())
    assert expected[-1].max() < -(2**31)
    nets.assert_same(expected, nets.built(mod, cuda).run(feed))


@pytest.mark.parametrize(("cuda", "batch"), [(75, 3), (80, Symbol("batch"))], indirect=["cuda"], ids=str)
def test_a_model_with_16_bit_activations(cuda, batch):
    net = nets.Net()
    x = net.conv(nets.relu(net.conv(nets.relu(net.conv(net.input(batch, 3, 5, 5), 96)), 96, groups=96)), 32)
    mod = net.module(net.dense(ops.reshape(x, (-1, 32 * 5 * 5)), 10))
    model = nets.built(qmod := nets.quantized(mod, nbit_input=16, dtype_input="int16"), cuda)
    assert "relayq_dp4a_unsigned" in model.source()
    assert ("relayq_mma_unsigned" in model.source()) == ("ldmatrix" in model.source())
    for [feed] in (nets.samples(mod, 1, symbol=rows) for rows in (2, 7)):
        nets.assert_same(nets.in_numpy(qmod)(feed), model.run(feed))


@once
@pytest.mark.parametrize(("bits", "length"), [(3, 12), (6, 12), (7, 80)])
def test_groups_that_end_within_a_packed_block(cuda, bits, length):
    net = nets.Net()
    mod = net.module(net.dense(net.input(3, length), 20))
    qmod = nets.quantized(mod, False, nbit_weight=bits, weight_group_size=16)
    assert nets.worst_db(nets.in_numpy(qmod), nets.built(qmod, cuda).run, nets.samples(mod, 1)) > 110


@once
def test_saved_weights_are_held_once_at_their_own_width(cuda, tmp_path):
    net = nets.Net()
    mod = net.module(net.dense(x := net.input(2, 1008), 256, "plain"), net.dense(x, 256, "grouped"))
    qmod = nets.quantized(mod, False, nbit_weight=5, layer_options={"grouped": {"weight_group_size": 16}})
    (model := nets.built(qmod, cuda)).save(path := tmp_path / "model.rq")
    stored = sum(zipfile.ZipFile(path).getinfo(name).file_size for name in ("constants.npy", "tensors.bin"))
    # Half of the weights also have a float32 scale for each 16.
    assert 8 * stored / (2 * 256 * 1008) < 7
    [feed] = nets.samples(mod, 1)
    nets.assert_same(model.run(feed), relayq.load(path).run(feed))
    assert nets.worst_db(model.run, relayq.load(path, "llvm").run, [feed]) > 110


@once
def test_long_rows_are_normalized_and_quantized(cuda):
    net = nets.Net()
    x = ops.make("nn.layer_norm", net.input(40, 768), net.const(768, mean=1), net.const(768), epsilon=1e-5)
    model = nets.built(qmod := nets.quantized(net.module(net.dense(x)), calibrated=False), cuda)
    assert [step.op for step in model._whole.program.steps if step.op != "pad"] == ["rows", "nn.dense"]
    assert nets.worst_db(nets.in_numpy(qmod), model.run, nets.samples(qmod, 1)) > 45


@once
def test_the_kernel_that_rounds_the_input_clears_the_counters(cuda, monkeypatch):
    force(monkeypatch, tiling.Block(2, 1, 1), 3)
    net = nets.Net()
    qmod = nets.quantized(net.module(net.conv(net.conv(net.input(1, 32, 6, 6), 32), 32)))
    model, feeds = nets.built(qmod, cuda), nets.samples(qmod, 2)
    assert [step.op for step in model._whole.program.steps][:3] == ["elementwise", "nn.conv2d", "nn.conv2d"]
    for feed in feeds:
        nets.assert_same(nets.in_numpy(qmod)(feed), model.run(feed))


@once
def test_open_rows_choose_their_kernel_and_splits(cuda):
    own = gpu_cases.open_rows()
    model = nets.built(own.mod, cuda)
    assert all(name in model.source() for name in ("= relayq_is_last(", "__shfl_xor_sync("))
    assert model._whole.program.constants.nbytes < 1.1 * 24 * (2500 + 4 * 500), "the weights are stored twice"
    own.check(model.run, [(rows,) for rows in (0, 1, 3, 4, 5, 5, 130, 400, 1100)])


@once
@pytest.mark.parametrize("make", [nets.classifier, nets.transformer])
def test_float_models(cuda, make):
    mod = make()
    assert nets.worst_db(nets.in_numpy(mod), nets.built(mod, cuda).run, nets.samples(mod, 2)) > 100


@once
@pytest.mark.parametrize("group", edge_values.GROUPS)
def test_edge_values(cuda, group):
    edge_values.assert_matches_the_reference(group, cuda)


@pytest.mark.slow
@once
def test_random_graphs(cuda, graph_seed):
    mod = random_module(graph_seed)
    wide = {"dtype_input": "int16", "dtype_activation": "int64"}
    options = [{}, {"calibrated": False}, {"quantize_attention": True}, {"dtype_input": "uint8"}, wide][graph_seed % 5]
    qmod = nets.quantized(mod, **options)
    assert nets.worst_db(nets.in_numpy(qmod), nets.built(qmod, cuda).run, nets.samples(mod, 1)) > 40


@once
def test_host_ops_take_their_operands_from_the_gpu(cuda):
    names = ["the best few", "scattered rows", "groups", "a sample in each pixel"]
    graph, feed = host_cases.graph_and_feed([host_cases.CASES[name] for name in names])
    host_cases.assert_alike(names, nets.evaluate(graph, feed), nets.built(dialect.write(graph), cuda).run(feed))


@once
def test_ops_without_kernels_run_on_the_host(cuda):
    net = nets.Net()
    angles = dialect.call(dialect.ops.atan, [net.dense(net.input(4, 8))])
    qmod = nets.quantized(net.module(net.dense(angles)))
    [feed] = nets.samples(qmod, 1)
    nets.assert_same(*(nets.built(qmod, target, tvm_ops=True).run(feed) for target in ("llvm", cuda)))


@pytest.mark.slow
@once
@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("make", [lambda: nets.quantized(nets.classifier()), with_an_op_of_tvms])
def test_a_lowered_module_in_tvms_own_build(cuda, make, executor, tmp_path):
    qmod, target = make(), tvm.target.Target(cuda, host="llvm")
    script, [feed] = Script(relayq.lower(qmod, target), target, executor), nets.samples(qmod, 1)
    assert "relayq_" in script.calls
    script.export(tmp_path / "model.so")
    for library in (None, tvm.runtime.load_module(str(tmp_path / "model.so"))):
        assert nets.sqnr(nets.built(qmod, tvm_ops=True).run(feed)[0], script.run(feed, library, tvm.cuda())[0]) > 100


@once
def test_dlpack_tensors_stay_on_the_gpu(cuda):
    mod, feed, [expected] = case("fused epilogues")
    model, on_gpu = nets.built(mod, cuda), relayq.compat.empty_tensor(feed["x"].shape, "float32", tvm.cuda())
    [first] = model.run_dlpack({"x": on_gpu.copyfrom(feed["x"])})
    model.run_dlpack({"x": np.zeros_like(feed["x"])})
    assert relayq.data.arrays.is_on_gpu(first)
    nets.assert_same([expected], [first.numpy()])
    with pytest.raises(relayq.QuantizationError, match="must be float32"):
        model.run({"x": relayq.compat.empty_tensor(feed["x"].shape, "int32", tvm.cuda())})


@once
def test_timing_and_saving(cuda, tmp_path):
    mod, feed, expected = case("fused epilogues")
    nets.built(mod, cuda).save(tmp_path / "model.rq")
    model = relayq.load(tmp_path / "model.rq")
    nets.assert_same(expected, model.run(feed))
    assert model.benchmark(runs=2).median_ms > 0
    assert sum(bool(step.macs) for step in model.profile(runs=1).steps) == 6
    nets.assert_same(expected, relayq.load(tmp_path / "model.rq", rebuild_for="llvm").run(feed))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (" >> 4)", " >> 5)"),
        ("\n    __syncthreads();", ""),
        ("{%4, %5, %6, %7}", "{%4, %6, %5, %7}"),
        ("relayq_wait_for_copies<2>", "relayq_wait_for_copies<3>"),
    ],
    ids=["an index", "a missing barrier", "swapped fragments", "too short a wait"],
)
@once
def test_the_emulator_catches_a_planted_fault(emulator, cuda, right, wrong, monkeypatch):
    def with_fault(source, capability):
        assert right in source
        return cuda_compilers.with_nvcc(source.replace(right, wrong), capability)

    force(monkeypatch, tiling.Block(2, 2, 1), 1)
    net = IntegerNet()
    [feed] = nets.samples(
        mod := net.module(ops.dense(net.input(32, 512, dtype="int8"), net.weights(64, 512), "int32")), 1
    )
    expected = nets.in_numpy(mod)(feed)
    monkeypatch.setattr(cuda_compilers, "compiled", with_fault)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        nets.assert_same(expected, nets.built(mod, cuda).run(feed))


@once
def test_rms_norm(cuda):
    feeds = nets.samples(mod := rms_norms.module(), 1)
    assert nets.worst_db(nets.in_numpy(mod), nets.built(mod, cuda).run, feeds) > 110


@once
def test_float16_is_converted_exactly(cuda):
    x, halves = ops.var("x", (1 << 16,), "float16"), np.arange(1 << 16, dtype="uint16").view("float16")
    mod = dialect.write(Graph.of([x], [ops.multiply(x, 0.3)]))
    with np.errstate(all="ignore"):
        nets.assert_same([halves * np.float16(0.3)], nets.built(mod, cuda).run(halves))


@pytest.mark.slow
@once
@pytest.mark.parametrize("name", dynamic_cases.CASES)
def test_dynamic_shapes(cuda, name):
    own = dynamic_cases.case(name)
    own.check(nets.built(own.mod, cuda).run, [(0, 3, 5), (1, 1, 1), (2, 0, 4), (1, 3, 0), (3, 5, 17), (1, 33, 2)])


@once
def test_a_dynamic_transformer_saved_and_lowered(cuda, tmp_path):
    qmod = nets.quantized(nets.transformer(Symbol("batch"), Symbol("length")), calibrated=False)
    nets.built(qmod, cuda).save(tmp_path / "model.rq")
    target, feeds = tvm.target.Target(cuda, host="llvm"), [nets.samples(qmod, 1, symbol=n)[0] for n in (5, 1, 3)]
    script = Script(relayq.lower(qmod, target), target, "vm")
    for run in (relayq.load(tmp_path / "model.rq").run, lambda feed: script.run(feed, device=tvm.cuda())):
        assert min(nets.sqnr(nets.in_numpy(qmod)(feed)[0], run(feed)[0]) for feed in feeds) > 45


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "a predicted length",
        "a length within nested branches",
        "a loop that ends on data",
        "a state that grows",
        "attention whose mask broadcasts",
    ],
)
def test_shapes_and_branches_that_depend_on_data(cuda, case):
    onnx_model, feeds = control_cases.CASES[case]
    model = nets.built(relayq.from_onnx(onnx_model)[0], cuda, tvm_ops=True)
    for feed in feeds[::2]:
        for ours, theirs in zip(model.run(feed), in_onnxruntime(onnx_model)(feed), strict=True):
            assert nets.sqnr(theirs, ours) > 90
