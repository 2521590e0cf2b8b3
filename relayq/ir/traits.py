"""The canonical ops, by family. docs/architecture.md lists their attributes."""

UNARY = frozenset(
    {"negative", "abs", "exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "floor", "ceil", "logical_not"}
)
ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "right_shift"})
PREDICATES = frozenset(
    {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and", "logical_or"}
)
ELEMENTWISE = UNARY | ARITHMETIC | PREDICATES | {"nn.relu", "nn.leaky_relu", "clip", "cast", "where"}

CONVS = frozenset(f"nn.conv{rank}d" for rank in (1, 2, 3))
MAX_POOLS = frozenset(f"nn.max_pool{rank}d" for rank in (1, 2, 3))
AVG_POOLS = frozenset(f"nn.avg_pool{rank}d" for rank in (1, 2, 3))
POOLS = MAX_POOLS | AVG_POOLS
REDUCTIONS = frozenset({"sum", "mean", "max", "min"})
# Ops that only move or select elements, so that rounding before them equals rounding after them.
MOVEMENT = MAX_POOLS | {"reshape", "transpose", "strided_slice", "take", "broadcast_to", "nn.pad", "concatenate"}
# The ops that do nearly all of a network's arithmetic.
LAYERS = CONVS | {"nn.dense", "nn.batch_matmul"}
CANONICAL = ELEMENTWISE | MOVEMENT | POOLS | REDUCTIONS | LAYERS | {"nn.softmax", "nn.layer_norm"}
# What marks the name of such an op in either dialect, whether or not it has a canonical form.
LAYER_WORDS = ("conv", "dense", "matmul", "einsum")

NARROW_DTYPES = frozenset({"int8", "uint8"})
