import re

import pytest

import relayq
from tests import nets
from tests.paths import ROOT

if relayq.compat.HAS_RELAY:
    pytest.skip("Relay has no front end for torch.export", allow_module_level=True)
torch = pytest.importorskip("torch")


@pytest.mark.parametrize("detached", [False, True])
def test_an_exported_program(detached):
    from tvm import relax
    from tvm.relax.frontend.torch import from_exported_program

    torch.manual_seed(0)
    nn = torch.nn
    features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.Hardswish()
    net = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)).eval()
    images = torch.randn(16, 1, 3, 16, 16)
    mod, params = from_exported_program(torch.export.export(net, (images[0],)), keep_params_as_input=detached), None
    if detached:
        mod, params = relax.frontend.detach_params(mod)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images[:, 0], torch.arange(16)), 5)
    qmod = relayq.quantize(mod, params, loader)
    assert set(nets.layer_dtypes(qmod).values()) == {"int8"}
    assert nets.worst_db(lambda x: [net(x).detach().numpy()], nets.built(qmod).run, list(images[:4])) > 35


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (torch.nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.norm = torch.nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.relu(self.norm(self.conv2(torch.relu(self.conv1(x)))) + x)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer4, self.drop = torch.nn.Sequential(Block(), Block()), torch.nn.Dropout()
        self.fc, self.mix = torch.nn.Linear(8, 10), torch.nn.Parameter(torch.eye(8))

    def forward(self, image):
        features = self.drop(self.layer4(image).mean((2, 3))) @ self.mix
        return {"logits": self.fc(features), "nothing": None, "parts": [features]}


def test_from_torch_keeps_names_opens_the_batch_and_leaves_the_module_alone():
    torch.manual_seed(0)
    net, images = Classifier(), torch.randn(16, 8, 6, 6)
    net.fc.eval()
    mod, params = relayq.from_torch(net, images[:1])
    assert (net.training, net.layer4[0].norm.training, net.fc.training) == (True, True, False)
    assert not net.layer4[0].norm.running_mean.any()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, torch.arange(16)), 5)
    with relayq.qconfig(skip_layers=["layer4.1.conv2"]):
        qmod = relayq.quantize(mod, params, loader)
    convolutions = [f"layer4.{block}.conv{number}" for block in (0, 1) for number in (1, 2)]
    assert list(nets.layer_dtypes(qmod)) == [*convolutions, "matmul", "fc"]
    assert nets.float_layers(qmod) == ["layer4.1.conv2"]
    model = nets.built(qmod)
    assert (model.inputs, model.output_names) == ({"image": ((None, 8, 6, 6), "float32")}, ["logits", "parts.0"])
    assert nets.sqnr(net.eval()(images[:3])["logits"].detach(), model.run(images[:3])[0]) > 35


def test_a_batch_that_the_code_fixes_and_arguments_by_name():
    class Flat(torch.nn.Module):
        def forward(self, a, b, factor):
            return torch.cat((a - factor * b).unbind(0))

    with pytest.warns(relayq.RelayqWarning, match="fixes axis 0 of its input at 2"):
        mod, _ = relayq.from_torch(Flat(), {"b": (same := torch.ones(2, 4)), "a": same, "factor": 3})
    model = relayq.build(mod)
    assert (model.run({"a": same, "b": 2 * same})[0].tolist(), model.output_names) == ([-5] * 8, ["output0"])


def test_errors_name_the_fix():
    net = torch.nn.Linear(4, 2)
    with pytest.raises(TypeError, match=r"relayq\.from_torch\(module, example_inputs\)"):
        relayq.quantize(net)
    with pytest.raises(relayq.QuantizationError, match="runs on `example_inputs`"):
        relayq.from_torch(net, torch.ones(2, 5))
    with pytest.raises(TypeError, match="ndarray with no tensor"):
        relayq.from_torch(net, torch.ones(2, 4).numpy())
    assert net.training


def test_the_manuals_example():
    [code] = re.findall(r"```python\n(import torch\n.*?)```", (ROOT / "docs" / "importing.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert nets.layer_dtypes(names["qmod"]) == {"0": "int8", "3": "float32"}
