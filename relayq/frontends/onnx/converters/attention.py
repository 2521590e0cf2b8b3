"""Converts ONNX Runtime's fused attention, and rotary embeddings. ONNX's Attention is read by its function body."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....dialects.host_ops.indexing import gather_elements
from ....dialects.tensor import Tensor, arange, concatenate, stack, tensor, where
from ....ir import Node, ops
from ..registry import MICROSOFT, OnnxCall, Runs, converts
from .integer_layers import integer_matmul, plus
from .normalization import rms_norm, softmax
from .shapes import cut

_LOWEST = -3.4028234e38


def _heads(x: Tensor, count: int) -> Tensor:
    """Split the heads: from (batch, token, width) to (batch, head, token, width)."""
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(0, 2, 1, 3) if x.rank == 3 else x


def _merged(x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * width)


def _grouped(x: Tensor, other: Tensor, name: str) -> Tensor:
    """Multiply so that consecutive heads of `x` share one head of `other`."""
    batch, heads, tokens, width = x.shape
    product = x.reshape(batch, other.shape[1], heads // other.shape[1] * tokens, width).matmul(other, name)
    return product.reshape(batch, heads, tokens, other.shape[3])


def _scores(call: OnnxCall, query: Tensor, key: Tensor) -> Tensor:
    scale = call.get("scale", 0) or 1 / math.sqrt(query.fixed(3))
    return _grouped(query, key.swapped(), call.part("scores")) * scale


def _mixed(call: OnnxCall, scores: Tensor, value: Tensor) -> Tensor:
    return _merged(_grouped(softmax(scores, -1), value, call.part("values")))


def _unpadded(mask: Tensor, scores: Tensor) -> Tensor:
    """Return which keys count, given their lengths, their ends and then their starts, or a flag for each."""
    batch, keys = scores.shape[0], arange(scores.shape[3])
    if mask.rank > 3:
        raise ValueError("relayq lacks masks of rank 4")
    if mask.rank > 1:
        return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
    places = mask.astype("int64")
    if not isinstance(batch, int) or not isinstance(mask.size, int) or mask.size == batch:
        return keys < places.along(0, 4)
    ends, starts = cut(places, 0, [batch, batch])
    return (keys < ends.along(0, 4)) & (keys >= starts.along(0, 4))


def _attend(
    call: OnnxCall, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    scores, penalty = plus(_scores(call, query, key), bias), call.get("mask_filter_value", -10000.0)
    if mask is not None:
        scores += where(_unpadded(mask, scores), tensor(0, scores.dtype), penalty)
    if call.get("unidirectional", 0):
        tokens, keys = scores.shape[2:]
        scores = where(arange(keys) <= arange(tokens).unsqueeze(1) + (keys - tokens), scores, _LOWEST)
    return _mixed(call, scores, value)


def _after(past: Sequence[Tensor | None], new: Sequence[Tensor]) -> list[Tensor]:
    return [x if old is None else concatenate([old, x], 2) for old, x in zip(past, new, strict=True)]


@converts("Attention QAttention", Runs.INT8, MICROSOFT)
def _attention(call: OnnxCall) -> tuple[Tensor, Tensor | None]:
    if call.op == "QAttention":
        accumulators = integer_matmul(call, call[0], call[1], call.optional(6), call.optional(7), call.name)
        projected, mask, past, bias = (
            accumulators.astype("float32") * (call[3] * call[4]),
            call.optional(5),
            call.optional(8),
            None,
        )
    else:
        projected, (mask, past, bias) = call[0].matmul(call[1], call.name), map(call.optional, (3, 4, 5))
    call.choice("do_rotary", 0), call.choice("past_present_share_buffer", 0)
    widths = call.get("qkv_hidden_sizes", [projected.fixed(2) // 3] * 3)
    query, *new = (_heads(x, call.get("num_heads")) for x in cut(plus(projected, call.optional(2)), 2, widths))
    key, value = _after([None if past is None else past.index(0, n) for n in (0, 1)], new)
    return _attend(call, query, key, value, mask, bias), stack([key, value], 0) if call.wants(1) else None


@converts("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(call: OnnxCall) -> tuple[Tensor, ...]:
    operands, biases = [call[0], call[1], call[2]], call.optional(3)
    if biases is not None:
        width = operands[0].fixed(2)
        parts = cut(biases, 0, [width, width, biases.fixed(0) - 2 * width])
        operands = [x + part if x.rank == 3 else x for x, part in zip(operands, parts, strict=True)]
    query, *new = (_heads(x, call.get("num_heads")) for x in operands)
    key, value = _after([call.optional(6), call.optional(7)], new)
    return _attend(call, query, key, value, call.optional(4), call.optional(5)), key, value


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    """Rotate (batch, head, token, width) by tables of (batch, token, pair). Elements beyond the pairs stay."""
    pairs, (cos, sin) = cos.fixed(-1), (table.unsqueeze(1) for table in (cos, sin))
    starts, step = ((0, 1), 2) if is_interleaved else ((0, pairs), 1)
    first, second = (x.slice(-1, start, pairs, step) for start in starts)
    turned = [first * cos - second * sin, second * cos + first * sin]
    joined = stack(turned, -1).reshape(*x.with_length(-1, 2 * pairs)) if is_interleaved else concatenate(turned, -1)
    return concatenate([joined, x.slice(-1, 2 * pairs, rest)], -1) if (rest := x.fixed(-1) - 2 * pairs) else joined


def _rotary(call: OnnxCall, x: Tensor, cos: Tensor, sin: Tensor, places: Tensor | None) -> Tensor:
    pairs = call.get("rotary_embedding_dim", 0) // 2 or cos.fixed(-1)
    tables = [
        (y if places is None else y.look_up(places, 0, may_be_negative=False)).slice(-1, 0, pairs) for y in (cos, sin)
    ]
    count = call.get("num_heads", 0) or x.fixed(-1) // (2 * pairs)
    result = _rotated(_heads(x, count), tables[0], tables[1], call.get("interleaved", 0))
    return _merged(result) if x.rank == 3 else result


@converts("RotaryEmbedding")
def _rotary_embedding(call: OnnxCall) -> Tensor:
    return _rotary(call, call[0], call[1], call[2], call.optional(3))


@converts("RotaryEmbedding", domain=MICROSOFT)
def _fused_rotary_embedding(call: OnnxCall) -> Tensor:
    x, places = call[0], call[1]
    call.choice("scale", 1.0), call.choice("is_packed_batching", 0)
    if places.rank < 2:
        places = arange(x.shape[-2]).unsqueeze(0) + places.reshape()
    return _rotary(call, x, call[2], call[3], places)


@converts("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(call: OnnxCall) -> tuple[Tensor, ...]:
    counts = [call.get("num_heads"), *[call.get("kv_num_heads")] * 2]
    call.choice("smooth_softmax", 0, -1), call.choice("qk_output", 0), call.choice("causal", 1)
    if call.optional(1) is None:
        query, *new = cut(_heads(call[0], sum(counts)), 1, counts)
    else:
        query, *new = (_heads(call[position], count) for position, count in enumerate(counts))
    if call.optional(14) is not None:
        epsilon = call.get("qk_norm_epsilon", 1e-6)
        query, new[0] = rms_norm(query, call[14], epsilon), rms_norm(new[0], call[15], epsilon)
    pasts = [_with_head_size(call, call.optional(3 + n), x.fixed(3)) for n, x in enumerate(new)]
    # Each sequence's new tokens follow its own past. A first prompt is padded on the right, and has no past.
    tokens, whole = query.shape[2], call[6].astype("int64").reshape()
    ends = call[5].astype("int64").reshape(query.shape[0], 1) + 1
    starts = where(whole.equals(tokens), 0, ends - tokens)
    places, is_interleaved = starts + arange(tokens), call.get("rotary_interleaved", 0)
    tables, given = [call.optional(7), call.optional(8)], call.optional(9)
    if call.get("do_rotary", 0):
        rotary_places = places if given is None else given
        cos, sin = (table.look_up(rotary_places, 0, may_be_negative=False) for table in tables if table is not None)
        query, new[0] = (_rotated(x, cos, sin, is_interleaved) for x in (query, new[0]))
    window, bias, mask = call.get("local_window_size", -1), call.optional(10), _counted_mask(call[5].node)
    grows = pasts[0] is not None and not isinstance(pasts[0].shape[2], int)
    if mask is not None and grows and window < 0 and bias is None:
        # The mask tells where the padding lies, so the KV cache can keep it, and a session can append in place.
        key, value = _after(pasts, new)
        slots, is_token = arange(key.shape[2]), mask.reshape(query.shape[0], 1, 1, key.shape[2]).differs(0)
        is_seen = (slots <= arange(tokens).unsqueeze(1) + (key.shape[2] - tokens)) & is_token
    else:
        key, value = (_in_cache(past, x, starts, whole) for past, x in zip(pasts, new, strict=True))
        age = places.unsqueeze(1, 3) - arange(key.shape[2])
        is_seen = (age >= 0) & (age < window) if window >= 0 else age >= 0
    scores = _scores(call, query, key)
    if cap := call.get("softcap", 0.0):
        scores = (scores / cap).apply(ops.Tanh) * cap
    return _mixed(call, where(is_seen, plus(scores, bias), _LOWEST), value), key, value


def _with_head_size(call: OnnxCall, past: Tensor | None, size: int) -> Tensor | None:
    if past is None or isinstance(past.shape[3], int):
        return past
    call.scope.fixed_dims[past.shape[3]] = size
    return past.reshape(*past.shape[:3], size)


def _uncast(x: Node) -> Node:
    while isinstance(x, ops.Cast | ops.Reshape | ops.DynamicReshape):
        x = x.inputs[0]
    return x


def _counted_mask(lengths: Node) -> Tensor | None:
    """Return the attention mask, if `lengths` is the sum of each of its rows, less one."""
    less = _uncast(lengths)
    if not (isinstance(less, ops.Subtract) and less.inputs[1].is_const and (less.inputs[1].value == 1).all()):
        return None
    total = _uncast(less.inputs[0])
    is_by_row = isinstance(total, ops.Sum) and total.axis == (1,) and total.inputs[0].rank == 2
    return Tensor(total.inputs[0]) if is_by_row else None


def _in_cache(past: Tensor | None, new: Tensor, starts: Tensor, whole: Tensor) -> Tensor:
    """Write new keys or values into the KV cache, which grows only if the `whole` sequence exceeds its capacity."""
    if past is None:
        return new
    held, tokens = past.shape[2], new.shape[2]
    slots, starts = arange(whole.at_least(held).length()).unsqueeze(1), starts.unsqueeze(2, 3)
    source = where(slots < starts, slots, slots - starts + held)
    joined = concatenate([past, new], 2)
    cache = gather_elements(joined, source.broadcast_to(joined.with_length(2, slots.shape[0])), 2)
    return where(slots < starts + tokens, cache, 0)
