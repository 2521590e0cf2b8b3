"""This chooses the kind of matrix product that computes a layer."""

from __future__ import annotations

from ....compat import tir
from ....ir import ops
from ....ir.passes.groups import GroupedDense
from ...fusion import Kernel
from ..writer import ANCHORED, Writer
from . import winograd
from .amx.product import on_amx
from .dynamic import DynamicMatmul
from .fixed import FixedMatmul
from .groups.product import GroupedMatmul


def _write_dynamic(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    channels, lanes = node.shape[-1], writer.machine.lanes_for(node.dtype)
    for fewest in [0] if isinstance(channels, int) else writer.widths(channels, 2 * lanes, lanes // 2):
        DynamicMatmul(writer, kernel, node, fewest).write()


@ANCHORED.writes(ops.Layer)
def write_layer(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    if amx := on_amx(writer, kernel, node):
        amx.write()
        return
    schedule = winograd.choose_schedule(node, writer.machine)
    if schedule and node.is_static:
        winograd.WinogradMatmul(writer, kernel, node, schedule).write()
    elif node.is_static:
        FixedMatmul(writer, kernel, node).write()
    elif not schedule:
        _write_dynamic(writer, kernel, node)
    else:
        choice = tir.as_index(writer.size(winograd.pays_off(node, schedule, writer.machine)))
        with writer.b.when(choice > 0):
            winograd.WinogradMatmul(writer, kernel, node, schedule).write()
        with writer.b.when(choice < 1):
            _write_dynamic(writer, kernel, node)


@ANCHORED.writes(GroupedDense)
def write_grouped_dense(writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
    GroupedMatmul(writer, kernel, node).write()
