"""What can be checked of the CUDA back end with nvcc and no GPU."""

import re
import shutil
import struct
import subprocess

import pytest

import relayq
from benchmarks.cuda_compile import inspect_source
from benchmarks.kit import jobs
from relayq import compat
from relayq.compat import cuda_compilers, gpu, tvm
from relayq.compiler.codegen.steps import describe
from relayq.compiler.cuda import machine
from relayq.compiler.cuda.compiler import Kernels, plan_on
from relayq.compiler.cuda.matmul import tiling
from relayq.dialects import dialect
from relayq.dialects.specialize import specialize
from relayq.formats.quantized import read_lowered
from relayq.ir import Symbol, ops
from tests import edge_values, nets, rms_norms
from tests.gpu import cases as gpu_cases
from tests.kernel_cases import case
from tests.tvm_scripts import Script

generates = pytest.mark.skipif(
    not (gpu.can_generate_cuda() and shutil.which("nvcc")), reason="needs nvcc, and a TVM that generates CUDA"
)


def cuda_sources(module):
    if compat.HAS_RELAY:
        return module.get_source() if module.type_key == "cuda" else "".join(map(cuda_sources, module.imported_modules))
    return module.inspect_source("cuda") if module.kind == "cuda" else "".join(map(cuda_sources, module.imports))


@pytest.mark.slow
@generates
@pytest.mark.parametrize(("arch", "instruction"), [("sm_75", "dp4a"), ("sm_80", "mma"), ("sm_90", "mma")])
def test_int8_instructions_without_spills(arch, instruction):
    for qmod in (case("fused epilogues")[0], nets.quantized(nets.transformer())):
        facts = inspect_source(source := relayq.build(qmod, f"cuda -arch={arch}").source(), arch)
        assert compat.HAS_RELAY or re.search(r"__launch_bounds__\(\d+, 1\)", source)
        assert instruction in facts.instructions
        assert facts.local_bytes == 0
        assert 0 < facts.shared_bytes <= 48 << 10


@pytest.mark.slow
@generates
@pytest.mark.parametrize(
    ("arch", "block"),
    [(f"sm_{n}", block) for n in (75, 80, 86, 90) for block in tiling.BLOCKS if n > 75 or block.strips == 1],
    ids=str,
)
def test_each_tiling_without_spills(arch, block, monkeypatch):
    monkeypatch.setattr(tiling.Problem, "choices", lambda self: [tiling.Tiling(block, min(2, self.iterations))])
    facts = inspect_source(relayq.build(case("fused epilogues")[0], f"cuda -arch={arch}").source(), arch)
    assert ({"mma", "ldmatrix", "cp.async"} <= facts.instructions) == (arch != "sm_75")
    assert facts.local_bytes == 0


@generates
@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_int16_in_the_largest_block_without_spills(arch, monkeypatch):
    choices = tiling.Problem.choices

    def largest(problem):
        return [max(choices(problem), key=lambda x: (x.block.tiles, x.block.rows, x.splits == 2))]

    monkeypatch.setattr(tiling.Problem, "choices", largest)
    net = nets.Net()
    x = net.conv(nets.relu(net.conv(net.input(1, 128, 9, 9), 128)), 128, groups=128)
    qmod = nets.quantized(net.module(net.dense(ops.reshape(x, (4, -1)))), nbit_input=16, dtype_input="int16")
    facts = inspect_source(relayq.build(qmod, f"cuda -arch={arch}").source(), arch)
    assert ({"mma", "ldmatrix", "cp.async"} <= facts.instructions) == (arch != "sm_75")
    assert (facts.local_bytes, "dp4a" in facts.instructions) == (0, True)


@generates
@pytest.mark.parametrize(("arch", "instructions"), [("sm_75", {"dp4a"}), ("sm_90", {"mma"})])
def test_every_weight_width_without_spills(arch, instructions):
    facts = inspect_source(relayq.build(case("weight widths")[0], f"cuda -arch={arch}").source(), arch)
    assert (facts.local_bytes, facts.instructions) == (0, instructions)


@pytest.mark.slow
@generates
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_the_longest_groups_in_every_kernel_without_spills(arch):
    layers = [gpu_cases.Grouped(8, 256, 1024, 128), gpu_cases.Grouped(7, 16, 1024, 128)]
    facts = inspect_source(
        relayq.build(gpu_cases.in_groups(Symbol("rows"), layers), f"cuda -arch={arch}").source(), arch
    )
    assert (facts.local_bytes, "mma" in facts.instructions) == (0, arch != "sm_75")


@pytest.mark.slow
@generates
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_open_attention_and_decoding_without_spills(arch):
    mod = nets.quantized(jobs.transformer(1, 256, 2), calibrated=False)
    assert inspect_source(relayq.build(mod, f"cuda -arch={arch}").source(), arch).local_bytes == 0


@pytest.mark.slow
def test_resnet_50_takes_at_most_54_launches():
    graph = specialize(read_lowered(jobs.resnet([3, 4, 6, 3], is_bottleneck=True), None), {"x": (1, 3, 224, 224)})
    qmod = relayq.quantize(mod := dialect.write(graph), dataset=nets.samples(mod, 1))
    device = machine.describe({"arch": "sm_80"})
    kernels = Kernels(plan_on(read_lowered(qmod, None), device), device, "")
    assert sum(map(len, kernels.launches.values())) == len(kernels.plan.calls) <= 54


@pytest.mark.slow
@generates
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_most_accumulators_without_spills(arch):
    """These shapes get the largest blocks, for a shortcut beside its layer and for attention's widest heads too."""
    resnet, bert = jobs.resnet([1, 1], is_bottleneck=True, side=32), jobs.transformer(1, 256, 2)
    for qmod, shape in [(nets.quantized(resnet), (512, 3, 32, 32)), (nets.quantized(bert, False), (64, 128, 256))]:
        fixed = dialect.write(specialize(read_lowered(qmod, None), {"x": shape}))
        assert inspect_source(relayq.build(fixed, f"cuda -arch={arch}").source(), arch).local_bytes == 0


def test_padding_takes_no_launch(qmod):
    device = machine.describe({"arch": "sm_80"})
    kernels = Kernels(plan_on(read_lowered(qmod, None), device), device, "")
    steps = [describe(step) for step in kernels.plan.calls]
    assert [step.op for step in steps if step.dtype == "int8"][:4] == ["elementwise", *["nn.conv2d"] * 3]
    assert ("pad", "int8") not in [(step.op, step.dtype) for step in steps]


@generates
def test_rms_norm_without_spills():
    assert inspect_source(relayq.build(rms_norms.module(), "cuda -arch=sm_80").source(), "sm_80").local_bytes == 0


@generates
def test_tvm_alone_compiles_a_quantized_module(calibrated, mod):
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152, "thread_warp_size": 32}
    target, qmod = (
        tvm.target.Target({"kind": "cuda", "arch": "sm_80", **limits}, "llvm"),
        nets.quantized(mod, calibrated),
    )
    cuda_compilers.require_one()
    if compat.HAS_RELAY:
        library = tvm.relay.build(qmod, target).get_lib()
    else:
        library = tvm.compile(qmod, target, relax_pipeline=tvm.relax.get_default_pipeline(target)).mod.imports[0]
    assert "signed char" in gpu.cuda_source(library)


@generates
def test_a_lowered_module_brings_its_tensor_core_kernels(qmod):
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, "llvm")
    built = Script(relayq.lower(qmod, target), target).built
    assert "mma" in inspect_source(cuda_sources(built.lib if compat.HAS_RELAY else built.mod), "sm_80").instructions


@generates
def test_nvccs_image_has_machine_code_and_ptx():
    source = 'extern "C" __global__ void half(float* x) { *x /= 3; }'
    image = cuda_compilers.with_nvcc(source, 80)
    # A fat binary's header, and then for each part its kind, and the sizes of its header and its content.
    start, kinds = int.from_bytes(image[6:8], "little"), set()
    while start < len(image):
        kind, header, content = struct.unpack_from("<HxxIQ", image, start)
        start, kinds = start + header + content, kinds | {kind}
    assert kinds == {1, 2}
    with pytest.raises(relayq.QuantizationError, match=r"nvcc couldn't compile for sm_11 .*Unsupported"):
        cuda_compilers.with_nvcc(source, 11)


@generates
def test_nvrtc_needs_no_toolkit(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings", reason="needs cuda-bindings")
    sources = [
        relayq.build(x, "cuda -arch=sm_80").source() for x in (case("products")[0], edge_values.case("elementwise")[1])
    ]
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setenv("CUDA_PATH", str(tmp_path))
        products, floats = (cuda_compilers.compiled(source, 80).decode() for source in sources)
        with pytest.raises(relayq.QuantizationError, match="NVRTC couldn't compile for sm_11"):
            cuda_compilers.compiled("", 11)
    assert "mma.sync" in products
    assert "mul.rn.f32" in floats
    assert "mul.rn.ftz" not in floats
    (tmp_path / "model.ptx").write_text(products.rstrip("\0"))
    subprocess.run(["ptxas", "-arch=sm_90", "model.ptx"], cwd=tmp_path, check=True)


@generates
def test_what_is_missing_is_named(qmod, monkeypatch, tmp_path):
    if not machine.missing_for_cuda():
        pytest.skip("this machine has a GPU")
    with pytest.raises(relayq.QuantizationError, match=r"lacks .*(driver|GPU|runtime).*-arch=sm_80"):
        relayq.build(qmod, "cuda")
    with pytest.raises(relayq.QuantizationError, match=r"lacks .*(driver|GPU|runtime)"):
        relayq.build(qmod, "cuda -arch=sm_80").benchmark()
    with pytest.raises(relayq.QuantizationError, match="sm_61 or later"):
        relayq.build(qmod, "cuda -arch=sm_52")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    monkeypatch.setattr(cuda_compilers, "_has_bindings", lambda: False)
    with pytest.raises(relayq.QuantizationError, match="needs nvcc or NVRTC"):
        relayq.build(qmod, "cuda -arch=sm_80")


@pytest.mark.skipif(gpu.can_generate_cuda(), reason="this TVM generates CUDA")
class TestWithoutAGenerator:
    @pytest.mark.parametrize("target", ["cuda", "cuda -arch=sm_80"])
    def test_the_error_says_so(self, qmod, target):
        with pytest.raises(relayq.QuantizationError, match=r"can't generate CUDA.*USE_CUDA"):
            relayq.build(qmod, target)

    @pytest.mark.parametrize("is_lowered", [False, True])
    @pytest.mark.parametrize("is_open", [False, True])
    def test_all_but_the_generator_works(self, is_lowered, is_open, monkeypatch, request):
        net, kernels, target = nets.Net(), [], "cuda -arch=sm_80"
        ordered = dialect.call(lambda x: dialect.ops.sort(x, axis=1), [net.conv(net.input(1, 3, 8, 8))])
        transformer = nets.transformer(1, Symbol("length"))
        qmod = nets.quantized(transformer, calibrated=False) if is_open else nets.quantized(net.module(ordered))

        def generate(mod, target):
            kernels.extend(mod.functions.values())
            return tvm.runtime._ffi_api.SourceModuleCreate("", "cu")

        tvm.register_func("target.build.cuda", generate)
        request.addfinalizer(lambda: tvm._ffi.registry.remove_global_func("target.build.cuda"))
        monkeypatch.setattr(cuda_compilers, "require_one", lambda: None)
        if is_lowered:
            Script(relayq.lower(qmod, target), target, "vm" if is_open else "graph")
        else:
            relayq.build(qmod, target)
        assert any("relayq_mma" in str(kernel) for kernel in kernels)
        assert any("__shfl_sync" in str(kernel) for kernel in kernels) == is_open
