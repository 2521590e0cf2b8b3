"""The kit's peers, on a CPU. `ci/frameworks` runs this."""

import pytest

torch = pytest.importorskip("torch", reason="needs ci/frameworks")
DECODER = {"kind": "decoder", "layers": 2, "width": 32, "heads": 4, "shared": 2, "hidden": 48, "words": 50}


@pytest.fixture
def cudnn_calls():
    """Gives cuDNN's fused ops kernels for a CPU, under PyTorch's own signatures, and lists the calls."""
    library, calls = torch.library.Library("aten", "IMPL"), []

    def with_residual(x, weight, residual, alpha, bias, *window):
        calls.append(alpha)
        return (torch.conv2d(x, weight, bias, *window) + alpha * residual).relu()

    library.impl("cudnn_convolution_add_relu", with_residual, "CPU")
    library.impl("cudnn_convolution_relu", lambda x, weight, *rest: with_residual(x, weight, 0, 0, *rest), "CPU")
    yield calls
    library._destroy()


def result(form, peer, shape):
    from benchmarks.kit.runner.peers import Peers

    torch.manual_seed(0)
    return Peers(form, "cpu").network(peer, shape)().float()


def assert_close(expected, actual):
    assert (expected - actual).norm() < 0.01 * expected.norm()


def test_every_relu_and_residual_is_fused(cudnn_calls):
    peer, shape = {"kind": "resnet", "depths": [1, 2], "is_bottleneck": True, "width": 4}, (2, 3, 16, 16)
    assert_close(result("eager", peer, shape), result("fused", peer, shape))
    assert cudnn_calls == [0, *[0, 0, 1] * 3]


@pytest.mark.parametrize(
    ("peer", "shape", "expected"),
    [
        ({"kind": "transformer", "layers": 1, "width": 32, "heads": 2}, (2, 5, 32), (2, 5, 32)),
        (DECODER | {"seen": 0}, (1, 6), (1, 1, 50)),
        (DECODER | {"seen": 9}, (1, 1), (1, 1, 50)),
    ],
)
def test_fused_attention_gives_what_eager_does(peer, shape, expected):
    eager = result("eager", peer, shape)
    assert eager.shape == expected
    assert_close(eager, result("fused, with FlashAttention", peer, shape))
