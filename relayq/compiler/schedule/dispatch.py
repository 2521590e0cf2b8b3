"""Dispatches each kernel call of a plan to the device's function that writes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from ...ir import Node
from ..fusion import Kernel
from ..views import View
from . import calls

W = TypeVar("W")
N = TypeVar("N", bound=Node)
# Takes the device's writer, what is fused around an op, and that op.
Write = Callable[[W, Kernel, N], None]


class AnchorKernels(Generic[W]):
    """Registers a device's kernels for the ops that elementwise ones fuse around."""

    def __init__(self) -> None:
        self._by_kind: dict[type, tuple[Callable[[Node], bool], Write[W, Node]]] = {}

    def writes(
        self, kind: type[N], when: Callable[[Node], bool] = lambda node: True
    ) -> Callable[[Write[W, N]], Write[W, N]]:
        """Decorate the kernel of an op, or of a kind of op. The most specific that applies is chosen."""

        def register(write: Write[W, N]) -> Write[W, N]:
            self._by_kind[kind] = when, cast("Write[W, Node]", write)
            return write

        return register

    def _candidates(self, node: Node) -> list[Write[W, Node]]:
        known = (self._by_kind[kind] for kind in type(node).__mro__ if kind in self._by_kind)
        return [write for applies, write in known if applies(node)]

    def has(self, node: Node) -> bool:
        return bool(self._candidates(node))

    def write(self, writer: W, kernel: Kernel, anchor: Node) -> None:
        self._candidates(anchor)[0](writer, kernel, anchor)


@dataclass(frozen=True)
class KernelSet(Generic[W]):
    """Holds all the kernels that a device must supply. Each function takes the device's writer first."""

    anchored: AnchorKernels[W]
    elementwise: Callable[[W, Kernel], None]
    copy: Callable[[W, View, View], None]
    fill: Callable[[W, float, Sequence[View]], None]

    def compute(self, writer: W, kernel: Kernel) -> None:
        if kernel.anchor:
            self.anchored.write(writer, kernel, kernel.anchor)
        else:
            self.elementwise(writer, kernel)

    def write(self, writer: W, call: calls.KernelCall) -> None:
        match call:
            case calls.Compute(kernel):
                self.compute(writer, kernel)
            case calls.Copy(source, target):
                self.copy(writer, source, target)
            case calls.Fill(value, targets):
                self.fill(writer, value, targets)
