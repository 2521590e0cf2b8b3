"""Time and accuracy beside ONNX Runtime and OpenVINO, in one run. Needs `pip install ".[demo,peers]"`.

python -m benchmarks.peers [MODEL.onnx --calibration DATA --evaluation DATA]
"""

from __future__ import annotations

import functools
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import relayq
from relayq.compiler.cpu import machine
from relayq.runtime.cores import default_threads
from relayq.tables import text_table

from . import common
from .common import Feed, Job, Runner

os.environ.update(CI="true", NNCF_CI="1")  # turns the peers' telemetry off


def _is_transformer(job: Job) -> bool:
    return not any(node.op_type == "Conv" for node in job.onnx.graph.node)


def quantize_with_onnxruntime(job: Job, **options: Any) -> Any:
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(job.calibration)

        def get_next(self) -> Feed | None:
            return next(self.remaining, None)

    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(job.onnx, source)
        if _is_transformer(job):
            quantization.quantize_dynamic(source, result, per_channel=True)
        else:
            options = options or {"activation_type": quantization.QuantType.QUInt8}
            quantization.quantize_static(source, result, Reader(), per_channel=True, **options)
        return onnx.load(result)


def _onnxruntime(model: Any, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feed: session.run(None, feed)


def _openvino(job: Job, threads: int) -> Runner:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    core, kind = openvino.Core(), nncf.ModelType.TRANSFORMER if _is_transformer(job) else None
    source, data = core.read_model(job.onnx.SerializeToString()), nncf.Dataset(job.calibration)
    model = nncf.quantize(source, data, subset_size=len(job.calibration), model_type=kind)
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", hints).create_infer_request()
    return lambda feed: [request.infer(feed)[0].copy()]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--qdq", action="store_true", help="also run ONNX Runtime's int8 model on relayq's kernels")
    args = parser.parse_args()
    job, cpu = common.job(args), machine.describe("llvm", args.threads or default_threads())
    build = functools.partial(relayq.build, target=args.target or "llvm", threads=cpu.threads)
    qmod, theirs = relayq.quantize(job.mod, None, job.calibration), quantize_with_onnxruntime(job)
    engines = {
        "ONNX Runtime float": _onnxruntime(job.onnx, cpu.threads),
        "ONNX Runtime int8": _onnxruntime(theirs, cpu.threads),
        "OpenVINO int8": _openvino(job, cpu.threads),
        "relayq float": build(job.mod).run,
        "relayq int8": build(qmod).run,
        "relayq int8, no dataset": build(relayq.quantize(job.mod)).run,
    }
    if args.qdq:
        engines["relayq, ONNX Runtime's QDQ"] = build(relayq.from_onnx(theirs)[0]).run
    ms = common.median_ms({name: functools.partial(run, job.evaluation[0]) for name, run in engines.items()})
    results = {name: common.first_outputs(run, job.evaluation) for name, run in engines.items()}
    expected = results["ONNX Runtime float"]
    rows = [
        [
            name,
            f"{ms[name]:.2f}",
            f"{ms[name] / ms['relayq int8']:.2f}",
            f"{common.sqnr(expected, result):.1f}",
            f"{(result.argmax(-1) == expected.argmax(-1)).mean():.1%}",
        ]
        for name, result in results.items()
    ]
    print(f"{cpu.target.attrs['mcpu']} ({cpu.integer.name}), {cpu.threads} threads, {len(job.evaluation)} samples")
    print(text_table(["engine", "ms", "x relayq int8", "SQNR dB", "top-1 as float"], rows))


if __name__ == "__main__":
    main()
