"""Turns jobs into the kit's files: kit.json lists each launch, and two archives hold the kernels and the tensors."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from relayq.compat import gpu
from relayq.compiler.codegen.steps import describe
from relayq.compiler.cuda.compiler import Kernels, Launch, plan_on
from relayq.compiler.cuda.machine import Gpu
from relayq.compiler.cuda.matmul import matvec
from relayq.compiler.cuda.matmul.gemm import Gemm
from relayq.compiler.cuda.matmul.product import Operands
from relayq.compiler.fusion import Kernel
from relayq.compiler.schedule import memory
from relayq.compiler.schedule.calls import Call, Compute, Guarded, KernelCall, Plan
from relayq.compiler.views import Storage, View
from relayq.ir import Array, Dim, dims, ops
from relayq.ir.passes.groups import GroupedDense
from relayq.runtime.sizing import bind
from relayq.runtime.variables import LAST_ONLY

from .jobs import Job

Json = Any
_KERNELS_PER_FILE = 8  # which nvcc compiles side by side
_LIKELY_TILINGS = 10  # by the cost model. Those that split no sums are swept too.


class _JobWriter:
    """An address is the name of a block of memory, and an offset. A constant's name is that of its array."""

    def __init__(self, job: Job, device: Gpu, prefix: str, arrays: dict[str, Array]) -> None:
        plan = plan_on(job.graph, device, job.in_session)
        assert isinstance(plan, Plan)
        self.job, self.arrays, self.kernels = job, arrays, Kernels(plan, device, prefix)
        self.plan, self.sweeps = self.kernels.plan, set[str]()
        self.feed = [job.feed[x.name] for x in self.plan.declared]
        self.symbols = bind(self.plan.declared, tuple(map(self._shape, self.feed)))
        # Each cache has just the room that this run needs.
        self.symbols |= {symbol: job.expected[x.output].shape[x.axis] for symbol, x in self.plan.caches.items()}
        self.symbols[LAST_ONLY] = int(job.in_session)
        launches = (self.kernels.launches[step] for step in self.plan.kernel_calls)
        uses = [[x.storage for launch in own for x in launch.arguments if isinstance(x, View)] for own in launches]
        size, offsets = memory.plan_arena(uses)
        self.sizes = {"arena": self._number(size), "counters": 0, "partial sums": 0}
        self.places = {storage: ("arena", self._number(offset)) for storage, offset in offsets.items()}

    def _shape(self, array: Array) -> tuple[int, ...]:
        return (self.job.batch, *array.shape[1:]) if self.job.batch else array.shape

    def _number(self, dim: Dim) -> int:
        return dims.estimate(dims.substitute(self.plan.definitions.expanded(dim), self.symbols))

    def _stored(self, array: Array) -> str:
        name = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        self.arrays[name] = array
        return name

    def _tensor(self, array: Array) -> Json:
        return {"array": self._stored(array), "shape": self._shape(array)}

    def _place(self, storage: Storage) -> tuple[str, int]:
        if storage.argument is not None:
            return f"tensor {storage.argument}", 0
        if storage.constant is not None and storage not in self.places:
            self.places[storage] = self._stored(storage.constant), 0
        return self.places[storage]

    def _argument(self, x: View | Dim, own: dict[Storage, tuple[str, int]]) -> Json:
        if not isinstance(x, View):
            return self._number(x)
        name, offset = own.get(x.storage) or self._place(x.storage)
        return [name, offset + self._number(x.byte_offset)]

    def _launch(self, launch: Launch, own: dict[Storage, tuple[str, int]]) -> Json:
        arguments, blocks = [self._argument(x, own) for x in launch.arguments], self._number(launch.blocks)
        sizes = {"blocks": blocks, "threads": launch.threads, "shared_bytes": launch.shared_bytes}
        return {"kernel": launch.name, "arguments": arguments, **sizes}

    def _tilings(self, kernel: Kernel, layer: ops.Layer) -> Json:
        """The cost model's choice comes first. The arena has no room for the others' partial sums."""
        tilings, problem = [], Operands(self.kernels.writer(), kernel, layer).problem
        known = {view.storage for view in self.plan.views.values()}
        for tiling in (x for rank, x in enumerate(problem.choices()) if rank < _LIKELY_TILINGS or x.splits == 1):
            Gemm(Operands(writer := self.kernels.writer(), kernel, layer), tiling).write()
            storages = {x.storage for x in writer.arguments if isinstance(x, View) and x.storage.constant is None}
            own = {x: ("counters" if x is writer.counters.storage else "partial sums", 0) for x in storages - known}
            self.sizes |= {name: max(self.sizes[name], self._number(x.size)) for x, (name, _) in own.items()}
            sizes = {"rows": tiling.block.rows, "channels": tiling.block.channels, "splits": tiling.splits}
            launch = self._launch(self.kernels.add(writer), own)
            tilings.append({**sizes, "estimated_cycles": problem.cycles(tiling), "launch": launch})
        return tilings

    def _layer(self, kernel: Kernel, layer: ops.Layer) -> Json:
        data, weights = (x.dims for x in layer.inputs)
        window = ("strides", "padding", "dilation", "groups") if isinstance(layer, ops.Conv) else ()
        result = self.plan.views[kernel.result].storage
        return {
            "data": data,
            "weights": weights,
            "window": {key: layer.attrs[key] for key in window},
            "product": [layer.size // weights[0], layer.depth, weights[0]],
            "result": [*self._place(result), result.size],
            "tilings": [] if matvec.suits(layer) else self._tilings(kernel, layer),
        }

    def _grouped_layer(self, layer: GroupedDense) -> Json:
        rows, (groups, size, channels) = self._number(dims.product(layer.shape[:-1])), layer.weights.dims
        shapes = {"data": [rows, groups * size], "weights": [channels, groups * size], "window": {}}
        return {**shapes, "product": [rows, groups * size, channels], "tilings": []}

    def _made(self, calls: Iterable[Call]) -> Iterator[KernelCall]:
        for call in calls:
            if isinstance(call, Guarded):
                yield from self._made(call.calls if self._number(call.when) else ())
            else:
                assert isinstance(call, KernelCall), "The kit can't run a model that needs the host."
                yield call

    def _step(self, step: KernelCall) -> Json:
        launches = [self._launch(x, {}) for x in self.kernels.launches[step] if self._number(x.blocks)]
        described = {"name": describe(step).name, "op": describe(step).op, "launches": launches}
        if not (self.job.peer and isinstance(step, Compute)):
            return described
        if isinstance(layer := step.kernel.anchor, GroupedDense):
            described["layer"] = self._grouped_layer(layer)
        elif isinstance(layer, ops.Layer) and layer.multiplies_bytes and launches[0]["kernel"] not in self.sweeps:
            self.sweeps.add(launches[0]["kernel"])
            described["layer"] = self._layer(step.kernel, layer)
        return described

    def _weight_bytes(self) -> int:
        """Of the layers in groups, which a run reads whole."""
        calls = (x for x in self.plan.calls if isinstance(x, Compute) and isinstance(x.kernel.anchor, GroupedDense))
        views = (x for call in calls for launch in self.kernels.launches[call] for x in launch.arguments)
        return sum(self._number(x.size) for x in {x.storage for x in views if isinstance(x, View)} if x.packing)

    def described(self) -> Json:
        job, steps = self.job, [x for x in map(self._step, self._made(self.plan.calls)) if x["launches"]]
        inputs, outputs = (list(map(self._tensor, side)) for side in (self.feed, job.expected))
        for output, tolerance in zip(outputs, job.tolerances, strict=False):
            output["tolerance"] = tolerance
        for x in self.plan.caches.values():
            outputs[x.output]["past"] = {"input": x.input, "axis": x.axis}
        constants = [name for storage, (name, _) in self.places.items() if storage.constant is not None]
        tensors: Json = {"inputs": inputs, "outputs": outputs, "constants": constants, "memory": self.sizes}
        if job.is_cold:
            tensors["weight_bytes"] = self._weight_bytes()
        return {"name": job.name, "peer": job.peer, **tensors, "steps": steps}

    def sources(self) -> Iterable[tuple[list[str], str]]:
        """The kernels of each file, and its text."""
        code = self.kernels.code()
        for start in range(0, len(names := list(code.kernels)), _KERNELS_PER_FILE):
            own = {name: code.kernels[name] for name in names[start : start + _KERNELS_PER_FILE]}
            yield list(own), gpu.kernels_source(own, code.definitions, code.device)


def _fill(folder: Path, jobs: Iterable[Job], device: Gpu) -> None:
    arrays: dict[str, Any] = {}
    described, files = [], dict[str, str]()
    with zipfile.ZipFile(folder / "kernels.zip", "w", zipfile.ZIP_LZMA) as sources:
        for number, job in enumerate(jobs):
            print(job.name, flush=True)
            described.append((writer := _JobWriter(job, device, f"job{number}", arrays)).described())
            for names, text in writer.sources():
                sources.writestr(f"{names[0]}.cu", text)
                files |= dict.fromkeys(names, f"{names[0]}.cu")
    # NumPy's own compression looks back only 32 kB, and so misses the rows that repeat.
    with zipfile.ZipFile(folder / "tensors.npz", "w", zipfile.ZIP_LZMA) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, np.asarray(array, order="C"))
    target = {"capability": device.capability, "processors": device.processors}
    (folder / "kit.json").write_text(json.dumps({**target, "files": files, "jobs": described}))
    shutil.copytree(Path(__file__).with_name("runner"), folder / "runner", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "__main__.py").write_text("from runner.main import main\n\nmain()\n")


def write_kit(folder: Path, jobs: Iterable[Job], device: Gpu) -> None:
    """Whole or not at all."""
    if folder.exists():
        raise FileExistsError(f"{folder} exists. Remove it, or name a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as beside:
        (draft := Path(beside, "kit")).mkdir()
        _fill(draft, jobs, device)
        draft.rename(folder)
