import pytest


@pytest.fixture(params=[80, 75], ids=["tensor cores", "dp4a"])
def cuda(request, monkeypatch):
    """A target that runs here: on the GPU, or with --emulate-gpu in software."""
    from relayq.compiler.cuda import gemm, machine, warps

    if request.config.emulator:
        request.config.emulator.become(request.param)
    elif missing := machine.missing_for_cuda():
        pytest.skip(f"this machine lacks {missing}")
    elif request.param > machine.local_capability() // 10 * 10 + 5:
        pytest.skip("this GPU has no int8 tensor cores of that shape")
    elif request.param < 80:
        monkeypatch.setattr(gemm, "TensorCores", warps.Dp4a)
    return "cuda"
