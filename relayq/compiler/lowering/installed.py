"""Picks the lowering of the installed TVM's dialect."""

from __future__ import annotations

from ...compat import HAS_RELAY
from ..backend import Backend
from .operators import Lowering

if HAS_RELAY:
    from . import relay as _side
else:
    from . import relax as _side  # type: ignore[no-redef]


def lowering_for(backend: Backend) -> Lowering:
    return _side.DialectLowering(backend)
