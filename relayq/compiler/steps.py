"""Chooses the kernel that does each step of a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..ir import Node, traits
from . import placement
from .decompose import is_depthwise
from .fusion import Kernel
from .views import View

W = TypeVar("W")


@dataclass(frozen=True)
class KernelSet(Generic[W]):
    """All that a device has to write. Each function takes the device's writer first."""

    contraction: Callable[[W, Kernel, Node], None]
    window: Callable[[W, Kernel, Node], None]
    reduction: Callable[[W, Kernel, Node], None]
    take: Callable[[W, Kernel, Node], None]
    elementwise: Callable[[W, Kernel], None]
    copy: Callable[[W, View, View], None]
    fill: Callable[[W, float, Sequence[View]], None]

    def _around(self, anchor: Node) -> Callable[[W, Kernel, Node], None]:
        if anchor.op in traits.POOLS or is_depthwise(anchor):
            return self.window
        if anchor.op in traits.LAYERS:
            return self.contraction
        return self.reduction if anchor.op in traits.REDUCTIONS else self.take

    def write(self, writer: W, step: placement.Step) -> None:
        match step:
            case placement.Compute(kernel) if kernel.anchor:
                self._around(kernel.anchor)(writer, kernel, kernel.anchor)
            case placement.Compute(kernel):
                self.elementwise(writer, kernel)
            case placement.Copy(source, target):
                self.copy(writer, source, target)
            case placement.Fill(value, targets):
                self.fill(writer, value, targets)
