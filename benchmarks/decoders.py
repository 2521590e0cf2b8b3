"""Text generation beside ONNX Runtime, OpenVINO and llama.cpp, in one run. Needs `pip install ".[peers]"`.

python -m benchmarks.decoders MODEL.onnx TOKENS.npz [--gguf MODEL.gguf ...]

The model has Optimum's inputs and outputs. TOKENS has rows of 128 ids, under `calibration` and `evaluation`.
With `--gguf`, llama.cpp's `llama-bench` must be on PATH, and built for this CPU: a generic build is much slower.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx

import relayq
from relayq.dialects import dialect
from relayq.ir import Array, Graph, ops
from relayq.runtime.cores import default_threads
from relayq.tables import cell, text_table

from .common import Feed, Runner

os.environ.update(CI="true", NNCF_CI="1")  # turns the peers' telemetry off
_GROUP, _NEW_TOKENS, _FAR = 32, 32, 2000


class Text:
    """One sequence. With a session, that holds the cache."""

    def __init__(self, pasts: Feed, run: Runner, reset: Callable[[], None] | None = None) -> None:
        self.empty, self.run, self.reset = ({} if reset else pasts), run, reset
        self.pasts, self.length = self.empty, 0

    def feed(self, ids: Array) -> Feed:
        end = self.length + len(ids)
        positions = {"attention_mask": np.ones((1, end), "int64"), "position_ids": np.arange(self.length, end)[None]}
        return {"input_ids": ids[None].astype("int64"), **positions, **self.pasts}

    def extend(self, ids: Array) -> Array:
        logits, *presents = self.run(self.feed(ids))
        self.pasts, self.length = dict(zip(self.pasts, presents, strict=False)), self.length + len(ids)
        return logits[0]

    def start(self, ids: Array) -> Array:
        self.pasts, self.length = self.empty, 0
        if self.reset:
            self.reset()
        return self.extend(ids)

    def ms_for_each_token(self, logits: Array) -> float:
        start = time.perf_counter()
        for _ in range(_NEW_TOKENS):
            logits = self.extend(logits[-1:].argmax(-1))
        return 1e3 * (time.perf_counter() - start) / _NEW_TOKENS

    def ms(self, prompt: Array) -> tuple[float, float]:
        time.sleep(0.3)  # the last engine's threads are still spinning
        start, logits = time.perf_counter(), self.start(prompt)
        return 1e3 * (time.perf_counter() - start), self.ms_for_each_token(logits)

    def log_probabilities(self, ids: Array) -> Array:
        logits = self.start(ids).astype("float64")
        return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def _onnxruntime(path: Path, bits: int | None, folder: Path) -> tuple[Runner, Path]:
    import onnxruntime
    from onnxruntime.quantization import matmul_nbits_quantizer as blocks

    if bits:
        config = blocks.DefaultWeightOnlyQuantConfig(_GROUP, is_symmetric=False, accuracy_level=4, bits=bits)
        (quantizer := blocks.MatMulNBitsQuantizer(onnx.load(path), bits=bits, algo_config=config)).process()
        onnx.save(quantizer.model.model, path := folder / f"{bits}.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = default_threads(), 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed), path


def _openvino(path: Path, bits: int, folder: Path) -> tuple[Runner, Path]:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    core, options = (
        openvino.Core(),
        {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": _GROUP} if bits == 4 else {},
    )
    openvino.save_model(nncf.compress_weights(core.read_model(path), **options), path := folder / f"{bits}.xml", False)
    hints = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": default_threads(),
    }
    request = core.compile_model(path, "CPU", hints).create_infer_request()
    return lambda feed: list(request.infer(feed).values()), path.with_suffix(".bin")


def _llama_cpp(path: Path) -> tuple[float, float]:
    command = ["llama-bench", "-m", str(path), "-t", str(default_threads()), "-r", "3", "-o", "json"]
    cases = ["-p", "128", "-n", "0"], ["-p", "0", "-n", str(_NEW_TOKENS), "-d", "128"]
    runs = (subprocess.run([*command, *case], check=True, capture_output=True).stdout for case in cases)
    prompt, tokens = (np.median(json.loads(output)[0]["samples_ns"]) / 1e6 for output in runs)
    return prompt, tokens / _NEW_TOKENS


def _bytes_per_second() -> float:
    """Of a float product that reads far more weights than any cache holds."""
    x, weights = ops.var("x", (1, 1024)), ops.const(np.random.default_rng(0).random((1 << 17, 1024), "float32"))
    return (
        weights.value.nbytes
        / relayq.build(dialect.write(Graph.of([x], [ops.dense(x, weights)]))).benchmark(runs=9).min_ms
        * 1e3
    )


def _compare(args: argparse.Namespace, bits: int, pasts: Feed, expected: Sequence[Array], folder: Path) -> None:
    tokens = np.load(args.tokens)
    with relayq.qconfig(**({"nbit_weight": 4, "weight_group_size": _GROUP} if bits == 4 else {})):
        calibration = [Text(pasts, lambda feed: []).feed(ids) for ids in tokens["calibration"]]
        model = relayq.build(relayq.quantize(*relayq.from_onnx(args.model), calibration))
    model.save(saved := folder / "model.rq")
    session = model.session(dict(zip(model.output_names[1:], pasts, strict=True)))
    peers = {"ONNX Runtime": _onnxruntime(args.model, bits, folder), "OpenVINO": _openvino(args.model, bits, folder)}
    texts = {name: (Text(pasts, run), path) for name, (run, path) in {**peers, "relayq": (model.run, saved)}.items()}
    texts["relayq, in a session"] = (in_session := Text(pasts, session.run, session.reset)), saved
    ggufs = [path for path in args.gguf if f"q{bits}" in path.name.lower()]
    times = np.median(
        [[*(text.ms(ids) for text, _ in texts.values()), *map(_llama_cpp, ggufs)] for ids in tokens["evaluation"]], 0
    )
    pairs = list(zip(expected, tokens["evaluation"], strict=True))
    divergences = [
        np.mean([(np.exp(p) * (p - text.log_probabilities(ids))).sum(-1).mean() for p, ids in pairs])
        for text, _ in texts.values()
    ]
    files = [*((name, path) for name, (_, path) in texts.items()), *(("llama.cpp", path) for path in ggufs)]
    rows = [
        [name, f"{prompt:.0f}", f"{token:.1f}", cell(divergence, ".4f"), f"{path.stat().st_size / 1e6:.0f}"]
        for (name, path), (prompt, token), divergence in zip(
            files, times, [*divergences, *[None] * len(ggufs)], strict=True
        )
    ]
    print(text_table([f"{bits} bits", "prompt ms", "token ms", "KL", "MB"], rows))
    assert model._whole and model._whole.program
    rate = model._whole.program.constants.size / times[len(texts) - 1][1] * 1e3
    print(f"A session reads its weights at {rate / 1e9:.1f} GB/s: {rate / _bytes_per_second():.0%} of the bandwidth.")
    far = in_session.ms_for_each_token(in_session.start(np.resize(tokens["evaluation"], _FAR)))
    cache = sum(x.itemsize * np.prod(np.delete(x.shape, 2)) for x in pasts.values()) * _FAR
    print(
        f"A token at {_FAR} takes {far:.1f} ms. Reading the cache at that rate would add {1e3 * cache / rate:.1f} ms."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model, with Q4 or Q8 in each name")
    args = parser.parse_args()
    ports = [x for x in onnx.load(args.model, load_external_data=False).graph.input if x.name.startswith("past")]
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in ports}
    pasts = {name: np.zeros((1, *shape[1:]), "float32") for name, shape in shapes.items()}
    with tempfile.TemporaryDirectory() as folder:
        exact = Text(pasts, _onnxruntime(args.model, None, Path(folder))[0])
        expected = list(map(exact.log_probabilities, np.load(args.tokens)["evaluation"]))
        for bits in (8, 4):
            _compare(args, bits, pasts, expected, Path(folder))


if __name__ == "__main__":
    main()
