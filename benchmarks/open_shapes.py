"""The time of one build for open shapes, over that of a build for each fixed shape.

python -m benchmarks.open_shapes [MODEL.onnx] [--shapes 1,3,100,100 2,3,224,224]

Every input gets each of the shapes. With no model, it is the demo's ResNet-18.
"""

from __future__ import annotations

import argparse
import time

import numpy as np
import onnx

import relayq
from relayq import examples
from relayq.dialects import dialect
from relayq.tables import text_table

from . import common

_TURNS = 60
_IMAGES = ["1,3,64,64", "1,3,100,130", "1,3,224,224", "3,3,160,160", "8,3,224,224"]


def _open_resnet() -> onnx.ModelProto:
    model = examples.resnet()
    batch, _, height, width = model.graph.input[0].type.tensor_type.shape.dim
    batch.dim_param, height.dim_param, width.dim_param = "batch", "height", "width"
    return model


def _median_ms(models: dict[str, relayq.Model], feed: common.Feed) -> dict[str, float]:
    """They share one pool of threads, so they can take short turns. A turn's first run warms the caches."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(_TURNS):
        for name, model in models.items():
            model.run(feed)
            start = time.perf_counter()
            model.run(feed)
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * float(np.median(values)) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="an ONNX file with open dimensions")
    parser.add_argument("--shapes", nargs="+", default=_IMAGES)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    source, rng = onnx.load(args.model) if args.model else _open_resnet(), np.random.default_rng(0)
    inputs = dialect.read(relayq.from_onnx(source)[0]).inputs

    def feed_of(shape: list[int]) -> common.Feed:
        return {
            x.name: rng.standard_normal(shape, "float32") if x.is_float else np.ones(shape, x.dtype) for x in inputs
        }

    def built(feed: common.Feed, shape: dict[str, list[int]] | None) -> relayq.Model:
        with relayq.qconfig(weight_rounding="nearest", bias_correction=False):
            dataset = [feed] if inputs[0].is_float else None  # a transformer's ranges are taken at run time anyway
            return relayq.build(relayq.quantize(*relayq.from_onnx(source, shape), dataset), threads=args.threads)

    shapes, rows = [list(map(int, text.split(","))) for text in args.shapes], []
    for_any = built(feed_of(shapes[0]), None)
    for text, shape in zip(args.shapes, shapes, strict=True):
        models = {"open": for_any, "fixed": built(feed := feed_of(shape), dict.fromkeys(feed, shape))}
        ms = _median_ms(models, feed)
        rows.append([text, f"{ms['open']:.2f}", f"{ms['fixed']:.2f}", f"{ms['open'] / ms['fixed']:.2f}"])
    print(text_table(["shape", "open, ms", "fixed, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
