"""Defines what the rest of relayq may ask of a dialect."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from ..compat import Expr, Function, Module, Target, TvmObject, tvm
from ..errors import QuantizationError
from ..ir import Array, Graph, Mismatch, Node
from ..ir.loops import While
from ..ir.ops import LoopCall, Opaque
from ..ir.types import Type

ENTRY_POINT = "relayq_entry_point"  # the attribute of a module that names the function that was calibrated
LOWERED_FOR = "relayq_lowered_for"  # the attribute of a module from `lower`
LOOP_BODY = "relayq_loop_body"  # the attribute of a function that only repeats the one that it names
LOWER_PASS = "relayq.Lower"  # in a PassContext's `disabled_pass`, keeps relayq's kernels out of TVM's build


# An opaque node on operands whose shapes may be better known. Only TVM can say what its own shape then is.
Refiner = Callable[[Opaque, list[Node]], Node]


class Dialect(ABC):
    name: str
    function_class: type
    has_symbolic_shapes: bool  # or only Any, which is equal to nothing
    ops: TvmObject  # TVM's namespace of op constructors

    def as_module(self, mod: Module) -> Module:
        """Check what the user passed, and wrap a bare function."""
        if isinstance(mod, self.function_class):
            return self.wrap(mod)
        if not isinstance(mod, tvm.IRModule):
            hint = " Unpack it: `mod, params = ...`." if isinstance(mod, tuple) else ""
            if any(kind.__module__ == "torch.nn.modules.module" for kind in type(mod).__mro__):
                hint = " Import it first: `mod, params = relayq.from_torch(module, example_inputs)`."
            raise TypeError(f"Expected a {self.name} IRModule or Function, but got {type(mod).__name__}.{hint}")
        if LOWERED_FOR in (mod.attrs or ()):
            raise QuantizationError(
                "The module comes from `relayq.lower`, so it is for TVM's build alone. Pass the one that you lowered."
            )
        if not self.function_names(mod):
            raise QuantizationError(
                f"The module has no {self.name} function, and this TVM is supported for those only."
            )
        return mod

    def function_names(self, mod: Module) -> list[str]:
        return sorted(var.name_hint for var, body in mod.functions.items() if isinstance(body, self.function_class))

    def methods(self, mod: Module) -> list[str]:
        """Return the functions that take a model's weights beside their inputs, as those of Relax's `nn.Module` do."""
        return [name for name in self.function_names(mod) if "num_input" in (mod[name].attrs or ())]

    def entry_points(self, mod: Module) -> list[str]:
        """Return the functions that may be the model. Most modules leave no doubt."""
        if ENTRY_POINT in (mod.attrs or ()):
            return [str(mod.attrs[ENTRY_POINT])]
        names = self.function_names(mod)
        usual = next((name for name in ("main", "forward") if name in names), "")
        return [usual] if usual else self.methods(mod) or names

    def entry_point(self, mod: Module) -> str:
        if len(names := self.entry_points(mod)) > 1:
            raise QuantizationError(
                f"The module has several functions ({', '.join(names)}). Name one of them `main` or `forward`."
            )
        return names[0]

    def takes_params(self, mod: Module, name: str) -> bool:
        """Return whether `params` are for this function. Another's parameters may have the same names by chance."""
        return name in self.methods(mod) or [name] == self.entry_points(mod)

    def is_plain_function(self, function: Function) -> bool:
        """Return whether a function is neither generic, as in Relay's prelude, nor external, nor a loop's."""
        marks = ("Compiler", "Codegen", "Primitive", LOOP_BODY)
        return not getattr(function, "type_params", ()) and not any(mark in (function.attrs or ()) for mark in marks)

    @abstractmethod
    def wrap(self, function: Function) -> Module:
        """Return a module with `function` as its main."""

    @abstractmethod
    def read(self, mod: Module, params: object = None, function: str | None = None) -> Graph:
        """Read one function, by default the entry point, with `params` bound and its callees inlined."""

    def outline_loops(self, graph: Graph) -> Graph:
        """Move the body of each loop that hides layers into a function of the module."""
        return graph

    def with_whole_loops(self, graph: Graph) -> Graph:
        """Replace each loop over tensors by a `While`."""

        def visit(node: Node, inputs: list[Node]) -> Node:
            if not (isinstance(node, LoopCall) and graph.origin):
                return node.with_inputs(inputs)
            body = self.read(graph.origin.module, None, node.body)
            return While(tuple(inputs), body=body, declared=node.type, name=node.name)

        return graph.rewrite(visit) if any(isinstance(node, LoopCall) for node in graph.nodes) else graph

    def with_narrow_operands(self, mod: Module) -> Module:
        """Return a new module, whose 8-bit layers read their operands with no cast."""
        return mod.clone()

    def has_legalized_layers(self, mod: Module) -> bool:
        """Return whether a convolution or a product has become a kernel, in which no weights can be told."""
        return False

    @abstractmethod
    def write(self, graph: Graph) -> Module:
        """Return a copy of the module that `graph` was read from, if any, with `graph` in its function's place."""

    @abstractmethod
    def write_stages(self, graph: Graph, stages: Mapping[str, Graph]) -> Module:
        """Write a function for each stage, which takes the last one's outputs, and an entry point that calls them."""

    def with_input_shapes(self, mod: Module, shapes: Mapping[str, Sequence[int]]) -> Module:
        """Change the inputs' shapes, even static ones, if the dialect's ops don't state theirs."""
        return mod

    @abstractmethod
    def refiner(self, graph: Graph, shapes: Mapping[str, Sequence[int]], may_run: bool) -> Refiner:
        """Return a refiner for these input shapes. With `may_run`, TVM computes opaque ops on constants."""

    @abstractmethod
    def call(self, build: Callable[..., Expr], inputs: Sequence[Node]) -> Node:
        """Return the node for `build(*expressions)`, a call of one op that may have no canonical form."""

    @abstractmethod
    def result_type(self, node: Opaque, inputs: Sequence[Node]) -> Type | Mismatch:
        """Ask TVM for the node's type on dynamic operands. A dimension that they don't determine is a new symbol."""

    @abstractmethod
    def lower(self, node: Opaque, graph: Graph, target: Target) -> Node | Mismatch:
        """Have TVM lower an opaque node to simpler ops or to kernel calls. A mismatch needs its virtual machine."""

    @abstractmethod
    def virtual_machine(self, mod: Module, target: Target) -> Callable[[Sequence[Array]], list[Array]]:
        """Compile with TVM's own pipeline, and none of relayq's kernels."""


def flatten_results(result: TvmObject) -> list[Array]:
    if hasattr(result, "numpy"):
        return [result.numpy()]
    return [array for part in result for array in flatten_results(part)]
