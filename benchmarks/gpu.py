"""ResNet-50 on this machine's GPU: int8 beside relayq's float, and beside the peers that are installed.

python -m benchmarks.gpu [--batch 32]

Every engine is timed with its input already on the GPU.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import relayq
from relayq import compat, examples
from relayq.ir import Array
from relayq.runtime.host import missing_for_cuda
from relayq.tables import text_table

from . import common, peers

Runs = dict[str, Callable[[], object]]


def _in_onnxruntime(job: common.Job, images: Array) -> Runs:
    import onnxruntime

    def runner(model: Any, provider: Any) -> Callable[[], object]:
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
        binding = session.io_binding()
        binding.bind_ortvalue_input("data", onnxruntime.OrtValue.ortvalue_from_numpy(images, "cuda"))
        binding.bind_output(session.get_outputs()[0].name, "cuda")
        return functools.partial(session.run_with_iobinding, binding)

    providers, runs = onnxruntime.get_available_providers(), {}
    if "CUDAExecutionProvider" in providers:
        runs["ONNX Runtime float"] = runner(job.onnx, "CUDAExecutionProvider")
    if "TensorrtExecutionProvider" in providers and importlib.util.find_spec("tensorrt"):
        # TensorRT takes symmetric grids and float biases only.
        int8 = peers.quantize_with_onnxruntime(job, extra_options={"ActivationSymmetric": True, "QuantizeBias": False})
        runs["TensorRT int8"] = runner(int8, ("TensorrtExecutionProvider", {"trt_int8_enable": True}))
    return runs


def _in_pytorch(job: common.Job, images: Array) -> Runs:
    import torch
    import torchvision

    model, data = torchvision.models.resnet50().eval().cuda(), torch.from_numpy(images).cuda()

    @torch.inference_mode()
    def run() -> None:
        model(data)
        torch.cuda.synchronize()

    return {"PyTorch float": run}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    batch = parser.parse_args().batch
    if missing := missing_for_cuda():
        sys.exit(f"This machine lacks {missing}.")
    source = examples.resnet(examples.download("timm/resnet50.a1_in1k", "model.safetensors"), batch)
    images = np.resize(examples.calibration_photos(), (batch, 3, 224, 224))
    job = common.Job(source, relayq.from_onnx(source)[0], [{"data": images}], [])
    on_gpu = compat.empty_tensor(images.shape, "float32", compat.tvm.cuda()).copyfrom(images)
    modules = {"relayq float": job.mod, "relayq int8": relayq.quantize(job.mod, None, job.calibration)}
    models = {name: relayq.build(mod, "cuda") for name, mod in modules.items()}
    runs: Runs = {name: functools.partial(model.run_dlpack, {"data": on_gpu}) for name, model in models.items()}
    for package, peer in {"onnxruntime": _in_onnxruntime, "torchvision": _in_pytorch}.items():
        runs.update(peer(job, images) if importlib.util.find_spec(package) else {})
    ms = common.median_ms(runs)
    print(f"{compat.tvm.cuda().device_name}, batch {batch}")
    print(
        text_table(
            ["engine", "ms", "x relayq int8"],
            [[name, f"{t:.2f}", f"{t / ms['relayq int8']:.2f}"] for name, t in ms.items()],
        )
    )
    print(f"SQNR of int8: {common.sqnr(*(model.run(images)[0] for model in models.values())):.1f} dB")


if __name__ == "__main__":
    main()
