"""Reads and writes the model file. docs/formats.md describes it."""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..aliases import Json
from ..compat import Library, libraries, load_json, loading, save_json
from ..compat.install import RELAY_RELEASE
from ..errors import QuantizationError, RelayqWarning
from ..files import PathLike
from ..ir import Array, Graph, Node, attributes, ops
from ..ir.checks.codes import Check
from ..ir.node import Constant
from ..ir.shapes.requirements import Requirement
from ..runtime.device import Device, checked_threads
from ..runtime.host import SYSTEM, loading_code_for, missing_here
from ..runtime.program import CacheInfo, Program, StepInfo
from ..runtime.standalone import Standalone, needs_tvm, pool_library
from . import graph_json, group_types, metadata, tensor_table
from .archive import Archive, read_archive, write_archive
from .legacy import assumptions, index_checks, lowered_ops
from .legacy.types import migrated_graph
from .tensor_table import IN_PROGRAM, OWN, TableWriter

_FORMAT, _VERSION = "relayq model", 7
_LIBRARY, _POOL, _MODULE, _LONGEST_HEADER = "model.so", "pool.so", "graph/module.json", 4096
_MIN_IN_A_PARAMETER = 1024  # elements. Shapes and other small operands must stay constants.


@dataclass(frozen=True)
class Content:
    manifest: Json
    members: Mapping[str, Array | bytes]


@dataclass(frozen=True)
class Saved:
    graph: Graph | Callable[[], Graph]  # Reading it may need TVM, and running a program seldom needs it.
    device: Device
    program: Program | None
    notes: Json  # the report, the outputs' names, and what the command line assumed
    check_inputs: index_checks.CheckInputs | None = None  # for a program from before they had checks of their own
    content: Content | None = None  # of the file that the program came from
    has_assumptions: bool = False  # whether the program, from before version 7, refuses shapes that the graph takes

    def read_graph(self) -> Graph:
        return self.graph() if callable(self.graph) else self.graph


def _code(program: Program, device: Device) -> dict[str, Array | bytes]:
    linker = device.linker()
    library = program.library or libraries.export(program.module, linker)
    is_plain = device.kind == "cpu" and f"{SYSTEM}linux" in device.needs and not needs_tvm(library)
    # An earlier version's library can't be opened without TVM.
    stands_alone = is_plain and program.weights is not None
    return {_LIBRARY: library, **({_POOL: pool_library(linker)} if linker and stands_alone else {})}


def _description(program: Program, table: TableWriter) -> Json:
    encoded = functools.partial(attributes.encoded, store=np.ndarray.tolist)

    def signature(variables: Sequence[Node]) -> Json:
        return [{"name": x.name, "shape": encoded(x.shape), "dtype": x.dtype} for x in variables]

    def fields(record: StepInfo | Requirement | Check) -> Json:
        return {key: encoded(value) for key, value in vars(record).items()}

    return {
        "inputs": signature(program.inputs),
        "outputs": signature(program.outputs),
        "arena": encoded(program.arena_size),
        "steps": list(map(fields, program.steps)),
        "requirements": list(map(fields, program.requirements)),
        "variables": encoded(program.variables),
        "later_requirements": list(map(fields, program.later_requirements)),
        "caches": list(map(vars, program.caches)),
        "unaligned_inputs": program.unaligned_inputs,
        "checks": list(map(fields, program.checks)),
        "sections": program.sections,
        "derived": table.derived,
        "spare": len(program.constants) - len(table.constants),
    }


def _content(saved: Saved) -> Content:
    """Return what the file holds. With no linker, the code is left out, and loading compiles the graph."""
    graph, device, program = saved.read_graph(), saved.device, None if _lacks_linker(saved) else saved.program
    manifest: Json = {"tvm": libraries.tvm_release(), "target": device.options, "needs": device.needs}
    members: dict[str, Array | bytes] = {}
    table = TableWriter(program)
    if program:
        members = {**_code(program, device), IN_PROGRAM: table.constants}
        manifest["program"] = _description(program, table)
    if graph_json.can_describe(graph):
        manifest["graph"] = graph_json.describe(graph, table.store)
    else:
        from ..dialects import dialect

        graph, types = group_types.set_apart(graph)
        manifest["weight_types"] = {
            name: attributes.encoded(x, lambda array: table.store(ops.const(array))) for name, x in types.items()
        }
        # As parameters, the weights can be those of the program, where TVM would write them out again.
        large = (x for x in graph.nodes if x.is_const and x.size >= _MIN_IN_A_PARAMETER)
        params = {x: ops.var(f"relayq_weight{number}", x.shape, x.dtype) for number, x in enumerate(large)}
        bare = replace(graph.rewrite(ops.rebuild, graph.inputs, params), inputs=(*graph.inputs, *params.values()))
        members[_MODULE] = save_json(metadata.without_records(dialect.write(bare))).encode()
        manifest["params"] = {variable.name: table.store(x) for x, variable in params.items()}
    return Content(manifest, {**members, OWN: np.frombuffer(table.content, "uint8")})


def _lacks_linker(saved: Saved) -> bool:
    return saved.program is not None and not (saved.program.library or saved.device.linker())


def _write(path: PathLike | io.BytesIO, saved: Saved) -> None:
    content = saved.content or _content(saved)
    manifest = {**content.manifest, "threads": saved.device.fixed_threads, "notes": saved.notes}
    # A file that is saved again keeps the version in its manifest, which is that of its code.
    write_archive(path, _FORMAT, _VERSION, manifest, content.members, mappable=(IN_PROGRAM, OWN))


def save(path: PathLike, saved: Saved) -> None:
    if _lacks_linker(saved) and (triple := saved.device.foreign_triple()):
        raise QuantizationError(
            f"Saving links the model, which needs a C compiler for {triple}. Install one, or set CC to it."
        )
    _write(path, saved)
    if _lacks_linker(saved):
        problem = f"There is no C compiler to link the model, so {path} holds no code, and each load compiles it."
        warnings.warn(f"{problem} For one that loads at once, install one, or set CC.", RelayqWarning, stacklevel=3)


class _Reader:
    """Reads the members at once, so that what they describe can be made after the file is closed."""

    def __init__(self, archive: Archive, name: PathLike, may_map: bool = False) -> None:
        self.archive, self.manifest, self.name = archive, archive.manifest, name
        self._files = {x: archive.read(x) for x in (_LIBRARY, _POOL, _MODULE) if archive.has(x)}
        read = archive.mapped if may_map else archive.copied
        self._members = {OWN: read(OWN)} if archive.has(OWN) else {}
        if "program" in self.manifest:
            # NumPy pads its header, so the array is as aligned as the member.
            content = read(IN_PROGRAM, self.manifest["program"].get("spare", 0))
            np.lib.format.read_magic(header := io.BytesIO(content[:_LONGEST_HEADER].tobytes()))
            np.lib.format.read_array_header_1_0(header)
            self._members[IN_PROGRAM] = content[header.tell() :]

    def _tensor(self, entry: Json) -> Constant:
        return tensor_table.load(entry, self._members)

    def _graph_before_version_3(self) -> Graph:
        """Each constant was a member of its own, and no tensor's type said how it was quantized."""
        nodes = [
            {**node, "tensor": f"graph/{number}.npy"} for number, node in enumerate(self.manifest["graph"]["nodes"])
        ]
        description = {**self.manifest["graph"], "nodes": nodes}
        return graph_json.restore(description, lambda member: ops.const(self.archive.array(member)))

    def graph(self) -> Graph:
        graph = self._stored_graph()
        return index_checks.with_checked_takes(graph) if self.manifest["version"] < 6 else graph

    def _stored_graph(self) -> Graph:
        if "graph" in self.manifest:
            if (version := self.manifest["version"]) < 3:
                return lowered_ops.recover(self._graph_before_version_3())
            if version < 6:
                return lowered_ops.recover(graph_json.restore(migrated_graph(self.manifest["graph"]), self._tensor))
            return graph_json.restore(self.manifest["graph"], self._tensor)
        if self.manifest["tvm"] != libraries.tvm_release():
            raise QuantizationError(
                f"{self.name} has ops that only TVM {self.manifest['tvm']} reads, and this is TVM "
                f"{libraries.tvm_release()}. Load it there, or quantize the float model here."
            )
        from .quantized import read_lowered

        params = {name: self._tensor(entry).value for name, entry in self.manifest.get("params", {}).items()}
        types = attributes.Decoder(lambda x: self._tensor(x).value).fields(self.manifest.get("weight_types", {}))
        return group_types.with_types(read_lowered(load_json(self._files[_MODULE].decode()), params), types)

    @property
    def suits_this_tvm(self) -> bool:
        return "program" not in self.manifest or _POOL in self._files or self.manifest["tvm"] == libraries.tvm_release()

    def _module(self) -> Library:
        library, is_relay = self._files[_LIBRARY], self.manifest["tvm"] == RELAY_RELEASE
        try:
            if _POOL in self._files:
                return Standalone(library, self._files[_POOL], is_relay)
            with loading_code_for(self.manifest["needs"]):
                return loading.load(library)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise QuantizationError(
                f"The code in {self.name} doesn't load here ({cause}). Rebuild it, with `rebuild_for`."
            ) from None

    def _program(self) -> Program:
        described, fields = attributes.Decoder(np.array, simplifies=False), self.manifest["program"]
        for entry in fields.get("derived", ()):
            tensor_table.derive(entry, self._members)
        inputs, outputs = (
            tuple(ops.var(x["name"], described(x["shape"]), x["dtype"]) for x in fields[side])
            for side in ("inputs", "outputs")
        )
        steps = tuple(StepInfo(**described.fields(step)) for step in fields["steps"])
        requirements, later = (
            tuple(Requirement(**described.fields(assumptions.migrated(x))) for x in fields.get(key, ()))
            for key in ("requirements", "later_requirements")
        )
        arena, sections = described(fields["arena"]), described(fields.get("sections", []))
        constants, library = self._members[IN_PROGRAM], self._files[_LIBRARY]
        caches = tuple(CacheInfo(**x) for x in fields.get("caches", ()))
        checks = tuple(Check(**x) for x in fields.get("checks", ()))
        parts = inputs, outputs, constants, arena, steps, sections, requirements, checks, library
        variables, unaligned = described(fields.get("variables", [])), tuple(fields.get("unaligned_inputs", ()))
        return Program(self._module(), *parts, None, variables, later, caches, unaligned)

    def _content(self) -> Content:
        constants = self._members[IN_PROGRAM]
        stored = constants[: len(constants) - self.manifest["program"]["spare"]]
        return Content(self.manifest, {**self._files, IN_PROGRAM: stored, OWN: self._members[OWN]})

    def saved(self, device: Device, with_program: bool) -> Saved:
        graph, version, notes = functools.cache(self.graph), self.manifest["version"], self.manifest["notes"]
        if not (with_program and "program" in self.manifest):
            return Saved(graph(), device, None, notes)
        program, check = self._program(), None
        if (bounds := self.manifest["program"].get("bounds")) is not None:
            check = index_checks.of_bounds(program.inputs, bounds)
        elif version < 6 and index_checks.has_checked_takes(graph()):
            # A file that is saved again from version 4 or earlier is a new one, whose code must have its own checks.
            check = index_checks.in_numpy(graph()) if version == 5 else None
            if check is None:
                return Saved(graph(), device, None, notes)
        has_assumptions = any(map(assumptions.is_one, self.manifest["program"].get("requirements", ())))
        if version < 5:
            return Saved(graph(), device, None if has_assumptions else program, notes)
        return Saved(graph, device, program, notes, check, self._content(), has_assumptions)


def _device(manifest: Json, threads: int | None = None) -> Device:
    return Device(manifest["target"], manifest["needs"], checked_threads(threads) or manifest["threads"])


def load(path: PathLike, device: Device | None, threads: int | None, may_map: bool) -> Saved:
    """Load a model file. Given a `device` to rebuild it for, leave out the program."""
    with read_archive(path, _FORMAT, _VERSION) as archive:
        manifest, reader = archive.manifest, _Reader(archive, path, may_map)
        if device:
            return reader.saved(device, with_program=False)
        if missing := missing_here(manifest["needs"]) if reader.suits_this_tvm else f"TVM {manifest['tvm']}":
            raise QuantizationError(
                f"{path} was built for what this machine lacks: {missing}. Rebuild it: "
                '`relayq.load(path, rebuild_for="llvm")`, or `--target llvm` on the command line.'
            )
        device = _device(manifest, threads)
        # Code for a fixed number of threads may leave any further ones idle.
        is_too_narrow = device.kind == "cpu" and device.threads > (manifest["threads"] or device.threads)
        return reader.saved(device, with_program=not is_too_narrow)


def load_graph(path: PathLike) -> Saved:
    """Load a model file without its program, which works on any machine."""
    with read_archive(path, _FORMAT, _VERSION) as archive:
        return _Reader(archive, path).saved(_device(archive.manifest), with_program=False)


def to_bytes(saved: Saved) -> bytes:
    _write(stream := io.BytesIO(), saved)
    return stream.getvalue()


def from_bytes(content: bytes) -> Saved:
    """Unlike `load`, this keeps a model that is for another machine, since it may be saved or run remotely."""
    with read_archive(io.BytesIO(content), _FORMAT, _VERSION) as archive:
        manifest, reader = archive.manifest, _Reader(archive, "the pickled model")
        return reader.saved(_device(manifest), reader.suits_this_tvm and not missing_here(manifest["needs"]))


def read_notes(path: PathLike) -> Json:
    """Read the notes of a model file, on any machine, and without running its code."""
    with read_archive(path, _FORMAT, _VERSION) as archive:
        return archive.manifest["notes"]
