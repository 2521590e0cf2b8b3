import pytest

import relayq
from tests import nets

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
