"""Chooses a grouped layer's kernel by its number of rows. Where that is dynamic, the host chooses for each run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .....ir import dims
from .....ir.dims import ceil_div
from .....ir.passes.groups import GroupedDense
from ....fusion import Kernel
from ...machine import Gpu
from ...writer import ANCHORED, Writer
from . import dp4a, tensor_cores
from .panels import PANEL, QUAD, Panels
from .rows import Rows

_FEW_ROWS = 4
_NARROW = 2 * QUAD  # the fewest channels whose weights fill a cache line in each load
_SHORT, _TALL, _WIDE = 16, 64, 4 * PANEL
_SPARE_REGISTERS = 76  # for weights, beside the totals of a tall block. With more, it could spill.


@dataclass(frozen=True)
class Form:
    write: Callable[[Rows], None]
    height: int
    width: int
    most_rows: int | None = None


def _registers(panels: Panels) -> int:
    """Counts a lane's unpacked weights, the next k-iteration's packed ones, and the values for each group."""
    by_group = panels.iteration_groups * QUAD * (4 if panels.node.zero_points else 3)
    return panels.lane_dots + panels.lane_words + by_group


def forms_for(panels: Panels, device: Gpu) -> list[Form]:
    """Returns them for ever more rows."""
    few = [Form(dp4a.write, height, _NARROW, height) for height in (1, _FEW_ROWS)]
    has_room = _registers(panels) <= _SPARE_REGISTERS
    if not device.copies_async:
        return [*few, Form(dp4a.write, _SHORT if has_room and panels.iteration_groups <= 2 else _SHORT // 2, PANEL)]
    # Tall blocks unpack and fetch the least for each product, but must be enough for half of the GPU.
    height = _TALL if has_room else _TALL // 2
    too_few = (ceil_div(device.processors, 2 * ceil_div(panels.channels, _WIDE)) - 1) * height
    short = Form(tensor_cores.write_one_panel, _SHORT, PANEL, max(too_few, height // 2))
    return [*few, short, Form(tensor_cores.write_panels, height, _WIDE)]


@ANCHORED.writes(GroupedDense)
def write_grouped_dense(writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
    panels, count = Panels(node), dims.product(node.shape[:-1])
    forms = forms_for(panels, writer.device)
    for own, number in writer.by_size(count, [x.most_rows for x in forms if x.most_rows]):
        form = forms[number]
        has_all = form.most_rows == form.height
        height = max(count, 1) if isinstance(count, int) and count <= _FEW_ROWS else form.height
        form.write(Rows(own, kernel, panels, height, form.width, has_all))
