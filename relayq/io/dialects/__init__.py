"""Reads and writes the installed TVM's dialect: Relay on TVM 0.19, Relax on apache-tvm."""

from ... import compat
from .interface import Dialect

dialect: Dialect
if compat.HAS_RELAY:
    from .relay import RelayDialect

    dialect = RelayDialect()
else:
    from .relax import RelaxDialect

    dialect = RelaxDialect()

__all__ = ["dialect"]
