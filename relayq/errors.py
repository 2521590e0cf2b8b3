"""Defines the exceptions and warnings that relayq raises."""

import difflib
import functools
import importlib
import warnings
from collections.abc import Iterable

from .aliases import Untyped


class QuantizationError(ValueError):
    """The model, the options or the data can't be used. The message names the cause and the fix."""


class RelayqWarning(UserWarning):
    """The result is right, but less accurate or slower than it could be."""


class VerificationError(RuntimeError):
    """A stage broke an invariant: a fault in relayq, or in a rule that a user registered."""


class Unsupported(Exception):
    """An exporter has no equivalent for an op. The message is a noun phrase, to follow "The model has"."""


def require(module: str, package: str = "") -> Untyped:
    """Import an optional module, or say what to install. Relay's users install relayq without its dependencies."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"This needs `pip install {package or module}`.") from None


@functools.cache
def warn_once(message: str, stacklevel: int = 3) -> None:
    """Warn once in a process, from the caller of the public function that calls this."""
    warnings.warn(message, RelayqWarning, stacklevel=stacklevel)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest of `known`, if any is near."""
    return "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(word, list(known), 1, 0.5))
