"""Calls the compiled inner loops of calibration, on NumPy's arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ...compat import TvmObject, host_view
from ...compiler.backend import Probing
from ...compiler.cpu import calibration
from ...ir import Array


@functools.cache
def compiled() -> dict[str, TvmObject]:
    backend = Probing(1)
    return calibration.compile_kernels(backend.machine, backend.quick_target)


def call(name: str, arrays: Sequence[Array], sizes: tuple[int, int, int]) -> None:
    """`arrays` must be contiguous and writable."""
    compiled()[name](*(host_view(x.reshape(-1)) for x in arrays), *sizes)
