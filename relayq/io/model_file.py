"""The model file. docs/formats.md describes it."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..compat import libraries, load_json, save_json
from ..errors import QuantizationError
from ..files import Archive, PathLike, read_archive, write_archive
from ..ir import Array, Graph, Node, ops, storage
from ..runtime.device import Device, checked_threads
from ..runtime.host import missing_here
from ..runtime.memory import aligned_zeros
from ..runtime.program import Program, StepInfo
from .dialects import dialect

_FORMAT, _VERSION = "relayq model", 2


@dataclass(frozen=True)
class Saved:
    graph: Graph
    device: Device
    program: Program | None
    notes: dict[str, Any]  # the report, and what the command line assumed


def _signature(variables: Sequence[Node]) -> list[dict[str, Any]]:
    return [{"name": x.name, "shape": x.dims, "dtype": x.dtype} for x in variables]


def _library(program: Program, device: Device) -> bytes:
    if program.library:
        return program.library
    if not (linker := device.linker()):
        platform = device.foreign_triple() or "this machine"
        raise QuantizationError(
            f"Saving links the model, which needs a C compiler for {platform}. Install one, or set CC to it."
        )
    return libraries.export(program.module, linker)


def save(path: PathLike | io.BytesIO, saved: Saved) -> None:
    graph, device, program = saved.graph, saved.device, saved.program
    manifest = {
        "tvm": libraries.tvm_release(),
        "target": device.options,
        "needs": device.needs,
        "threads": device.fixed_threads,
    }
    members: dict[str, Array | bytes] = {}
    if program:
        members = {"model.so": _library(program, device), "constants.npy": program.constants}
        signature = {"inputs": _signature(program.inputs), "outputs": _signature(program.outputs)}
        manifest["program"] = {**signature, "arena": program.arena_size, "steps": list(map(asdict, program.steps))}
    if storage.can_describe(graph):
        manifest["graph"], constants = storage.describe(graph)
        members.update({f"graph/{number}.npy": value for number, value in constants.items()})
    else:
        members["graph/module.json"] = save_json(dialect.write(graph)).encode()
    write_archive(path, _FORMAT, _VERSION, {**manifest, "notes": saved.notes}, members)


def _graph(archive: Archive, path: PathLike) -> Graph:
    manifest = archive.manifest
    if "graph" in manifest:
        return storage.restore(manifest["graph"], lambda number: archive.array(f"graph/{number}.npy"))
    if manifest["tvm"] != libraries.tvm_release():
        raise QuantizationError(
            f"{path} has ops that only TVM {manifest['tvm']} reads, and this is TVM {libraries.tvm_release()}. "
            "Load it there, or quantize the float model here."
        )
    return dialect.read(load_json(archive.read("graph/module.json").decode()))


def _program(archive: Archive, path: PathLike) -> Program:
    described, library, stored = archive.manifest["program"], archive.read("model.so"), archive.array("constants.npy")
    try:
        module = libraries.load(library)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise QuantizationError(
            f"The code in {path} doesn't load here ({cause}). Rebuild it, with `rebuild_for`."
        ) from None
    inputs, outputs = (tuple(ops.var(**x) for x in described[side]) for side in ("inputs", "outputs"))
    constants = aligned_zeros(stored.size)
    constants[:] = stored
    steps = tuple(StepInfo(**step) for step in described["steps"])
    return Program(module, inputs, outputs, constants, described["arena"], steps, library)


def _device(manifest: Any, threads: int | None = None) -> Device:
    return Device(manifest["target"], manifest["needs"], checked_threads(threads) or manifest["threads"])


def load(path: PathLike, device: Device | None, threads: int | None) -> Saved:
    """Given a `device` to rebuild it for, this leaves out the program."""
    with read_archive(path, _FORMAT, _VERSION) as archive:
        manifest, program = archive.manifest, None
        if device is None:
            is_other_tvm = "program" in manifest and manifest["tvm"] != libraries.tvm_release()
            if missing := f"TVM {manifest['tvm']}" if is_other_tvm else missing_here(manifest["needs"]):
                raise QuantizationError(
                    f"{path} was built for what this machine lacks: {missing}. Rebuild it: "
                    '`relayq.load(path, rebuild_for="llvm")`, or `--target llvm` on the command line.'
                )
            device = _device(manifest, threads)
            # Code for a fixed number of threads may leave any further ones idle.
            is_too_narrow = device.kind == "cpu" and device.threads > (manifest["threads"] or device.threads)
            program = _program(archive, path) if "program" in manifest and not is_too_narrow else None
        return Saved(_graph(archive, path), device, program, manifest["notes"])


def to_bytes(saved: Saved) -> bytes:
    """With no linker, the code is left out, and `from_bytes` compiles the graph."""
    has_library = saved.program and (saved.program.library or saved.device.linker())
    save(stream := io.BytesIO(), saved if has_library else replace(saved, program=None))
    return stream.getvalue()


def from_bytes(content: bytes) -> Saved:
    """Unlike `load`, this keeps a model that is for another machine, since it may be saved or run remotely."""
    with read_archive(io.BytesIO(content), _FORMAT, _VERSION) as archive:
        manifest, name = archive.manifest, "the pickled model"
        loads = "program" in manifest and manifest["tvm"] == libraries.tvm_release()
        program = _program(archive, name) if loads and not missing_here(manifest["needs"]) else None
        return Saved(_graph(archive, name), _device(manifest), program, manifest["notes"])


def read_notes(path: PathLike) -> dict[str, Any]:
    """On any machine, and without running the file's code."""
    with read_archive(path, _FORMAT, _VERSION) as archive:
        return archive.manifest["notes"]
