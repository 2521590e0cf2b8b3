"""The dialects' own ops on images of any size get relayq's kernels, and agree with TVM's at fixed sizes."""

import numpy as np
import pytest
import tvm
from tvm import topi

from relayq.compat import HAS_RELAY, arith
from relayq.dialects import dialect
from tests import nets

op = dialect.ops
ONES = np.linspace(1, 2, 4, dtype="float32")

if HAS_RELAY:

    def module(function, height, width):
        x = op.var("x", shape=[1, 4, height or op.Any(), width or op.Any()])
        return tvm.IRModule.from_expr(op.Function([x], function(x)))

    def larger(x):
        return op.strided_slice(op.shape_of(x, "int64"), [2], [4]) * op.const(2, "int64") - op.const(1, "int64")

    OWN = {
        "upsampling": lambda x: op.nn.upsampling(x, 1.5, 2.5, method="bilinear"),
        "ceil mode": lambda x: op.nn.max_pool2d(x, (3, 3), (2, 2), padding=(1, 0), ceil_mode=True),
        "depth to space": lambda x: op.nn.depth_to_space(x, 2),
        "group norm": lambda x: op.nn.group_norm(x, op.const(ONES), op.const(-ONES), 2),
        "tile": lambda x: op.tile(x, larger(x) / op.const(5, "int64")),
        "pad": lambda x: op.nn.pad(x, op.reshape(op.tile(larger(x), [4]), (4, 2)) / op.const(9, "int64"), 1.0),
    }
else:
    from tvm import relax

    def module(function, height, width):
        shape = [1, 4, height or arith.variable("h"), width or arith.variable("w")]
        x, builder = relax.Var("x", relax.TensorType(shape, "float32")), relax.BlockBuilder()
        with builder.function("main", [x]):
            builder.emit_func_output(builder.emit(function(x)))
        return builder.get()

    def larger(x):
        return [2 * dim - 1 for dim in list(x.ty.shape.values)[2:]]

    OWN = {"a kernel": lambda x: relax.BlockBuilder.current().emit_te(topi.nn.depth_to_space, x, 2)}


def resize(method, coordinates, rounding):
    options = {"method": method, "coordinate_transformation_mode": coordinates, "rounding_method": rounding}
    return lambda x: op.image.resize2d(x, larger(x), **options)


CASES = {
    **OWN,
    "linear": resize("linear", "half_pixel", "round"),
    "linear with corners": resize("linear", "align_corners", "round"),
    "nearest": resize("nearest_neighbor", "asymmetric", "floor"),
    "nearest with ties": resize("nearest_neighbor", "align_corners", "round"),
    "nearest with ties down": resize("nearest_neighbor", "align_corners", "round_prefer_floor"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_op_on_an_image_of_any_size(case):
    feed = {"x": np.random.default_rng(0).standard_normal((1, 4, 5, 8), "float32")}
    fixed = module(CASES[case], 5, 8)
    if HAS_RELAY:
        fixed = op.transform.DynamicToStatic()(op.transform.InferType()(fixed))
    model = nets.built(module(CASES[case], None, None), tvm_ops=case == "a kernel")
    assert nets.worst_db(nets.in_tvm(fixed), model.run, [feed]) > 100
