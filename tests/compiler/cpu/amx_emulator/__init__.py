"""Runs functions in processes that have AMX, through `tiles.c` where this CPU lacks it."""

import contextlib
import ctypes
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from relayq.runtime import host

IS_REAL = host.has_feature(host.AMX_INT8)
library = None  # tiles.c, in a process that has it


class Crash(Exception):
    pass


def variable(name):
    return ctypes.c_int.in_dll(library, f"amx_{name}")


def _call_in_a_child(job):
    """The server has imported TVM, but has no threads and no leave to use tiles. So each job starts afresh."""
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as errors:
        if not (child := os.fork()):
            try:
                os.dup2(errors.fileno(), 2)
                library.amx_start(IS_REAL)
                function, args = pickle.loads(job)
                os.write(result.fileno(), pickle.dumps(function(*args)))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        result.seek(0), errors.seek(0)
        return status, result.read(), errors.read().decode()


def serve():
    global library
    import tests.compiler.cpu.amx_emulator.jobs  # noqa: F401  Once, for all the children.

    library, replies = ctypes.CDLL(None), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    flags = host._cpu_flags() | {"amxtile", "amxint8", "amxbf16"}
    host._cpu_flags = lambda: flags
    while sys.stdin.buffer.peek(1):
        pickle.dump(_call_in_a_child(pickle.load(sys.stdin.buffer)), replies)
        replies.flush()


@contextlib.contextmanager
def started(folder):
    """Gives `call(function, *args)`, which raises Crash if its process does."""
    here, preloaded = Path(__file__), folder / "tiles.so"
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", here.with_name("tiles.c"), "-o", preloaded, "-ldl"], check=True)
    command = [sys.executable, "-c", "from tests.compiler.cpu import amx_emulator; amx_emulator.serve()"]
    options = {"env": {**os.environ, "LD_PRELOAD": str(preloaded)}, "cwd": here.parents[4]}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as server:

        def call(function, *args):
            pickle.dump(pickle.dumps((function, args)), server.stdin)
            server.stdin.flush()
            status, result, errors = pickle.load(server.stdout)
            if status:
                raise Crash(f"status {status}: {errors}")
            return pickle.loads(result)

        yield call
