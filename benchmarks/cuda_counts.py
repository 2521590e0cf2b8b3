"""Counts what each CUDA kernel executes, from its SASS. It needs nvcc and nvdisasm, and no GPU.

python -m benchmarks.cuda_counts [bert resnet50 groups] [--arch sm_90]

Instructions are those of whole warps: what one thread executes, times the warps of its launch. "MB asked" is what the
threads load and store, whichever cache serves it. "MB of tensors" counts each tensor that a kernel touches once.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import relayq
from relayq.compat import gpu
from relayq.compiler.codegen.steps import describe
from relayq.compiler.cuda import machine
from relayq.compiler.cuda.compiler import Kernels, Launch, plan_on
from relayq.compiler.cuda.writer import WARP
from relayq.compiler.schedule.calls import Plan
from relayq.compiler.views import View
from relayq.dialects.specialize import specialize
from relayq.formats.quantized import read_lowered
from relayq.ir import Graph, Symbol, dims
from relayq.tables import text_table
from tests import nets

from . import sass
from .kit import jobs

_HEADER = ["step", "op", "k instructions", "k mma", "for each mma", "MB asked", "MB of tensors"]


@dataclass(frozen=True)
class Counts:
    name: str
    op: str
    instructions: int
    mma: int
    asked_bytes: int
    tensor_bytes: int

    def row(self) -> list[str]:
        thousands = (f"{x / 1e3:,.0f}" for x in (self.instructions, self.mma))
        ratio = f"{self.instructions / self.mma:.1f}" if self.mma else ""
        return [
            self.name,
            self.op,
            *thousands,
            ratio,
            *(f"{x / 1e6:.1f}" for x in (self.asked_bytes, self.tensor_bytes)),
        ]


def _total(parts: Sequence[Counts], op: str) -> Counts:
    columns = zip(*((x.instructions, x.mma, x.asked_bytes, x.tensor_bytes) for x in parts), strict=True)
    return Counts(f"all {len(parts)}", op, *map(sum, columns))


def _tensor_bytes(launch: Launch) -> int:
    return sum(dims.estimate(storage.size) for storage in {x.storage for x in launch.arguments if isinstance(x, View)})


def count(graph: Graph, arch: str) -> list[Counts]:
    """Returns the counts of each launch of a graph with fixed shapes."""
    device = machine.describe({"arch": arch})
    plan = plan_on(graph, device)
    assert isinstance(plan, Plan)
    code, found = (kernels := Kernels(plan, device, "model")).code(), []
    listings = sass.disassemble(gpu.kernels_source(code.kernels, code.definitions, code.device), arch)
    for call in kernels.plan.kernel_calls:
        for launch in kernels.launches[call]:
            blocks, step = dims.estimate(launch.blocks), describe(call)
            trace, threads = sass.follow(listings[launch.name], blocks // 2), blocks * launch.threads
            executed = (n * threads // WARP for n in (trace.ops.total(), trace.ops["IMMA"] + trace.ops["HMMA"]))
            sizes = trace.global_bytes * threads, _tensor_bytes(launch)
            found.append(Counts(step.name, step.op, next(executed), next(executed), *sizes))
    return found


def _bert() -> Iterator[tuple[str, Graph]]:
    graph = read_lowered(nets.quantized(jobs.transformer(1, 768, 12), calibrated=False), None)
    for batch in (32, 1):
        yield f"A block of BERT-base, {batch} x 128 tokens", specialize(graph, {"x": (batch, 128, 768)})


def _resnet50() -> Iterator[tuple[str, Graph]]:
    mod = jobs.resnet([3, 4, 6, 3], is_bottleneck=True)
    with relayq.qconfig(**nets.NO_FLOOR):
        graph = read_lowered(relayq.quantize(mod, dataset=nets.samples(mod, 1, symbol=1)), None)
    yield "ResNet-50, batch 32", specialize(graph, {"x": (32, 3, 224, 224)})


def _groups() -> Iterator[tuple[str, Graph]]:
    for bits in (4, 8):
        net = nets.Net()
        mod = net.module(net.dense(net.input(Symbol("rows"), 2048), 2048, "layer"))
        graph = read_lowered(nets.quantized(mod, calibrated=False, nbit_weight=bits, rotate_groups=True), None)
        for rows in (1, 512):
            yield (
                f"2048 x 2048 weights of {bits} bits in rotated groups of 64, {rows} x 2048",
                specialize(graph, {"x": (rows, 2048)}),
            )


MODELS = {"bert": _bert, "resnet50": _resnet50, "groups": _groups}


def table(launches: Sequence[Counts]) -> str:
    by_op = [_total([x for x in launches if x.op == op], op) for op in dict.fromkeys(x.op for x in launches)]
    return text_table(_HEADER, [x.row() for x in (*launches, *by_op, _total(launches, ""))], left=(0, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    parser.add_argument("--arch", default="sm_90")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)!r}")
    warnings.filterwarnings("ignore", "With no dataset")
    for name in args.models or MODELS:
        for title, graph in MODELS[name]():
            print(f"{title}, on {args.arch}\n{table(count(graph, args.arch))}\n", flush=True)


if __name__ == "__main__":
    main()
