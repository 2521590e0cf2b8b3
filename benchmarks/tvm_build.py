"""Time TVM's own build of a float and a quantized module, beside `relayq.build`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import relayq
from relayq import compat
from relayq.compat import tvm
from relayq.compiler.backend import backend_for
from relayq.runtime.cores import default_threads
from relayq.runtime.host import missing_here
from relayq.tables import text_table

from . import common

_CPUS = ("x86-64", "haswell", "skylake-avx512", "cascadelake")


def _as_users_do(mod: Any, target: Any) -> Callable[[Any], list[Any]]:
    if not compat.HAS_RELAY:
        entry = tvm.relax.VirtualMachine(tvm.compile(mod, target), tvm.cpu())["main"]
        return lambda feed: [entry(*map(compat.tensor, feed.values())).numpy()]
    from tvm.contrib import graph_executor

    with tvm.transform.PassContext(opt_level=3):
        executor = graph_executor.GraphModule(tvm.relay.build(mod, target)["default"](tvm.cpu()))
    return lambda feed: executor.run(**feed) or [executor.get_output(0).numpy()]


def main() -> None:
    args = common.parser(__doc__).parse_args()
    os.environ["TVM_NUM_THREADS"] = str(threads := args.threads or default_threads())
    job, rows = common.job(args), []
    qmod = relayq.quantize(job.mod, None, job.calibration)
    expected = common.first_outputs(relayq.build(job.mod).run, job.evaluation)
    for cpu in _CPUS:
        target = tvm.target.Target({"kind": "llvm", "mcpu": cpu})
        if missing_here(backend_for(target, threads).device.needs):
            continue
        engines = {
            "TVM, float": _as_users_do(job.mod, target),
            "TVM, int8": _as_users_do(qmod, target),
            "TVM, int8, lowered": _as_users_do(relayq.lower(qmod, target), target),
            "relayq.build": relayq.build(qmod, target, threads=threads).run,
        }
        # Few calls, since Relax's float build takes seconds for each.
        ms = common.median_ms({name: functools.partial(run, job.evaluation[0]) for name, run in engines.items()}, 3)
        for name, run in list(engines.items())[1:]:
            db = common.sqnr(expected, common.first_outputs(run, job.evaluation))
            ratios = (f"{ms[name] / ms[other]:.3g}" for other in ("TVM, float", "relayq.build"))
            rows.append([cpu, name, f"{ms[name]:.2f}", *ratios, f"{db:.1f}"])
    print(text_table(["CPU", "engine", "ms", "x TVM's float", "x relayq.build", "SQNR dB"], rows))


if __name__ == "__main__":
    main()
