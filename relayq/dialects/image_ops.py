"""Converts the ops on images whose result's size TVM can't state for a dynamic input."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Dim, composites, dims, ops
from . import dialect, resizing
from .canonical import coordinates_of, repeats_its_elements
from .opaque_calls import OpaqueCall, converts
from .tensor import Tensor, arange, of, round_to_even, tensor, where

_NUDGE = 1e-5  # with which TVM's kernel rounds down or up
# Whether each rounding goes up, and what it adds first.
_ROUNDINGS = {
    "floor": (False, _NUDGE),
    "ceil": (True, -_NUDGE),
    "round": (False, 0.5),
    "round_prefer_ceil": (False, 0.5),
    "round_prefer_floor": (True, -0.5),
}
_COORDINATES = ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")


def _sources(old: Dim, new: Dim, mode: str) -> Tensor:
    """Return where each result lies in the operand."""
    index, before, after = arange(new).astype("float32"), tensor(old, "float32"), tensor(new, "float32")
    if mode == "align_corners":
        return (before - 1) / (after - 1).at_least(1) * index
    if mode == "asymmetric":
        return before / after * index
    centered = (index + 0.5) * (before / after) - 0.5
    return centered if mode == "half_pixel" else where(after > 1, centered, 0)


def _resized(x: Tensor, axis: int, new: Dim, mode: str, rounding: str | None) -> Tensor:
    """With no `rounding`, it interpolates linearly."""
    sources = _sources(old := x.shape[axis], new, mode)

    def rows(index: Tensor) -> Tensor:
        return x.take(index.clip(0, old - 1).astype("int32"), axis)

    if rounding == "round" and dialect.name == "Relax":
        return rows(round_to_even(sources))
    if rounding:
        goes_up, shift = _ROUNDINGS[rounding]
        return rows((sources + shift).apply(ops.Ceil if goes_up else ops.Floor))
    fraction = sources - (below := sources.apply(ops.Floor))
    return rows(below) * (1 - fraction).along(axis, x.rank) + rows(below + 1) * fraction.along(axis, x.rank)


def _new_lengths(call: OpaqueCall, old: Sequence[Dim]) -> Sequence[Dim]:
    if call.node.op_name == "dyn.image.resize2d":
        return resizing.lengths(call.args[1].astype("int64"))
    if call.node.op_name == "image.resize2d":
        return call.attrs.get("size") or call.shape
    pairs = zip(old, (call.attrs["scale_h"], call.attrs["scale_w"]), strict=True)
    return [
        dim * int(scale) if scale % 1 == 0 else (tensor(dim, "float32") * scale + 0.5).astype("int64").length()
        for dim, scale in pairs
    ]


@converts("nn.upsampling image.resize2d dyn.image.resize2d")
def _resize(call: OpaqueCall) -> Tensor | None:
    x, attrs, mode = call.args[0], call.attrs, coordinates_of(call.attrs)
    if sorted(attrs["layout"]) != sorted("NCHW") or x.dtype != call.node.dtype:
        return None
    axes, is_nearest = list(map(attrs["layout"].index, "HW")), attrs["method"] == "nearest_neighbor"
    lengths = _new_lengths(call, [x.shape[axis] for axis in axes])
    factors = [dims.exact_quotient(new, x.shape[axis]) for new, axis in zip(lengths, axes, strict=True)]
    if repeats_its_elements(attrs) and len(whole := [n for n in factors if isinstance(n, int)]) == 2:
        return resizing.repeat(resizing.repeat(x, axes[0], whole[0]), axes[1], whole[1])
    is_linear = attrs["method"] in ("linear", "bilinear") and x.dtype == "float32"
    if (call.node.is_static and x.node.is_static) or mode not in _COORDINATES or not (is_nearest or is_linear):
        return None
    rounding = attrs.get("rounding_method") or ("round" if mode == "align_corners" else "floor")
    # The last pass is on the most data, if it enlarges, and so should move whole rows.
    for axis, new in zip(axes[::-1], lengths[::-1], strict=True):
        x = _resized(x, axis, new, mode, rounding if is_nearest else None)
    return x


@converts("nn.max_pool1d nn.max_pool2d nn.max_pool3d")
def _max_pool(call: OpaqueCall) -> Tensor | None:
    """Relay rounds the number of windows up as more padding would."""
    [x], attrs, rank = call.args, call.attrs, call.node.rank - 2
    if dialect.has_symbolic_shapes or not attrs["ceil_mode"] or attrs["layout"] != "NC" + "DHW"[3 - rank :]:
        return None
    window = ops.window_attrs(rank, attrs["strides"], attrs["padding"], attrs["dilation"])
    ends = (end + step - 1 for end, step in zip(window["padding"][rank:], window["strides"], strict=True))
    window["padding"] = (*window["padding"][:rank], *ends)
    return of(composites.pool("max", x.node, (attrs["pool_size"] * rank)[:rank], **window))


@converts("nn.depth_to_space")
def _depth_to_space(call: OpaqueCall) -> Tensor | None:
    if call.attrs["layout"] != "NCHW":
        return None
    return resizing.depth_to_space(call.args[0], call.attrs["block_size"], call.attrs["mode"])


@converts("nn.group_norm")
def _group_norm(call: OpaqueCall) -> Tensor | None:
    """Relay's own decomposition ends the process on a dynamic shape."""
    (x, gamma, beta), attrs = call.args, call.attrs
    if x.node.is_static or attrs.get("axis") != 1:
        return None
    groups = x.reshape(x.shape[0], attrs["num_groups"], x.shape[1] // attrs["num_groups"], *x.shape[2:])
    centered = groups - groups.reduce(ops.Mean, axes := range(2, groups.rank))
    x = (centered / ((centered * centered).reduce(ops.Mean, axes) + attrs["epsilon"]).apply(ops.Sqrt)).reshape(*x.shape)
    x = x * gamma.along(1, x.rank) if attrs["scale"] else x
    return x + beta.along(1, x.rank) if attrs["center"] else x
