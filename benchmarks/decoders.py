"""Text generation beside ONNX Runtime and OpenVINO, or llama.cpp, in one run. Needs `pip install ".[peers]"`.

python -m benchmarks.decoders MODEL.onnx TOKENS.npz [--gguf MODEL.gguf ...]

The model has Optimum's inputs and outputs. TOKENS has rows of 128 ids, under `calibration` and `evaluation`.
With `--gguf`, relayq gets a budget a little under each file's size, and any further kind of text in TOKENS gets a KL
of its own. llama.cpp should be built for this CPU: a generic build is much slower.
"""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

import relayq
from relayq.dialects import dialect
from relayq.ir import Array, Graph, ops
from relayq.runtime.cores import default_threads
from relayq.tables import text_table

from . import llama_cpp
from .common import Feed, Runner

os.environ.update(CI="true", NNCF_CI="1")  # turns the peers' telemetry off
_GROUP, _NEW_TOKENS, _FAR = 32, 32, 2000
_OF_ITS_SIZE = 0.98
Expected = Mapping[str, Sequence[Array]]  # the float log-probabilities for each kind of text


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


def _log_probabilities(logits: Array) -> Array:
    shifted = logits.astype("float64") - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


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


def _bytes_per_second() -> float:
    """Of a float product that reads far more weights than any cache holds."""
    x, weights = ops.var("x", (1, 1024)), ops.const(np.random.default_rng(0).random((1 << 17, 1024), "float32"))
    return (
        weights.value.nbytes
        / relayq.build(dialect.write(Graph.of([x], [ops.dense(x, weights)]))).benchmark(runs=9).min_ms
        * 1e3
    )


def _quantized(args: argparse.Namespace, pasts: Feed, saved: Path, **options: object) -> relayq.Model:
    calibration = [Text(pasts, lambda feed: []).feed(ids) for ids in np.load(args.tokens)["calibration"]]
    with relayq.qconfig(**options):
        relayq.build(relayq.quantize(*relayq.from_onnx(args.model), calibration)).save(saved)
    return relayq.load(saved)


def _in_a_session(model: relayq.Model, pasts: Feed, last_token: bool) -> Text:
    session = model.session(dict(zip(model.output_names[1:], pasts, strict=True)), last_token)
    return Text(pasts, session.run, session.reset)


def _divergence(expected: Iterable[Array], logits: Iterable[Array]) -> float:
    pairs = zip(expected, map(_log_probabilities, logits), strict=True)
    return float(np.mean([(np.exp(p) * (p - q)).sum(-1).mean() for p, q in pairs]))


def _print_bandwidth(model: relayq.Model, token_ms: float) -> float:
    assert model._whole.program
    rate = model._whole.program.constants.size / token_ms * 1e3
    print(f"A session reads its weights at {rate / 1e9:.1f} GB/s: {rate / _bytes_per_second():.0%} of the bandwidth.")
    return rate


def _row(name: str, times: Array, divergences: Iterable[float], path: Path) -> list[str]:
    figures = f"{times[0]:.0f}", f"{times[1]:.1f}", *(f"{x:.4f}" for x in divergences)
    return [name, *figures, f"{path.stat().st_size / 1e6:.0f}"]


def _beside_the_runtimes(args: argparse.Namespace, bits: int, pasts: Feed, expected: Expected, folder: Path) -> None:
    rows, options = np.load(args.tokens)["evaluation"], {"nbit_weight": 4, "weight_group_size": _GROUP}
    model = _quantized(args, pasts, saved := folder / "model.rq", **(options if bits == 4 else {}))
    peers = {"ONNX Runtime": _onnxruntime(args.model, bits, folder), "OpenVINO": _openvino(args.model, bits, folder)}
    texts = {name: (Text(pasts, run), path) for name, (run, path) in {**peers, "relayq": (model.run, saved)}.items()}
    texts["relayq, in a session"] = (in_session := _in_a_session(model, pasts, last_token=False)), saved
    times = np.median([[text.ms(ids) for text, _ in texts.values()] for ids in rows], 0)
    table = [
        _row(name, own, [_divergence(expected["evaluation"], map(text.start, rows))], path)
        for (name, (text, path)), own in zip(texts.items(), times, strict=True)
    ]
    print(text_table([f"{bits} bits", "prompt ms", "token ms", "KL", "MB"], table))
    rate = _print_bandwidth(model, times[-1][1])
    far = in_session.ms_for_each_token(in_session.start(np.resize(rows, _FAR)))
    cache = sum(x.itemsize * np.prod(np.delete(x.shape, 2)) for x in pasts.values()) * _FAR
    print(
        f"A token at {_FAR} takes {far:.1f} ms. Reading the cache at that rate would add {1e3 * cache / rate:.1f} ms."
    )


def _weights(path: Path) -> int:
    """Counts a tied matrix once, though an exporter may write its transpose too."""
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return sum(size for size, _ in {(x.size, np.sort(x, None).tobytes()) for x in arrays})


def _beside_llama_cpp(args: argparse.Namespace, gguf: Path, pasts: Feed, expected: Expected, folder: Path) -> None:
    tokens, bits = np.load(args.tokens), _OF_ITS_SIZE * 8 * gguf.stat().st_size / _weights(args.model)
    theirs = [_divergence(expected[kind], llama_cpp.logits(gguf, tokens[kind], folder)) for kind in expected]
    model = _quantized(args, pasts, saved := folder / "model.rq", bits_per_weight=bits)
    ours = [_divergence(expected[kind], map(Text(pasts, model.run).start, tokens[kind])) for kind in expected]
    text = _in_a_session(model, pasts, last_token=True)
    times = np.median([[llama_cpp.ms(gguf, len(ids), _NEW_TOKENS), text.ms(ids)] for ids in tokens["evaluation"]], 0)
    table = [_row("llama.cpp", times[0], theirs, gguf), _row(f"relayq, {bits:.2f} bits", times[1], ours, saved)]
    print(text_table([gguf.stem, "prompt ms", "token ms", *(f"KL, {kind}" for kind in expected), "MB"], table))
    _print_bandwidth(model, times[1][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model, in llama.cpp's types")
    args = parser.parse_args()
    ports = [x for x in onnx.load(args.model, load_external_data=False).graph.input if x.name.startswith("past")]
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in ports}
    pasts = {name: np.zeros((1, *shape[1:]), "float32") for name, shape in shapes.items()}
    with tempfile.TemporaryDirectory() as folder:
        exact = Text(pasts, _onnxruntime(args.model, None, Path(folder))[0])
        tokens = np.load(args.tokens)
        kinds = [kind for kind in tokens if kind != "calibration"]
        expected = {kind: [_log_probabilities(exact.start(ids)) for ids in tokens[kind]] for kind in kinds}
        for gguf in args.gguf:
            _beside_llama_cpp(args, gguf, pasts, expected, Path(folder))
        for bits in () if args.gguf else (8, 4):
            _beside_the_runtimes(args, bits, pasts, expected, Path(folder))


if __name__ == "__main__":
    main()
