"""The passes that every device runs, in their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..compat import Target
from ..ir import Graph, Mismatch, Node, ops
from ..ir.passes import layout, simplify
from ..ir.passes.groups import fuse_groups
from ..ir.passes.manager import Pass, run_passes
from .host.lowering import lower_host_ops
from .passes import checks, decompose
from .passes.attention import fuse_attention
from .passes.borrowed import borrow_weights
from .passes.byte_cache import read_byte_caches
from .passes.depth_first.choice import Cores, tile_depth_first
from .passes.dynamic_shapes.resolve import resolve
from .passes.dynamic_shapes.stretches import hoist_stretches
from .passes.dynamic_shapes.unflatten import unflatten_rows
from .passes.empty import fold_empty
from .passes.interpolation import fuse_interpolation
from .passes.last_token import with_last_token_option
from .passes.padding import absorb_padding, skip_unread_padding
from .passes.siblings import join_siblings
from .passes.signedness import set_signedness
from .passes.slices import hoist_slices
from .schedule import placement
from .schedule.calls import Plan
from .schedule.kv_cache import KVCache, with_kv_caches


@dataclass(frozen=True)
class Needs:
    """What a device's kernels ask of a graph."""

    host: Target  # of the ops that TVM supplies
    lanes: int  # the output channels that they compute together
    data_dtype: str  # of the 8-bit data that they multiply
    has_kernel: Callable[[Node], bool]
    channel_multiple: int = 1
    cores: Cores | None = None  # if they gain from bands
    own_passes: Sequence[Pass] = ()  # for grouped layers
    tests_borders: bool = False  # whether windows can do without stored padding
    joins_siblings: bool = False  # whether layers on the same data gain from being one product
    borrows_weights: bool = False
    serves_sessions: bool = False


def passes_for(needs: Needs) -> list[Pass]:
    def is_compound(node: Node) -> bool:
        return decompose.is_compound(node, needs.has_kernel)

    def is_of_other_signedness(node: Node) -> bool:
        return isinstance(node, ops.Layer) and node.multiplies_bytes and node.inputs[0].dtype != needs.data_dtype

    def is_quantize(node: Node) -> bool:
        return isinstance(node, ops.StorageCast)

    def is_channels_first(node: Node) -> bool:
        return isinstance(node, ops.Window) and not node.channels_last

    pad_channels = Pass("pad_channels", partial(decompose.pad_channels, multiple=needs.channel_multiple))
    return [
        Pass("fuse_groups", fuse_groups),
        *needs.own_passes,
        Pass("widen_float16", decompose.widen_float16),
        Pass("drop_checking_takes", decompose.drop_checking_takes),
        Pass("takes_to_slices", decompose.takes_to_slices),
        Pass("skip_unread_padding", skip_unread_padding),
        Pass("absorb_reshapes", simplify.absorb_reshapes),
        Pass("hoist_stretches", hoist_stretches),
        Pass("fold_scales", simplify.fold_scales),
        Pass("fuse_attention", partial(fuse_attention, has_kernel=needs.has_kernel)),
        Pass("hoist_slices", hoist_slices),
        *([Pass("read_byte_caches", read_byte_caches)] if needs.serves_sessions else []),
        Pass("fuse_interpolation", partial(fuse_interpolation, has_kernel=needs.has_kernel)),
        Pass("decompose", partial(decompose.decompose, has_kernel=needs.has_kernel), is_compound),
        Pass("merge_small_groups", partial(decompose.merge_small_groups, lanes=needs.lanes)),
        Pass("set_signedness", partial(set_signedness, dtype=needs.data_dtype), is_of_other_signedness),
        Pass("merge_offsets", simplify.merge_offsets),
        Pass("merge_bounds", simplify.merge_bounds),
        Pass("expand_quantize", partial(simplify.expand, chosen=is_quantize), is_quantize),
        Pass("unflatten_rows", unflatten_rows),
        *([Pass("absorb_padding", absorb_padding)] if needs.tests_borders else []),
        *([pad_channels] if needs.channel_multiple > 1 else []),
        Pass("channels_last", partial(layout.sink_transposes, channels_last=True), is_channels_first),
        Pass("hoist_over_reshapes", simplify.hoist_over_reshapes),
        Pass("split_long_reductions", decompose.split_long_reductions),
        Pass("merge_duplicates", simplify.merge_duplicates),
        *([Pass("join_siblings", join_siblings)] if needs.joins_siblings else []),
        Pass("nest_concatenations", decompose.nest_concatenations),
        *([Pass("tile_depth_first", partial(tile_depth_first, cores=needs.cores))] if needs.cores else []),
        *([Pass("borrow_weights", borrow_weights)] if needs.borrows_weights else []),
    ]


def plan_for(graph: Graph, needs: Needs) -> Plan | Mismatch:
    """Plan the graph's calls. A mismatch says why it needs TVM's virtual machine."""
    if isinstance(found := resolve(graph), Mismatch):
        return found
    resolved, made = checks.for_program(found.graph)
    if isinstance(lowered := decompose.lower_opaque(lower_host_ops(fold_empty(resolved)), needs.host), Mismatch):
        return lowered
    ready = run_passes("compile", passes_for(needs), lowered)
    if needs.serves_sessions:
        ready = with_kv_caches(ready, found.definitions)
    if any(isinstance(x, KVCache) for x in ready.outputs):
        ready = with_last_token_option(ready, found.definitions)
    plan = placement.plan(ready, found.definitions)
    return replace(plan, declared=graph.inputs, requirements=found.requirements, checks=made)
