"""The dialects' own sorts, gathers, scatters and box ops run on relayq's kernels, with TVM's results."""

import numpy as np
import pytest

import relayq
from relayq.compat import HAS_RELAY, tvm
from relayq.dialects import dialect
from relayq.dialects.dynamic_ops import with_shape_ops
from relayq.ir import ops
from tests import nets
from tests.host_cases import assert_alike, boxes, integers, normal, regions, scores

op = dialect.ops
vision = op.vision


def module(build, arrays):
    """`build` returns an expression, or one and how many fields it has."""

    def fields(result):
        return [result[0][n] for n in range(result[1])] if isinstance(result, tuple) else [result]

    if HAS_RELAY:
        variables = [op.var(f"x{n}", shape=x.shape, dtype=str(x.dtype)) for n, x in enumerate(arrays)]
        return dialect.wrap(op.Function(variables, op.Tuple(fields(build(*variables)))))
    from tvm import relax

    variables = [relax.Var(f"x{n}", relax.TensorType(x.shape, str(x.dtype))) for n, x in enumerate(arrays)]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        builder.emit_func_output(relax.Tuple(fields(build(*variables))))
    return builder.get()


def const(value, dtype):
    return (tvm.relay if HAS_RELAY else tvm.relax).const(value, dtype)


def detections(lists=2, count=60):
    classes = integers(3, lists, count, 1, dtype="float32") % 4 - 1
    return np.concatenate([classes, scores(lists, count, 1) - np.float32(0.2), boxes(lists, count)], 2)


def nms(least=0.1, fields=0, **options):
    def build(rows):
        valid = vision.get_valid_counts(rows, least)
        result = vision.non_max_suppression(valid[1], valid[0], valid[2], return_indices=bool(fields), **options)
        return (result, fields) if fields else result

    return build, detections()


def by_class(output_format, fields):
    def build(corners, chances):
        limits = const(4, "int64" if not HAS_RELAY else "int32"), const(0.5, "float32"), const(0.9, "float32")
        result = vision.all_class_non_max_suppression(corners, chances, *limits, output_format)
        if HAS_RELAY and output_format == "onnx":
            return op.strided_slice(result[0], const([0], "int64"), result[1], slice_mode="size")
        return result, fields

    return build, boxes(1, 40), scores(1, 3, 40)


def tuples(*shape):
    parts = abs(integers(3, *shape, 2))
    return np.moveaxis(parts, -1, 0).copy() if HAS_RELAY else parts


CASES = {
    "sort": (lambda x: op.sort(x, 0), normal(9, 4)),
    "argsort": (lambda x: op.argsort(x, -1, not HAS_RELAY), integers(4, 3, 50, dtype="int32")),
    "topk": (lambda x: (op.topk(x, 3, 0), 2), normal(9, 4)),
    "topk of values": (lambda x: op.topk(x, 2, -1, "values", HAS_RELAY), normal(9, 4)),
    "cumsum": (lambda x: op.cumsum(x, None, "int64", True), integers(9, 3, 4, dtype="int8")),
    "cumprod": (lambda x: op.cumprod(x, -1, None, False), normal(3, 4)),
    "gather_nd": (op.gather_nd, normal(4, 4, 5), tuples(3, 2)),
    "gather_nd in a batch": (lambda x, at: op.gather_nd(x, at, 1), normal(3, 4, 4), tuples(3, 5)),
    "scatter_elements": (lambda *xs: op.scatter_elements(*xs, 1, "add"), normal(3, 5), integers(5, 2, 7), normal(2, 7)),
    "scatter_nd": (lambda *xs: op.scatter_nd(*xs, "max"), normal(4, 4, 5), tuples(6), normal(6, 5)),
    "valid rows": (lambda x: (vision.get_valid_counts(x, 0.3), 3), detections()),
    "nms to indices": nms(fields=2, max_output_size=9),
    "nms of the best to indices": nms(-1.0, fields=2, top_k=50, force_suppress=True),
    "nms in place": nms(max_output_size=12),
    "nms as from MXNet": nms(top_k=20, invalid_to_bottom=True),
    "nms of low scores": nms(-1.0, invalid_to_bottom=True),
    "nms with given counts": (
        lambda *xs: (vision.non_max_suppression(*xs, force_suppress=True), 2),
        abs(detections()),
        np.int32([60, 31]),
        abs(integers(50, 2, 60, dtype="int32")),
    ),
    "nms by class": by_class("onnx", 2),
    "nms by class for TensorFlow": by_class("tensorflow", 3),
    "roi_align": (lambda *xs: vision.roi_align(*xs, (2, 3), 0.5, 2, layout="NHWC"), normal(2, 9, 9, 4), regions(5)),
}
if HAS_RELAY:
    CASES |= {
        "gather": (lambda x, at: op.gather(x, 1, at), normal(3, 5), abs(integers(4, 3, 7))),
        "adv_index": (lambda *xs: op.adv_index(xs), normal(4, 5, 2), abs(integers(3, 3, 1)), abs(integers(4, 6))),
        "argwhere": (op.argwhere, integers(1, 4, 5)),
        "dyn.topk": (lambda x, k: (op.topk(x, k), 2), normal(2, 9), np.int64([4])),
        "unique": (lambda x: (op.unique(x, False, True), 5), np.int32([3, 1, 2, 0, 7])),
    }
else:
    CASES |= {
        "gather_elements": (lambda *xs: op.gather_elements(*xs, 1), normal(3, 5), abs(integers(4, 2, 7))),
        "index_tensor": (
            lambda x, *at: op.index_tensor(x, at),
            normal(4, 5, 2),
            abs(integers(3, 3, 1)),
            abs(integers(4, 6)),
        ),
        "index_put": (
            lambda x, a, b, y: op.index_put(x, (a, b), y, True),
            normal(4, 5),
            *abs(integers(3, 2, 9)),
            normal(9),
        ),
        "nonzero": (op.nonzero, integers(1, 4, 5)),
        "unique": (lambda x: (op.unique(x, False, True, True, True), 4), integers(4, 20)),
        "unique rows": (lambda x: op.unique(x, axis=0), integers(1, 9, 2)),
        "thin regions": (lambda *xs: vision.roi_align(*xs, 2, 0.25, aligned=True), normal(2, 3, 9, 9), regions(9)),
    }


@pytest.mark.parametrize("name", CASES)
def test_converted_op_gives_tvms_result(name):
    build, *arrays = CASES[name]
    mod, feed = module(build, arrays), {f"x{n}": x for n, x in enumerate(arrays)}
    assert not any(isinstance(x, ops.Opaque) for x in with_shape_ops(dialect.read(mod)).nodes)
    expected = nets.in_tvm(mod)(feed)
    assert_alike([name] * len(expected), expected, nets.in_numpy(mod)(feed))


def test_bad_index_is_still_refused():
    build, x, indices, updates = CASES["scatter_elements"]
    model = nets.built(module(build, [x, indices, updates]))
    with pytest.raises(relayq.QuantizationError, match=r"index 5.*from -5 to 4"):
        model.run({"x0": x, "x1": np.full_like(indices, 5), "x2": updates})
