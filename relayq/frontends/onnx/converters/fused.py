"""Decomposes the other ops that ONNX Runtime's optimizers write into those that they replaced."""

from __future__ import annotations

from ....dialects.tensor import Tensor, arange, full, total
from ....ir import ops
from ..registry import MICROSOFT, OnnxCall, Runs, converts
from .elementwise import activate, gelu
from .integer_layers import plus
from .normalization import group_norm, layer_norm, rms_norm, standardized
from .products import gemm
from .quantized import dequantize
from .windows import conv


@converts("BiasGelu FastGelu", domain=MICROSOFT)
def _gelu(call: OnnxCall) -> Tensor:
    return gelu(plus(call[0], call.optional(1)), "tanh" if call.op == "FastGelu" else "none")


@converts("QuickGelu", domain=MICROSOFT)
def _quick_gelu(call: OnnxCall) -> Tensor:
    return activate("Swish", call[0], [call.get("alpha", 1.702)])


@converts("BiasSplitGelu", domain=MICROSOFT)
def _bias_split_gelu(call: OnnxCall) -> Tensor:
    x, gate = (call[0] + call[1]).split(-1, 2)
    return x * gelu(gate)


@converts("BiasAdd", domain=MICROSOFT)
def _bias_add(call: OnnxCall) -> Tensor:
    return call[0] + call[1] + call[2]


@converts("SkipLayerNormalization", domain=MICROSOFT)
def _skip_layer_norm(call: OnnxCall) -> tuple[Tensor, ...]:
    x, epsilon = plus(call[0], call.optional(4)) + call[1], call.get("epsilon", 1e-12)
    return layer_norm(x, call[2], call.optional(3), epsilon), *standardized(x, [-1], epsilon)[1:], x


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_rms_norm(call: OnnxCall) -> tuple[Tensor | None, ...]:
    x = plus(call[0], call.optional(3)) + call[1]
    return rms_norm(x, call[2], call.get("epsilon", 1e-12)), None, None, x


def _embedded(call: OnnxCall, tables: list[Tensor | None], places: Tensor | None) -> Tensor:
    words, (of_words, of_places, of_segments) = call[0], tables
    if of_words is None or of_places is None:
        raise ValueError("an embedding table is missing")
    segments, places = call.optional(1), arange(words.shape[1]) if places is None else places
    lookups = {"words": (of_words, words), "positions": (of_places, places), "segments": (of_segments, segments)}
    return total(
        table.look_up(ids, 0, f"{call.name or call.op}/{kind}", may_be_negative=False)
        for kind, (table, ids) in lookups.items()
        if table is not None and ids is not None
    )


@converts("EmbedLayerNormalization QEmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_norm(call: OnnxCall) -> tuple[Tensor, ...]:
    def weights(position: int) -> Tensor | None:
        x = call.optional(position)
        if x is None or x.is_float:
            return x
        return dequantize(call, x, call[position + 6], call[position + 11])

    *tables, gamma, beta = map(weights, range(2, 7))
    x, mask = (
        _embedded(call, tables, None if call.op == "QEmbedLayerNormalization" else call.optional(8)),
        call.optional(7),
    )
    call.get("mask_index_type", None)
    lengths = (
        full(x.shape[:1], 0, "int32") if mask is None else mask.equals(1).astype("int32").reduce(ops.Sum, [1], False)
    )
    return layer_norm(x, call[5] if gamma is None else gamma, beta, call.get("epsilon", 1e-12)), lengths, x


@converts("GroupNorm", domain=MICROSOFT)
def _group_norm(call: OnnxCall) -> Tensor:
    channels = -1 if call.get("channels_last", 1) else 1
    x = group_norm(call[0].move_axis(channels, 1), call[1], call[2], call.get("groups"), call.get("epsilon", 1e-5))
    return (activate("Swish", x) if call.get("activation") else x).move_axis(1, channels)


@converts("FusedConv", Runs.INT8, MICROSOFT)
def _fused_conv(call: OnnxCall) -> Tensor:
    x = plus(conv(call, call[0], call[1], call.optional(2)), call.optional(3))
    name, parameters = call.get("activation", ""), call.get("activation_params", [])
    return x.clip(*parameters) if name == "Clip" else activate(name, x, parameters) if name else x


@converts("FusedGemm", Runs.INT8, MICROSOFT)
def _fused_gemm(call: OnnxCall) -> Tensor:
    given = (call.get(f"activation_{name}", None) for name in ("alpha", "beta", "gamma"))
    x = gemm(call, call[0], call[1], call.optional(2))
    return activate(call.get("activation"), x, [value for value in given if value is not None])


@converts("FusedMatMul", Runs.INT8, MICROSOFT)
def _fused_matmul(call: OnnxCall) -> Tensor:
    def operand(x: Tensor, letter: str) -> Tensor:
        x = x.move_axis(0, -2) if call.get(f"transBatch{letter}", 0) else x
        return x.swapped() if call.get(f"trans{letter}", 0) and x.rank > 1 else x

    return operand(call[0], "A").matmul(operand(call[1], "B"), call.name) * call.get("alpha", 1.0)
