"""int8 beside relayq's float, on GluonCV models with random weights. Needs the `mxnet` extra.

python -m benchmarks.gluoncv [NAME ...] [--save FOLDER]
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np

import relayq
from relayq.frontends.mxnet.importer import import_mxnet

from . import common

_SIDES = {"ssd": 512, "yolo3": 416}


def random_network(name: str) -> tuple[Any, tuple[int, ...]]:
    mx, side = import_mxnet(), _SIDES.get(name.partition("_")[0])
    from gluoncv import model_zoo

    block = model_zoo.get_model(name, **({"pretrained_base": False} if side else {}))
    for suffix, initializer in {"": "zeros", "weight": mx.init.Xavier(), "(_var|gamma|scale)": "ones"}.items():
        block.collect_params(f".*{suffix}$").initialize(initializer, force_reinit=True)
    # As in a trained detector, few boxes should score well, or their suppression would take all the time.
    for key, bias in block.collect_params(".*(convpredictor|yolooutput).*bias").items():
        values = np.full(bias.shape, -4.0 * ("yolo" in key))
        if "convpredictor" in key and not len(values) % (block.num_classes + 1):
            values[:: block.num_classes + 1] = 8
        bias.initialize(mx.init.Constant(mx.nd.array(values)), force_reinit=True)
    return block, (1, 3, side or 224, side or 224)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["mobilenet1.0", "vgg11", "ssd_512_resnet50_v1_voc", "yolo3_darknet53_voc"]
    )
    parser.add_argument("--save", type=Path, help="a folder for the int8 models")
    args = parser.parse_args()
    for name in args.names:
        block, shape = random_network(name)
        mod, params = relayq.from_mxnet(block, {"data": shape})
        images = np.random.default_rng(0).standard_normal((2, *shape), "float32")
        with relayq.qconfig(**common.NO_FLOOR):
            qmod = relayq.quantize(mod, params, images)
        models = {"float": relayq.build(mod, params=params), "int8": relayq.build(qmod)}
        ms = common.median_ms({key: functools.partial(model.run, images[0]) for key, model in models.items()}, 3)
        print(
            f"{name:28}float {ms['float']:8.2f} ms  int8 {ms['int8']:8.2f} ms  {ms['float'] / ms['int8']:.2f}x",
            flush=True,
        )
        if args.save:
            models["int8"].save(args.save / f"{name}.rq")


if __name__ == "__main__":
    main()
