"""The time and the SQNR of one model in float, with 16-bit activations throughout, and in int8.

python -m benchmarks.precisions [MODEL.onnx --calibration DATA --evaluation DATA] [--threads N]
"""

from __future__ import annotations

import functools
from typing import Any

import relayq

from . import common

_INT16: dict[str, Any] = {"nbit_input": 16, "dtype_input": "int16"}


def main() -> None:
    args = common.parser(__doc__).parse_args()
    job = common.job(args)
    statistics = relayq.calibrate(job.mod, None, job.calibration)

    def quantized(dataset: Any, **options: Any) -> Any:
        with relayq.qconfig(**options, **common.NO_FLOOR if dataset else {}):
            return relayq.quantize(job.mod, None, dataset)

    modules = {
        "float": job.mod,
        "int16": quantized(statistics, **_INT16),
        "int8": quantized(statistics),
        "int16, no dataset": quantized(None, **_INT16),
        "int8, no dataset": quantized(None),
    }
    models = {name: relayq.build(mod, threads=args.threads) for name, mod in modules.items()}
    outputs = {name: common.first_outputs(model.run, job.evaluation) for name, model in models.items()}
    ms = common.median_ms({name: functools.partial(model.run, job.evaluation[0]) for name, model in models.items()})
    print(f"{'':20}{'ms':>8}{'x float':>9}{'x int8':>8}{'dB':>7}")
    for name, own in ms.items():
        db = "" if name == "float" else f"{common.sqnr(outputs['float'], outputs[name]):7.1f}"
        print(f"{name:20}{own:8.2f}{own / ms['float']:9.2f}{own / ms['int8']:8.2f}{db}")


if __name__ == "__main__":
    main()
