"""PyTorch's models through TVM's own front ends. `ci/frameworks` runs this."""

import pytest

import relayq
from relayq.compat import HAS_RELAY, tvm
from tests import nets
from tests.compiler.lowering.test_tvms_own_build import operators
from tests.tvm_scripts import Script

torchvision = pytest.importorskip("torchvision", reason="needs ci/frameworks")
torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
relay_only = pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")
relax_only = pytest.mark.skipif(HAS_RELAY, reason="needs Relax")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def imported(model, example, **options):
    if HAS_RELAY:
        traced = (
            model if isinstance(model, torch.jit.ScriptModule) else torch.jit.trace(model, example, check_trace=False)
        )
        port = ("x", (tuple(example.shape), str(example.dtype).removeprefix("torch.")))
        return tvm.relay.frontend.from_pytorch(traced, [port], **options)
    from tvm.relax.frontend.torch import from_exported_program

    return from_exported_program(torch.export.export(model, (example,)), **options), None


def assert_quantizes(model, samples, mod, params, db=30):
    qmod = relayq.quantize(mod, params, samples)
    assert sum(layer.mac_share for layer in relayq.report(qmod).layers if layer.precision == "int8") > 0.9
    script = Script(qmod, executor="vm")
    assert operators(script)
    with torch.no_grad():
        assert nets.sqnr(model(samples[0]).numpy(), script.run({"x": samples[0].numpy()})[0]) > db


def small_cnn():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 16)
    (model := nn.Sequential(*layers))(torch.randn(4, 3, 8, 8))  # for the norm's statistics
    return model.eval()


MODELS = {
    "resnet18": lambda: (torchvision.models.resnet18().eval(), torch.randn(8, 1, 3, 64, 64)),
    "encoder": lambda: (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).eval(), torch.randn(8, 2, 8, 64)),
}
if HAS_RELAY:  # Relax's front end mixes its dtypes
    MODELS["float16"] = lambda: (small_cnn().half(), torch.randn(8, 1, 3, 8, 8).half())


@pytest.mark.parametrize("name", MODELS)
def test_a_float_model(name):
    model, samples = MODELS[name]()
    assert_quantizes(model, samples, *imported(model, samples[0]))


@relax_only
def test_params_that_are_kept_as_inputs():
    model, samples = small_cnn(), torch.randn(8, 1, 3, 8, 8)
    mod, _ = imported(model, samples[0], keep_params_as_input=True)
    assert_quantizes(model, samples, mod, None)
    detached, params = tvm.relax.frontend.detach_params(mod)
    assert_quantizes(model, samples, detached, params)
    assert_quantizes(model, samples, detached, params["main"])


@relax_only
def test_an_fx_graph():
    from tvm.relax.frontend.torch import from_fx

    model, samples = small_cnn(), torch.randn(8, 1, 3, 8, 8)
    assert_quantizes(model, samples, from_fx(torch.fx.symbolic_trace(model), [((1, 3, 8, 8), "float32")]), None)


@relay_only
def test_a_scripted_loop():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Linear(16, 16)

        def forward(self, x):
            for _ in range(3):
                x = torch.tanh(self.cell(x))
            return x

    model, samples = Recurrent().eval(), torch.randn(8, 2, 16)
    assert_quantizes(model, samples, *imported(torch.jit.script(model), samples[0]))


def assert_like_pytorch(model, example):
    mod, params = imported(model, example)
    built, expected = relayq.build(mod, "llvm", params), model(example).detach().numpy()
    assert {step.dtype for step in built.profile(example, 1).steps if step.macs} == {"int8"}
    # The front end rounds otherwise than PyTorch in places, so TVM's own result for its module is the measure.
    feed = {"x": example.numpy()}
    tvms_db = min(nets.sqnr(expected, Script(mod, level=2, params=params).run(feed)[0]), 60)
    for [result] in (built.run(feed), Script(relayq.lower(mod, "llvm", params)).run(feed)):
        assert nets.sqnr(expected, result) > tvms_db - 1 > 20


@relay_only
def test_a_model_that_pytorch_quantized():
    model, samples = torchvision.models.quantization.resnet18().eval(), torch.randn(8, 3, 64, 64)
    model.fuse_model()
    model.qconfig = torch.ao.quantization.get_default_qconfig("fbgemm")
    torch.ao.quantization.prepare(model, inplace=True)(samples)
    assert_like_pytorch(torch.ao.quantization.convert(model), samples[:1])


@relay_only
def test_a_model_that_pytorch_quantizes_at_run_time():
    model, example = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16)).eval(), torch.randn(4, 32)
    assert_like_pytorch(torch.ao.quantization.quantize_dynamic(model), example)
