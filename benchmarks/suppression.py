"""ONNX's NonMaxSuppression alone, beside ONNX Runtime, whose results it must match.

python -m benchmarks.suppression [--threads 1]
"""

from __future__ import annotations

import argparse
import functools
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime

import relayq

from . import common

# Boxes, classes, the most to keep in a class, and the threshold on the scores. torchvision exports the last two.
_CASES = [
    (8400, 80, 300, 0.25),
    (8400, 80, 300, 0.001),
    (8400, 80, 2**63 - 1, 0.25),
    (300, 1, 2**63 - 1, None),
    (1000, 1, 2**63 - 1, None),
]
_OBJECTS = 30


def model(count: int, classes: int, limit: int, least: float | None) -> Any:
    """A list of one class has a dynamic length, as it has in a detector."""
    length, last = ("n", "") if least is None else (count, ", least")
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        nms (float[1, {length}, 4] boxes, float[1, {classes}, {length}] scores) => (int64[k, 3] kept)
        <int64[1] limit = {{{limit}}}, float[1] overlap = {{0.5}}, float[1] least = {{{least or 0}}}>
        {{ kept = NonMaxSuppression(boxes, scores, limit, overlap{last}) }}""")


def detections(count: int, classes: int) -> common.Feed:
    """Boxes lie around a few objects. A tenth score well in their object's class, and 6% of the rest exceed 0.001."""
    rng = np.random.default_rng(0)
    objects = rng.integers(0, _OBJECTS, count)
    centers = rng.uniform(0, 640, (_OBJECTS, 2))[objects] + rng.normal(0, 15, (count, 2))
    sizes = rng.uniform(40, 200, (_OBJECTS, 2))[objects] * rng.lognormal(0, 0.2, (count, 2))
    logits = rng.normal(-10, 2, (classes, count))
    logits[objects % classes, np.arange(count)] += 11 * (rng.random(count) < 0.1)
    boxes, scores = np.concatenate([centers - sizes / 2, centers + sizes / 2], 1), 1 / (1 + np.exp(-logits))
    return {"boxes": boxes[None].astype("float32"), "scores": scores[None].astype("float32")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads = parser.parse_args().threads
    options.log_severity_level = 3
    for count, classes, limit, least in _CASES:
        source, feed = model(count, classes, limit, least), detections(count, classes)
        ours = relayq.build(relayq.from_onnx(source)[0], threads=threads)
        theirs = onnxruntime.InferenceSession(source.SerializeToString(), options)
        runs = {"ours": functools.partial(ours.run, feed), "theirs": functools.partial(theirs.run, None, feed)}
        np.testing.assert_array_equal(kept := ours.run(feed)[0], theirs.run(None, feed)[0])
        ms, kernels = common.median_ms(runs), sum(step.ms for step in ours.profile(feed).steps)
        print(
            f"{count:5} x {classes:2}, limit {limit if limit < count else None}, threshold {least}: {len(kept)} kept, "
            f"relayq {ms['ours']:.3f} ms, of which its kernels {kernels:.3f}, ONNX Runtime {ms['theirs']:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
