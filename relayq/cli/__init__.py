"""Implements the `relayq` command."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence

from .arguments import parser
from .output import say


def _one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    text = " ".join(str(error).split())
    if isinstance(error, ValueError | OSError | ImportError):
        return text
    return f"{type(error).__name__}: {text[-400:]} (RELAYQ_TRACEBACK=1 shows where.)"


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"relayq: warning: {message}")
        try:
            args.command(args)
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except Exception as error:
            if os.environ.get("RELAYQ_TRACEBACK"):
                raise
            say(f"relayq: error: {_one_line(error)}")
            return 1
    return 0
