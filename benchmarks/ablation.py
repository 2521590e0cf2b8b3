"""What each algorithm gains: the output's SQNR on held-out data, with one option changed at a time.

python -m benchmarks.ablation [MODEL.onnx --calibration DATA --evaluation DATA]
"""

from __future__ import annotations

from typing import Any

import relayq

from . import common

_ALL_OFF = {"weight_rounding": "nearest", "bias_correction": False, "equalize": False, "token_ranges": False}
_CHANGES: dict[str, dict[str, Any]] = {
    **{f"{name}={value!r}": {name: value} for name, value in _ALL_OFF.items()},
    "those four together": _ALL_OFF,
    **{f"calibrate_mode={m!r}": {"calibrate_mode": m} for m in ("output_error", "mse", "percentile", "kl_divergence")},
    "weight_scale='max'": {"weight_scale": "max"},
}


def main() -> None:
    job = common.job(common.parser(__doc__).parse_args())
    expected = common.first_outputs(relayq.build(job.mod).run, job.evaluation)
    statistics = relayq.calibrate(job.mod, None, job.calibration)

    def db(dataset: Any, **options: Any) -> float:
        with relayq.qconfig(**options, **common.NO_FLOOR if dataset else {}):
            model = relayq.build(relayq.quantize(job.mod, None, dataset))
        return common.sqnr(expected, common.first_outputs(model.run, job.evaluation))

    print(f"{'defaults':32}{(default := db(statistics)):6.1f} dB", flush=True)
    for name, options in _CHANGES.items():
        print(f"{name:32}{db(statistics, **options) - default:+6.1f}", flush=True)
    print(f"{'no dataset':32}{db(None) - default:+6.1f}")


if __name__ == "__main__":
    main()
