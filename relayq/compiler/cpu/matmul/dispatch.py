"""This chooses the kind of matrix product that computes a layer."""

from __future__ import annotations

from ....compat import tir
from ....ir import ops
from ....ir.passes.groups import GroupedDense
from ...fusion import Kernel
from ..writer import ANCHORED, Writer
from .amx.product import on_amx
from .dynamic_borders import BorderedMatmul
from .fixed import FixedMatmul
from .generic import GenericMatmul
from .groups.product import GroupedMatmul
from .winograd.plain_weights import WinogradOnPlainWeights
from .winograd.product import WinogradMatmul
from .winograd.schedule import Schedule, choose_schedule, pays_off


def _write_dynamic(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    channels, lanes = node.shape[-1], writer.machine.lanes_for(node.dtype)
    for fewest in [0] if isinstance(channels, int) else writer.widths(channels, 2 * lanes, lanes // 2):
        BorderedMatmul(writer, kernel, node, fewest).write()


def _write_winograd(writer: Writer, kernel: Kernel, node: ops.Layer, schedule: Schedule) -> None:
    kind = WinogradOnPlainWeights if schedule.transforms_weights else WinogradMatmul
    kind(writer, kernel, node, schedule).write()


@ANCHORED.writes(ops.Layer)
def write_layer(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    if writer.takes_sizes:
        GenericMatmul(writer, kernel, node, 0).write()
        return
    if amx := on_amx(writer, kernel, node):
        amx.write()
        return
    schedule = choose_schedule(node, writer.machine)
    if schedule and node.is_static:
        _write_winograd(writer, kernel, node, schedule)
    elif node.is_static:
        FixedMatmul(writer, kernel, node).write()
    elif not schedule:
        _write_dynamic(writer, kernel, node)
    else:
        choice = tir.as_index(writer.size(pays_off(node, schedule, writer.machine)))
        with writer.b.when(choice > 0):
            _write_winograd(writer, kernel, node, schedule)
        with writer.b.when(choice < 1):
            _write_dynamic(writer, kernel, node)


@ANCHORED.writes(GroupedDense)
def write_grouped_dense(writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
    GroupedMatmul(writer, kernel, node).write()
