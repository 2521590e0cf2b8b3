"""Writes flat, already scheduled TIR through one interface for both TVMs, and compiles it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import HAS_RELAY, dtype_of, own_pass_context, tvm

tir = tvm.tir if HAS_RELAY else tvm.tirx
Expr: TypeAlias = Any
Buffer: TypeAlias = Any

_PREFIX = "tir" if HAS_RELAY else "tirx"
_UNBOUNDED = 2**31 - 1
_CPU = _DATA_FIELD = 1
BUILD_LLVM = "target.build.llvm"
SCHEDULED = "relayq.scheduled"  # the attribute of a function on tensors that needs none of TVM's optimizing passes


@functools.cache
def index(value: int) -> Expr:
    return tir.IntImm("int64", value)


def as_index(value: Expr | int) -> Expr:
    return index(value) if isinstance(value, int) else value


@functools.cache
def _int32(value: int) -> Expr:
    return tir.IntImm("int32", value)


def vector_dtype(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def lanes_of(value: Expr) -> int:
    return int(dtype_of(value).partition("x")[2] or 1)


def element_dtype(value: Expr) -> str:
    return dtype_of(value).partition("x")[0]


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else tir.Broadcast(value, _int32(lanes))


def constant(value: float, dtype: str, lanes: int = 1) -> Expr:
    return splat(tir.FloatImm(dtype, float(value)) if "float" in dtype else tir.const(int(value), dtype), lanes)


def like(value: float, other: Expr) -> Expr:
    return constant(value, element_dtype(other), lanes_of(other))


def cast(value: Expr, dtype: str) -> Expr:
    return value if element_dtype(value) == dtype else tir.Cast(vector_dtype(dtype, lanes_of(value)), value)


def reinterpret(value: Expr, dtype: str) -> Expr:
    return tir.call_intrin(dtype, f"{_PREFIX}.reinterpret", value)


def shuffle(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    """Return lanes `picks` of the concatenation of `vectors`."""
    if len(vectors) == 1 and list(picks) == list(range(lanes_of(vectors[0]))):
        return vectors[0]
    # TVM refuses a result that is longer than its operands.
    repeats = -(-len(picks) // sum(map(lanes_of, vectors)))
    return tir.Shuffle(list(vectors) * repeats, [_int32(pick) for pick in picks])


def _lanes_at(position: Expr | int, lanes: int) -> list[Expr]:
    start = as_index(position)
    return [start if lanes == 1 else tir.Ramp(start, tir.IntImm(dtype_of(start), 1), _int32(lanes))]


def load(buffer: Buffer, position: Expr | int, lanes: int = 1) -> Expr:
    return tir.BufferLoad(buffer, _lanes_at(position, lanes))


def address(buffer: Buffer, position: Expr | int) -> Expr:
    return tir.address_of(load(buffer, position))


def llvm_version() -> int:
    return tvm.target.codegen.llvm_version_major()


def llvm_intrinsic(dtype: str, name: str, *args: Expr, pure: bool = True) -> Expr:
    call = tir.call_llvm_pure_intrin if pure else tir.call_llvm_intrin
    return call(dtype, name, *([tir.const(len(args), "uint32")] if HAS_RELAY else []), *args)


def vnni_operand(vector: Expr) -> Expr:
    """LLVM 22 declares the narrow operands of VNNI as they are; earlier releases, as 32-bit lanes."""
    return vector if llvm_version() >= 22 else reinterpret(vector, vector_dtype("int32", lanes_of(vector) // 4))


def _variable(name: str, dtype: str) -> Expr:
    return tir.Var(name, dtype)


def _pointer(name: str, dtype: str, scope: str = "global") -> Expr:
    return tir.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), scope))


def _declare(shape: Sequence[Expr | int], dtype: str, name: str, **options: Any) -> Buffer:
    extra = {} if HAS_RELAY else {"layout": None}
    return tir.decl_buffer(list(map(as_index, shape)), dtype, name, **options, **extra)


def tensor_at(pointer: Expr, shape: Sequence[Expr | int], dtype: str) -> Expr:
    return tir.tvm_stack_make_array(
        pointer, tir.tvm_stack_make_shape(*map(as_index, shape)), 0, len(shape), tir.const(0, dtype), 0
    )


def bytes_of(count: Expr | int, dtype: str) -> Expr:
    size = count * np.dtype(dtype).itemsize
    return tir.const(size, "uint64") if isinstance(size, int) else tir.Cast("uint64", size)


def _text(value: str) -> Expr:
    return (tir if HAS_RELAY else tvm.ir).StringImm(value)


def _sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tir.SeqStmt(statements)
    return statements[0] if statements else tir.Evaluate(_int32(0))


class Builder:
    """Collects the statements of one function."""

    index_dtype = "int64"

    def __init__(self) -> None:
        self._params: list[Any] = []
        self._tensors: dict[Any, Buffer] = {}
        self._declarations: list[Any] = []
        self._scalars: set[Any] = set()  # the variables of its arguments, loops and indices
        # On TVM 0.19 a binding wraps the rest of its scope, so it is held as a function of that.
        self._scopes: list[list[Any | Callable[[Any], Any]]] = [[]]

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def _close_scope(self) -> Any:
        rest: list[Any] = []
        for item in reversed(self._scopes.pop()):
            rest = [item(_sequence(rest))] if isinstance(item, functools.partial) else [item, *rest]
        return _sequence(rest)

    def pointer_argument(self, dtype: str) -> Buffer:
        name = f"p{len(self._params)}"
        pointer = _pointer(name, dtype)
        buffer = _declare([_UNBOUNDED], dtype, name, data=pointer, data_alignment=1)
        self._params.append(pointer)
        if not HAS_RELAY:
            self._declarations.append(tir.DeclBuffer(buffer, data=pointer))
        return buffer

    def tensor_argument(
        self, name: str, shape: Sequence[Expr | int], dtype: str, read_as: str = "uint8", is_aligned: bool = True
    ) -> Buffer:
        """Return a checked DLTensor argument of an entry function, as a flat buffer, by default of bytes."""
        options = {} if is_aligned else {"data_alignment": 1}
        tensor = _declare(shape, dtype, name, **options)
        self._params.append(_variable(name, "handle") if HAS_RELAY else tensor)
        self._tensors[self._params[-1]] = tensor
        if HAS_RELAY:
            return _declare([_UNBOUNDED], read_as, name, data=tensor.data, **options)
        flat = _declare([_UNBOUNDED], read_as, name, **options)
        self._declarations.append(tir.DeclBuffer(flat, data=tir.buffer_data(tensor)))
        return flat

    def scalar_argument(self, name: str) -> Expr:
        self._params.append(_variable(name, self.index_dtype))
        self._scalars.add(self._params[-1])
        return self._params[-1]

    def let(self, value: Expr | int) -> Expr:
        """Evaluate `value` here, once."""
        if isinstance(value, int | tir.Var | tir.IntImm):
            return value
        if dtype_of(value) != "int64":
            # Only indices can be bound: TVM 0.19 gives other bindings debug information that LLVM 22 rejects,
            # and apache-tvm's analyzer fails on integer vectors.
            if element_dtype(value) in ("bool", "uint1"):
                return value
            slot = self.local(dtype_of(value), 1)
            self.store(slot, 0, value, 1)
            return load(slot, 0)
        self._scalars.add(variable := _variable("v", "int64"))
        return self._bind(variable, value)

    def hidden(self, value: Expr | int) -> Expr:
        """Bind an index as `let` does, but hide it from TVM's analyzer, which takes exponential time on a chain."""
        if isinstance(value, int | tir.Var | tir.IntImm):
            return value
        self.store(slot := self.local("int64", 1), 0, value, 1)
        return self.let(load(slot, 0))

    def _bind(self, variable: Expr, value: Expr) -> Expr:
        self.emit(functools.partial(tir.LetStmt, variable, value) if HAS_RELAY else tir.Bind(variable, value))
        return variable

    def local(self, dtype: str, size: int, scope: str = "local") -> Buffer:
        """Allocate an array on the stack. LLVM keeps it in registers if every index is constant after unrolling."""
        # Or an entry function would take it from the memory pool of its device.
        notes = {"disable_lower_builtin": (always := tir.const(True, "bool"))}
        if HAS_RELAY:
            pointer = _pointer(scope, dtype, scope)
            self.emit(functools.partial(tir.Allocate, pointer, dtype, [_int32(size)], always, annotations=notes))
            return _declare([size], dtype, scope, data=pointer, scope=scope)
        buffer = _declare([size], dtype, scope, scope=scope)
        self.emit(tir.AllocBuffer(buffer, notes))
        return buffer

    def array_at(self, address: Expr, dtype: str) -> Buffer:
        if HAS_RELAY:
            return _declare([_UNBOUNDED], dtype, "array", data=self._bind(_pointer("array", dtype), address))
        self.emit(tir.DeclBuffer(buffer := _declare([_UNBOUNDED], dtype, "array"), data=address))
        return buffer

    def store_pointer(self, array: Buffer, pointer: Expr) -> None:
        """Store it in the first of some int64s. TVM 0.19 can't cast a pointer, but can set a DLTensor's `data`."""
        if HAS_RELAY:
            self.emit(tir.Evaluate(tir.tvm_struct_set(address(array, 0), 0, _DATA_FIELD, pointer)))
        else:
            self.store(array, 0, cast(reinterpret(pointer, "uint64"), "int64"))

    def load_pointer(self, array: Buffer) -> Expr:
        if HAS_RELAY:
            return tir.tvm_struct_get(address(array, 0), 0, _DATA_FIELD, "handle")
        return tir.reinterpret("handle", cast(load(array, 0), "uint64"))

    def allocate(self, size: Expr) -> Expr:
        """Take so many bytes from TVM's pool for the running thread, which hands out the same memory each time."""
        return self._bind(_pointer("address", "void"), tir.TVMBackendAllocWorkspace(_CPU, 0, size, 1, 8))

    def free(self, address: Expr) -> None:
        self.emit(tir.Evaluate(tir.TVMBackendFreeWorkspace(_CPU, 0, address)))

    @contextlib.contextmanager
    def workspace(self, dtype: str, size: Expr | int) -> Iterator[Buffer]:
        yield self.array_at(address := self.allocate(bytes_of(size, dtype)), dtype)
        self.free(address)

    def on_device(self, dtype: str, size: Expr) -> Buffer:
        """In an entry function, take an array from TVM's pool for the device that its tensors are on."""
        if HAS_RELAY:
            self.emit(functools.partial(tir.Allocate, pointer := _pointer("pooled", dtype), dtype, [size], True))
            return _declare([_UNBOUNDED], dtype, "pooled", data=pointer)
        self.emit(tir.AllocBuffer(buffer := _declare([size], dtype, "pooled")))
        return buffer

    def store(self, buffer: Buffer, position: Expr | int, value: Expr, lanes: int | None = None) -> None:
        """`lanes` counts the buffer's elements, which is 1 for a buffer of vectors."""
        self.emit(tir.BufferStore(buffer, value, _lanes_at(position, lanes or lanes_of(value))))

    @contextlib.contextmanager
    def loop(self, extent: Expr | int, kind: str = "serial") -> Iterator[Expr]:
        """`kind` is "serial", "parallel" or "unrolled"."""
        self._scopes.append([])
        if isinstance(extent, int) and extent == 1:
            yield 0
            self.emit(self._close_scope())
            return
        self._scalars.add(counter := _variable("i", self.index_dtype))
        yield counter
        body = self._close_scope()
        start, end = (tir.IntImm(self.index_dtype, x) if isinstance(x, int) else x for x in (0, extent))
        self.emit(tir.For(counter, start, end, getattr(tir.ForKind, kind.upper()), body))

    @contextlib.contextmanager
    def outlined(self) -> Iterator[None]:
        """Have TVM make the block a function of its own, which takes whatever it uses as arguments."""
        self._scopes.append([])
        yield
        body = self._close_scope()
        self.emit(tir.AttrStmt(_int32(0), "compute_scope", _text("steps"), body))

    @contextlib.contextmanager
    def while_loop(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = self._close_scope()
        self.emit(tir.While(condition, body))

    @contextlib.contextmanager
    def each_thread(self, parts: Expr | int) -> Iterator[tuple[Expr, Expr]]:
        """Run the block once on each thread of the pool, with the start and the end of that thread's `parts`."""
        self._scopes.append([])
        # TVM tells a thread nothing but the iterations that it gets of a parallel loop.
        count, end = self.local("int64", 1), self.local("int64", 1)
        for slot in (count, end):
            self.store(slot, 0, index(0))
        with self.loop(parts, "parallel") as part:
            self.store(count, 0, load(count, 0) + 1)
            self.store(end, 0, part + 1)
        yield self.let(load(end, 0) - load(count, 0)), self.let(load(end, 0))
        body = self._close_scope()
        self.emit(tir.AttrStmt(_int32(0), "pragma_parallel_launch_point", _int32(1), body))

    @contextlib.contextmanager
    def when(self, condition: Expr | bool) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = self._close_scope()
        self.emit(body if condition is True else tir.IfThenElse(condition, body, None))

    @contextlib.contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        self.emit(tir.While(condition, self._close_scope()))

    @contextlib.contextmanager
    def subroutine(self, name_of: Callable[[Any], str], *arrays: tuple[Buffer, str]) -> Iterator[list[Buffer]]:
        """Write part of a kernel as a function of its own, whose registers the loops around it can't claim.

        It may use the kernel's arguments and indices, and local `arrays` of those dtypes through the buffers given.
        """
        inner = Builder()
        self._scopes.append([])
        yield [inner.pointer_argument(dtype) for _, dtype in arrays]
        inner.emit(body := self._close_scope())
        pointers = [x for x in self._params if x not in self._scalars]
        used = tir.analysis.undefined_vars(_sequence([*inner._declarations, *self._declarations, body]))
        indices = [x for x in used if x in self._scalars]
        inner._params += [*pointers, *indices]
        inner._declarations += self._declarations
        self.call_kernel(name_of(inner.kernel()), [*(address(array, 0) for array, _ in arrays), *pointers, *indices])

    def require(self, condition: Expr, message: str) -> None:
        """Make an entry function fail with `message` if `condition` is false."""
        if HAS_RELAY:
            self.emit(functools.partial(tir.AssertStmt, condition, _text(message)))
        else:
            self.emit(tir.AssertStmt(condition, _text("ValueError"), [_text(message)]))

    def prefetch(self, buffer: Buffer, position: Expr) -> None:
        """Prefetch into the second-level cache."""
        hints = map(_int32, (0, 2, 1))
        self.emit(tir.Evaluate(llvm_intrinsic("void", "llvm.prefetch", address(buffer, position), *hints, pure=False)))

    def call_kernel(self, name: str, pointers: Sequence[Expr]) -> None:
        self.emit(tir.Evaluate(tir.call_extern("int32", name, *pointers)))

    def call_with_tensors(self, name: str, tensors: Sequence[tuple[Expr, Sequence[Expr], str]]) -> None:
        """Call a function that TVM lowered, with a DLTensor for each (pointer, shape, dtype)."""
        arrays = [tensor_at(*tensor) for tensor in tensors]
        # TVM 0.19's packed functions take a resource handle last.
        handle = [tir.reinterpret("handle", tir.const(0, "uint64"))] if HAS_RELAY else []
        self.emit(tir.Evaluate(tir.call_cpacked(name, *arrays, *handle)))

    def kernel(self) -> Any:
        """Return the finished function, which takes raw pointers that don't alias."""
        # A compute scope is never inlined. Inlined kernels would be told that their buffers don't overlap.
        body = _sequence([*self._declarations, self._close_scope()])
        body = tir.AttrStmt(_int32(0), "compute_scope", _text("kernel"), body)
        return tir.PrimFunc(self._params, body, tvm.ir.PrimType("int32")).with_attr(f"{_PREFIX}.noalias", True)

    def entry(self) -> Any:
        """Return the finished function, which takes its tensors by TVM's calling convention."""
        body = _sequence([*self._declarations, self._close_scope()])
        return tir.PrimFunc(self._params, body, **({"buffer_map": self._tensors} if HAS_RELAY else {}))


def _module(functions: Mapping[str, Any], target: Any) -> Any:
    named = {name: f.with_attr("global_symbol", name).with_attr("target", target) for name, f in functions.items()}
    return tvm.IRModule(named)


def _lower_with_tvm(name: str, function: Any, target: Any) -> Any:
    mod = _module({name: function}, target)
    if SCHEDULED in function.attrs:
        mod = tir.transform.MakePackedAPI()(tir.transform.ConvertSSA()(mod))
    elif HAS_RELAY:
        mod = tvm.get_global_func("driver.mixed_mod_passes")(mod, target)(mod)
    else:
        mod = tir.get_tir_pipeline("s_tir")[0](mod)
    return mod[name].without_attr(f"{_PREFIX}.is_entry_func")


def lower_functions(
    entries: Mapping[str, Any], kernels: Mapping[str, Any], unlowered: Mapping[str, Any], target: Any, device: Any
) -> Any:
    """Return an IRModule that is ready for LLVM. Its entries take tensors on `device`, by default the CPU `target`.

    Kernels skip TVM's optimizing passes: they are scheduled, and those would only cost time.
    """
    passes, hosted = tir.transform, tvm.target.Target(target, target)
    with own_pass_context():
        mod = passes.MakePackedAPI()(_module(entries, tvm.target.Target(device or target, target)))
        for name, function in unlowered.items():
            mod[name] = _lower_with_tvm(name, function, hosted).with_attr("target", target)
        mod = passes.LowerTVMBuiltin()(mod)
        mod.update(passes.ConvertSSA()(passes.UnrollLoop()(_module(kernels, target))))
        mod = passes.LowerIntrin()(mod)
        return passes.CombineContextCall()(mod) if HAS_RELAY else mod


def compile_functions(
    entries: Mapping[str, Any],
    kernels: Mapping[str, Any],
    unlowered: Mapping[str, Any],
    target: Any,
    device: Any = None,
    system_lib_prefix: str | None = None,
) -> Any:
    """Compile what `lower_functions` gives into one runtime module."""
    mod = lower_functions(entries, kernels, unlowered, target, device)
    if system_lib_prefix is not None:
        mod = mod.with_attr("system_lib_prefix", system_lib_prefix)
    with own_pass_context():
        return tvm.get_global_func(BUILD_LLVM)(mod, target)
