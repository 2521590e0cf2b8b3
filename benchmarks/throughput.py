"""Requests a second from concurrent callers, beside OpenVINO's throughput mode. Needs `pip install ".[demo,peers]"`.

python -m benchmarks.throughput [MODEL.onnx --calibration DATA --evaluation DATA] [--callers 1 2 8]
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import relayq
from relayq.runtime.cores import default_threads
from relayq.tables import text_table

from . import common, peers
from .common import Feed

_ROUNDS, _TURN_SECONDS = 5, 0.6
# This serves requests until a deadline, and returns their number.
Server = Callable[[float], int]


def _from_threads(model: relayq.Model, feed: Feed, callers: int) -> Server:
    """The callers last from turn to turn, as a server's do, since each has memory of its own."""
    pool = ThreadPoolExecutor(callers)

    def call(deadline: float) -> int:
        count = 0
        while time.perf_counter() < deadline:
            model.run(feed)
            count += 1
        return count

    return lambda deadline: sum(pool.map(call, [deadline] * callers))


def _from_queue(queue: Any, feed: Feed) -> Server:
    def serve(deadline: float) -> int:
        count = 0
        while time.perf_counter() < deadline:
            queue.start_async(feed)
            count += 1
        queue.wait_all()
        return count

    return serve


def requests_per_second(servers: dict[str, Server]) -> dict[str, float]:
    """They take turns, so that a noisy machine slows them alike. The first round only warms them up."""
    rates = {name: list[float]() for name in servers}
    for _ in range(1 + _ROUNDS):
        for name, serve in servers.items():
            time.sleep(0.2)  # The last one's threads are still spinning.
            start = time.perf_counter()
            rates[name].append(serve(start + _TURN_SECONDS) / (time.perf_counter() - start))
    return {name: float(np.median(values[1:])) for name, values in rates.items()}


def compare(model: relayq.Model, theirs: Any, feed: Feed, callers: list[int], threads: int) -> str:
    """`theirs` is OpenVINO's quantized model."""
    import openvino

    compiled = peers.compile_with_openvino(theirs, threads, "THROUGHPUT")
    queue = functools.partial(openvino.AsyncInferQueue, compiled)
    advised = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
    servers = {f"OpenVINO, {n} requests in flight": _from_queue(queue(n), feed) for n in (advised, 2 * advised)}
    best = list(servers)
    servers |= {f"relayq, {n} callers": _from_threads(model, feed, n) for n in callers}
    rates = requests_per_second(servers)
    rows = [[name, f"{rate:.0f}", f"{rate / max(rates[x] for x in best):.2f}"] for name, rate in rates.items()]
    return text_table(["int8", "requests a second", "x OpenVINO's best"], rows)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--callers", nargs="+", type=int, help="default: one, one for each core, and four for each")
    args = parser.parse_args()
    job, threads = common.job(args), args.threads or default_threads()
    model = relayq.build(relayq.quantize(job.mod, None, job.calibration), args.target or "llvm", threads=args.threads)
    callers = args.callers or sorted({1, threads, 4 * threads})
    print(compare(model, peers.quantize_with_nncf(job), job.evaluation[0], callers, threads))


if __name__ == "__main__":
    main()
