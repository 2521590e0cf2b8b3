"""Runs a program on another machine, through TVM's RPC."""

from __future__ import annotations

import importlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from ..compat import Tensor, TvmObject, libraries, remote_device
from ..errors import QuantizationError
from ..ir import Array
from .device import Device
from .executables import OffHost, OnDevice
from .program import Program
from .sizing import RunSizes

T = TypeVar("T")
_BIG_CORES, _SERVERS_DEFAULT = 1, 0


def _answer(function: Callable[[], T], session: TvmObject = None) -> T:
    """TVM's client waits forever for a server that has gone silent, so it waits on a thread that can be left behind.

    That thread keeps `session` alive, since freeing one waits for the call in progress.
    """
    patience, result = float(os.environ.get("RELAYQ_RPC_TIMEOUT", 120)), futures.Future[T]()

    def work(_kept: object) -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, args=[session], daemon=True).start()
    try:
        return result.result(patience)
    except futures.TimeoutError:
        problem = f"gave no answer in {patience:g} s. It may be down or busy; RELAYQ_RPC_TIMEOUT sets the wait"
    except (RuntimeError, OSError, ValueError, AttributeError) as error:
        detail = [line for line in str(error).splitlines() if line.strip()][-1:]
        problem = f"failed or died. Check that it runs this TVM, on what the model was built for ({''.join(detail)})"
    raise ConnectionError(f"The RPC server {problem}.")


def session_for(remote: object) -> TvmObject:
    rpc = importlib.import_module("tvm.rpc")
    if isinstance(remote, rpc.RPCSession):
        return remote
    host, _, port = remote.rpartition(":") if isinstance(remote, str) else ("", "", "")
    if not host or not port.isdigit():
        raise QuantizationError(f'`remote` must be "host:port" or a session from tvm.rpc, but it is {remote!r}.')
    return _answer(lambda: rpc.connect(host.strip("[]"), int(port)))


class Remote(OffHost):
    def __init__(self, program: Program, device: Device, session: TvmObject) -> None:
        super().__init__(program)
        linker = device.linker()
        library = program.library or libraries.export(program.module, linker)
        # The server's loader would take a name that it has seen for the library that it has.
        name = f"relayq_{secrets.token_hex(8)}.{'so' if program.library or linker else 'tar'}"

        def start() -> OnDevice:
            session.upload(bytearray(library), name)
            return OnDevice(program, session.load_module(name), remote_device(session, device.kind))

        self._there, self._session = _answer(start), weakref.ref(session)
        self._resize_pool = _answer(lambda: session.get_function("runtime.config_threadpool"), session)
        self._threads = device.fixed_threads or _SERVERS_DEFAULT

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        def run_there() -> list[Array]:
            # The session's other models share its pool.
            self._resize_pool(_BIG_CORES, self._threads)
            return self._there.run(inputs)

        return _answer(run_there, self._session())

    def last_sizes(self) -> RunSizes:
        return self._there.last_sizes()

    def time_steps(self, first: int, last: int) -> float:
        return _answer(lambda: self._there.time_steps(first, last), self._session())
