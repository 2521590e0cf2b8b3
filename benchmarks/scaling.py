"""Time for each sample, by batch size and by thread count, relative to one sample on every core.

python -m benchmarks.scaling
"""

from __future__ import annotations

import functools

import numpy as np

import relayq
from relayq import examples
from relayq.runtime.cores import default_threads

from . import common


def main() -> None:
    weights, photos = examples.download("timm/resnet50.a1_in1k", "model.safetensors"), examples.calibration_photos()
    qmod = relayq.quantize(*relayq.from_onnx(examples.resnet(weights, "batch")), photos[::5])
    cores = default_threads()
    cases = {
        f"batch {n}, {threads} threads": (n, threads) for n, threads in [(1, cores), (8, cores), (32, cores), (1, 1)]
    }
    runs = {
        name: functools.partial(relayq.build(qmod, threads=threads).run, np.concatenate(photos[:batch]))
        for name, (batch, threads) in cases.items()
    }
    per_sample = {name: ms / cases[name][0] for name, ms in common.median_ms(runs, 5).items()}
    for name, ms in per_sample.items():
        print(f"ResNet-50, {name:22}{ms:8.2f} ms a sample {ms / next(iter(per_sample.values())):6.2f}x")


if __name__ == "__main__":
    main()
