"""Time and accuracy beside ONNX Runtime and OpenVINO, in one run. Needs `pip install ".[demo,peers]"`.

python -m benchmarks.peers [MODEL.onnx --calibration DATA --evaluation DATA]
"""

from __future__ import annotations

import collections
import functools
import importlib
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable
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
    """Some start with a convolution or two."""
    counts = collections.Counter(node.op_type for node in job.onnx.graph.node)
    return counts["Conv"] <= min(2, counts["MatMul"] + counts["Gemm"])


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
            quantization.quantize_dynamic(source, result, per_channel=True, op_types_to_quantize=["MatMul", "Gather"])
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


def quantize_with_nncf(job: Job) -> Any:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    core, kind = openvino.Core(), nncf.ModelType.TRANSFORMER if _is_transformer(job) else None
    source, data = core.read_model(job.onnx.SerializeToString()), nncf.Dataset(job.calibration)
    return nncf.quantize(source, data, subset_size=len(job.calibration), model_type=kind)


def compile_with_openvino(model: Any, threads: int, goal: str) -> Any:
    import openvino

    hints = {"PERFORMANCE_HINT": goal, "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    return openvino.Core().compile_model(model, "CPU", hints)


def _openvino(job: Job, threads: int) -> Runner:
    request = compile_with_openvino(quantize_with_nncf(job), threads, "LATENCY").create_infer_request()
    return lambda feed: [request.infer(feed)[0].copy()]


def _share_of_peak(model: relayq.Model, ms: float) -> float:
    """Its multiply-adds in a second, over the most that the CPU's int8 instructions do."""
    macs = sum(step.macs for step in model.profile(runs=1).steps)
    return 1e3 * macs / ms / (model._backend.peak_macs_per_second(True) or math.nan)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out relayq in float, and with no dataset")
    parser.add_argument("--qdq", action="store_true", help="also run ONNX Runtime's int8 model on relayq's kernels")
    parser.add_argument("--min-sqnr", type=float, help="in place of the default floor, which random weights may miss")
    args = parser.parse_args()
    job, cpu = common.job(args), machine.describe("llvm", args.threads or default_threads())
    build = functools.partial(relayq.build, target=args.target or "llvm", threads=cpu.threads)
    theirs = functools.cache(lambda: quantize_with_onnxruntime(job))

    @functools.cache
    def ours() -> relayq.Model:
        with relayq.qconfig(min_sqnr=args.min_sqnr):
            return build(relayq.quantize(*relayq.from_onnx(job.onnx), job.calibration))

    makers: dict[str, Callable[[], Runner]] = {
        "ONNX Runtime float": lambda: _onnxruntime(job.onnx, cpu.threads),
        "ONNX Runtime int8": lambda: _onnxruntime(theirs(), cpu.threads),
        "OpenVINO int8": lambda: _openvino(job, cpu.threads),
        "relayq int8": lambda: ours().run,
    }
    if not args.quick:
        makers["relayq float"] = lambda: build(job.mod).run
        makers["relayq int8, no dataset"] = lambda: build(relayq.quantize(job.mod)).run
    if args.qdq:
        makers["relayq, ONNX Runtime's QDQ"] = lambda: build(relayq.from_onnx(theirs())[0]).run
    for peer in ("nncf", "openvino", "onnxruntime.quantization"):
        importlib.import_module(peer)  # or their time would count
    engines, seconds = {}, {}
    for name, make in makers.items():
        start, engines[name] = time.perf_counter(), make()
        engines[name](job.evaluation[0])
        seconds[name] = time.perf_counter() - start
    ms = common.median_ms({name: functools.partial(run, job.evaluation[0]) for name, run in engines.items()})
    expected, rows = common.first_outputs(engines["ONNX Runtime float"], job.evaluation), []
    for name, run in engines.items():
        result = common.first_outputs(run, job.evaluation)
        agreement = f"{(result.argmax(-1) == expected.argmax(-1)).mean():.1%}" if result.ndim == 2 else ""
        times = f"{ms[name]:.2f}", f"{ms[name] / ms['relayq int8']:.2f}"
        rows.append([name, *times, f"{common.sqnr(expected, result):.1f}", agreement, f"{seconds[name]:.1f}"])
    instructions = "amx" if cpu.has_amx else cpu.isa.name
    print(f"{cpu.target.attrs['mcpu']} ({instructions}), {cpu.threads} threads, {len(job.evaluation)} samples")
    print(text_table(["engine", "ms", "x relayq int8", "SQNR dB", "top-1 as float", "s to prepare"], rows))
    print(f"relayq int8 runs at {_share_of_peak(ours(), ms['relayq int8']):.0%} of the measured peak.")


if __name__ == "__main__":
    main()
