"""Matches attention in its many forms, and fuses it into one op that keeps only a few rows of scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from ...ir import Array, Dim, Graph, Mismatch, Node, Shape, TensorType, dims, ops
from ...ir.graph import topological
from ...ir.passes.groups import GroupedDense
from ...ir.passes.manager import explain
from ...ir.reference import evaluate_nodes
from ...ir.types import BYTE_DTYPES, Type
from ..fusion import MAX_INLINED

# Float32 holds every sum of so many products of bytes, for a CPU that has nothing quicker.
_DEEPEST_BYTES = 256
# The queries whose result is zero, and not NaN: any such, or only those whose scores are all minus infinity.
Guard: TypeAlias = Literal["nan", "masked"] | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attention(ops.Op):
    """Computes `softmax(scores(query @ key)) @ value`. Any other operands are what else the scores read.

    The query and the key are float32, or bytes.
    Along the last axis before the queries, consecutive heads may share one of `key` and `value`.
    """

    scores: Graph  # elementwise, from the product and the other operands
    zero_rows: Guard
    follows_bytes: bool  # whether one of the three comes from an 8-bit layer, beside whose noise 16 bits lose nothing
    # With this table, the key and the value are int8. The last two operands, plus 128, pick each one's scale from it.
    row_scales: Node | None = None

    own_names = ("attention",)

    def infer_type(self) -> Type:
        query, _, value, *_ = self.inputs
        return TensorType((*query.shape[:-1], value.shape[-1]), "float32")

    @property
    def group(self) -> int:
        """Return the number of query heads that share a head of keys and values."""
        query, key, *_ = self.inputs
        return 1 if query.rank < 3 or query.shape[-3] == key.shape[-3] else query.dims[-3] // key.dims[-3]

    @property
    def macs(self) -> Dim:
        query, key, *_ = self.inputs
        return dims.product((*self.shape[:-1], key.shape[-1], query.shape[-1] + self.shape[-1]))

    def reference(self, args: Sequence[Array]) -> Array:
        if self.row_scales:
            scales = (self.row_scales.value[codes.astype("int32") + 128] for codes in args[-2:])
            args = [args[0], *map(np.multiply, args[1:3], scales), *args[3:-2]]
        key, value = (np.repeat(x, self.group, -3) if self.group > 1 else x for x in args[1:3])
        given = dict(
            zip(self.scores.inputs, (args[0].astype(self.scores.inputs[0].dtype) @ key, *args[3:]), strict=True)
        )
        scores = evaluate_nodes(self.scores.nodes, given)[self.scores.outputs[0]]
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        is_zero = {"nan": np.isnan(weights), "masked": (scores == -np.inf).all(-1, keepdims=True), None: False}
        return np.where(is_zero[self.zero_rows], 0, weights) @ value


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _reshaped_operand(x: Node, old: Shape, new: Shape) -> Node | None:
    """Return `x`, which broadcasts to `old`, for the same elements in the shape `new`. Both end in queries and keys."""
    own = _padded(x.shape, len(old))
    if dims.are_equal(old[-2], new[-2]):
        leading, wanted, rest = own[:-2], new[:-2], own[-2:]
    else:
        leading, wanted, rest = own[:-1], new[:-1], own[-1:]
    if all(dim == 1 for dim in leading):
        return ops.reshape(x, rest)
    return ops.reshape(x, wanted + rest) if leading == old[: len(leading)] else None


class _Scores:
    """Builds the scores' expression, with every shape op moved up to operands that lack the queries or the keys."""

    def __init__(self, graph: Graph, shape: Shape) -> None:
        self.graph, self.shape = graph, shape
        self.product: ops.BatchMatmul | None = None
        self.raw: Node | None = None
        self.operands: dict[Node, Node] = {}  # the variable for each
        self._ops = 0
        self._known: dict[tuple[Node, Shape], Node] = {}

    def _operand(self, x: Node) -> Node:
        return self.operands.setdefault(x, ops.var("", x.shape, x.dtype))

    def of(self, node: Node, shape: Shape) -> Node:
        """Return the expression for `node`, reshaped to `shape`."""
        if (node, shape) not in self._known:
            self._known[node, shape] = self._expression(node, shape) or self._operand(ops.reshape(node, shape))
        return self._known[node, shape]

    def _expression(self, node: Node, shape: Shape) -> Node | None:
        if (
            isinstance(node, ops.BatchMatmul)
            and shape == self.shape
            and self.product is None
            and self.graph.has_one_use(node)
        ):
            self.product, self.raw = node, ops.var("product", shape, node.dtype)
            return self.raw
        spans_both = len(shape) > 1 and all(
            dim == own != 1 or (dim == own == 1 and shape == self.shape)
            for dim, own in zip(shape[-2:], self.shape[-2:], strict=True)
        )
        if not spans_both or node.rank < 2 or not dims.are_equal(node.shape[-1], shape[-1]):
            return None
        if isinstance(node, ops.Reshape):
            return self.of(node.inputs[0], shape)
        if not isinstance(node, ops.Elementwise | ops.BroadcastTo):
            return None
        operands = [x if shape == node.shape else _reshaped_operand(x, node.shape, shape) for x in node.inputs]
        self._ops += 1
        if None in operands or self._ops > 2 * MAX_INLINED:
            return None
        parts = [self.of(x, new.shape) for x, new in zip(node.inputs, filter(None, operands), strict=True)]
        return parts[0] if isinstance(node, ops.BroadcastTo) else replace(node, inputs=tuple(parts))


def _before_reshapes(node: Node) -> Node:
    while isinstance(node, ops.Reshape):
        node = node.inputs[0]
    return node


def _unrepeated(x: Node) -> Node:
    """Return keys or values from before each head was repeated for its group, if it was."""
    if isinstance(x, ops.Transpose) and x.rank > 2 and x.axes[:-2] == tuple(range(x.rank - 2)):
        return ops.transpose(_unrepeated(x.inputs[0]), x.axes)
    if not (
        isinstance(x, ops.Reshape)
        and isinstance(spread := x.inputs[0], ops.BroadcastTo)
        and spread.rank == x.rank + 1 > 3
    ):
        return x
    source = spread.inputs[0]
    repeats = source.shape == (*spread.shape[:-3], 1, *spread.shape[-2:]) and isinstance(x.shape[-3], int)
    keeps_others = (spread.shape[:-4], spread.shape[-2:]) == (x.shape[:-3], x.shape[-2:])
    return ops.reshape(source, (*source.shape[:-3], *source.shape[-2:])) if repeats and keeps_others else x


def _with_unscaled_cache(query: Node, key: Node) -> tuple[Node, Node]:
    """PyTorch's exporter scales the keys too, which would copy a whole KV cache for each token. Scale only queries."""
    if not (isinstance(key, ops.Multiply) and key.is_float and (factor := key.inputs[1]).is_const and factor.size == 1):
        return query, key
    source = bare = key.inputs[0]
    while isinstance(source, ops.View):
        source = source.inputs[0]
    if not isinstance(source, ops.Concatenate) or bare.shape != key.shape:
        return query, key
    return ops.multiply(query, factor.value.item()), bare


def _by_head(x: Node, product: Node, shape: Shape) -> Node | None:
    """Give `x`, the second operand of `product`, the leading axes of the scores, which have `shape`.

    Return None if its heads can't be matched to those of the queries.
    """
    x, heads = ops.broadcast_to(x, product.shape[:-2] + x.shape[-2:]), shape[:-2]
    if not dims.are_equal(product.shape[-2], shape[-2]):
        # The product has a group's queries as the rows of one matrix.
        group = dims.exact_quotient(product.shape[-2], shape[-2])
        if not (heads and isinstance(group, int) and isinstance(heads[-1], int) and heads[-1] % group == 0):
            return None
        heads = (*heads[:-1], heads[-1] // group)
    if isinstance(x, ops.Reshape) and x.inputs[0].shape[-2:] == x.shape[-2:]:
        x = x.inputs[0]
    if isinstance(x, ops.Transpose) and x.axes == (*range(x.rank - 2), x.rank - 1, x.rank - 2):
        return _unrepeated(ops.swap_last_axes(ops.reshape(x.inputs[0], heads + x.inputs[0].shape[-2:])))
    return _unrepeated(ops.reshape(x, heads + x.shape[-2:]))


def _sees_nothing(condition: Node, scores: Node) -> bool:
    """Return whether it is `not any(scores != -inf)` along each row."""
    steps = []
    while condition is not scores and condition.inputs:
        if isinstance(condition, ops.Equal):
            bound = condition.inputs[1]
            steps.append("masked" if bound.is_const and (bound.value == -np.inf).all() else "")
        elif not isinstance(condition, ops.Cast | ops.BroadcastTo):
            is_any = isinstance(condition, ops.Max) and condition.keepdims and condition.axis == (scores.rank - 1,)
            steps.append("any" if is_any else condition.op)
        condition = condition.inputs[0]
    return condition is scores and steps == ["logical_not", "any", "logical_not", "masked"]


def _unguarded(weights: Node) -> tuple[Node, Guard]:
    """Return the softmax, from before PyTorch's exporters set the weights of some rows to zero."""
    if isinstance(weights, ops.Where) and isinstance(x := weights.inputs[2], ops.Softmax):
        condition, fill, _ = weights.inputs
        fill = fill.inputs[0] if isinstance(fill, ops.BroadcastTo) else fill
        if fill.is_const and not fill.value.any() and x.shape == weights.shape:
            if isinstance(condition, ops.NotEqual) and condition.inputs == (x, x):
                return x, "nan"
            if _sees_nothing(condition, x.inputs[0]):
                return x, "masked"
    return weights, None


def _with_other_heads(x: Node, other: Node) -> Node | None:
    """Repeat the heads of keys or values until they are as many as the `other`'s. Return None if they can't be."""
    if x.rank < 3 or x.shape[-3] == other.shape[-3] or x.dims[-3] > other.dims[-3]:
        return x
    if other.dims[-3] % x.dims[-3]:
        return None
    *outer, heads, rows, columns = x.shape
    single = ops.reshape(x, (*outer, heads, 1, rows, columns))
    repeated = ops.broadcast_to(single, (*outer, heads, other.dims[-3] // x.dims[-3], rows, columns))
    return ops.reshape(repeated, (*outer, other.shape[-3], rows, columns))


def _from_bytes(graph: Graph) -> set[Node]:
    """Return the nodes that an 8-bit layer leads to, with no float one after it."""
    found: set[Node] = set()
    for node in graph.nodes:
        follows = node.multiplies_bytes if isinstance(node, ops.Layer) else not found.isdisjoint(node.inputs)
        if follows or isinstance(node, GroupedDense):
            found.add(node)
    return found


def _attention(
    graph: Graph, mix: ops.BatchMatmul, softmax: ops.Softmax, guard: Guard, from_bytes: set[Node]
) -> Node | Mismatch:
    """Match the attention that ends in `mix`, the product of `softmax` and the values."""
    shape = softmax.shape
    if not softmax.axis == softmax.rank - 1 > 0 or mix.inputs[0].shape != (*mix.shape[:-1], shape[-1]):
        return Mismatch("a softmax that is not over the keys")
    if any(x.dtype != "float32" for x in (mix, *mix.inputs)):
        return Mismatch("weights or values that are not float32")
    between = topological([mix.inputs[0]], stop=lambda node: node is softmax.inputs[0] or node.is_const)
    if any(x in graph.outputs or not {mix, *between}.issuperset(graph.users[x]) for x in between):
        return Mismatch("attention weights that something else reads")
    scores = _Scores(graph, shape)
    result, product = scores.of(softmax.inputs[0], shape), scores.product
    if product is None or scores.raw is None or product.shape[-1] != shape[-1]:
        return Mismatch("scores that are not an elementwise function of one matmul")
    depth, dtypes = product.inputs[0].shape[-1], {x.dtype for x in product.inputs}
    is_of_bytes = product.dtype == "int32" and dtypes <= BYTE_DTYPES and dims.estimate(depth) <= _DEEPEST_BYTES
    if not is_of_bytes and {product.dtype, *dtypes} != {"float32"}:
        return Mismatch(f"queries and keys of {' and '.join(sorted(dtypes))}, with a head size of {depth}")
    if not (isinstance(depth, int) and isinstance(mix.shape[-1], int)):
        return Mismatch("a dynamic head size")
    queries, all_keys = _with_unscaled_cache(*product.inputs)
    query = ops.reshape(ops.broadcast_to(queries, (*product.shape[:-1], depth)), (*shape[:-1], depth))
    keys, values = _by_head(all_keys, product, shape), _by_head(mix.inputs[1], mix, shape)
    key, value = (_with_other_heads(keys, values), _with_other_heads(values, keys)) if keys and values else (None, None)
    if not (key and value):
        return Mismatch("numbers of heads that don't divide each other")
    fused = Attention(
        (query, key, value, *scores.operands),
        scores=Graph.of([scores.raw, *scores.operands.values()], [result]),
        zero_rows=guard,
        follows_bytes=not from_bytes.isdisjoint((*product.inputs, mix.inputs[1])),
        name=softmax.name or mix.name,
    )
    return ops.reshape(fused, mix.shape)


def _maximum_over_queries(graph: Graph, node: ops.Max) -> Node | None:
    """Broadcast the operands of a maximum over queries, so that all its ops fuse. Calibration has such maxima."""
    [source] = node.inputs
    if source.rank < 3 or node.axis != (source.rank - 2,) or not graph.has_one_use(source):
        return None
    scores = _Scores(graph, source.shape)
    expression = Graph.of((), [scores.of(source, source.shape)])
    # Where a tensor of that size is computed anyway, there is nothing to spare.
    if scores.product or any(x.shape[-2:] == source.shape[-2:] and not x.is_leaf for x in scores.operands):
        return None
    spread = {own: x if x.is_const else ops.broadcast_to(x, source.shape) for x, own in scores.operands.items()}
    return node.with_inputs(expression.rewrite(ops.rebuild, replacing=spread).outputs)


def fuse_attention(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    replacements: dict[Node, Node] = {}
    from_bytes = _from_bytes(graph)
    for node in (x for x in graph.nodes if isinstance(x, ops.BatchMatmul)):
        softmax, guard = _unguarded(_before_reshapes(node.inputs[0]))
        if not isinstance(softmax, ops.Softmax):
            continue
        fused = _attention(graph, node, softmax, guard, from_bytes)
        if isinstance(fused, Node) and not has_kernel(_before_reshapes(fused)):
            fused = Mismatch("a form that this target has no kernel for")
        if isinstance(fused, Mismatch):
            explain(f"The attention at {softmax.name or node.name!r} is not fused", fused)
        else:
            replacements[node] = fused
    for maximum in (x for x in graph.nodes if isinstance(x, ops.Max)):
        if flattened := _maximum_over_queries(graph, maximum):
            replacements[maximum] = flattened
    return graph.with_replacements(replacements) if replacements else graph
