"""Reads and writes the installed TVM's dialect: Relay on TVM 0.19, Relax on apache-tvm."""

from .. import compat
from ..compat import install
from .interface import Dialect

install.import_tvm()  # for its advice, if TVM is missing or of another release
dialect: Dialect
if compat.HAS_RELAY:
    from .relay import RelayDialect

    dialect = RelayDialect()
else:
    from .relax import RelaxDialect

    dialect = RelaxDialect()

__all__ = ["dialect"]
