"""Traces a PyTorch module with its own ONNX exporter, and puts its names back."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ..aliases import Untyped
from ..errors import QuantizationError, RelayqWarning, require

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

_SCOPES = "pkg.torch.onnx.name_scopes"  # the modules around an op, and then the op


@contextlib.contextmanager
def for_inference(module: Untyped) -> Iterator[None]:
    """Put the module in `eval` mode for the block, and silence the exporter's warnings of its own workings."""
    modes, log = {part: part.training for part in module.modules()}, logging.getLogger("torch.onnx")
    level = log.level
    try:
        log.setLevel(logging.ERROR)
        for part in modes:
            part.training = False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        log.setLevel(level)
        for part, is_training in modes.items():
            part.training = is_training


def _node_name(node: NodeProto, leaves: set[str]) -> str:
    """Name a node after its leaf module, or else after its weights' module, or else MODULE.OP."""
    scopes: list[str] = ast.literal_eval(next((x.value for x in node.metadata_props if x.key == _SCOPES), "[]"))
    path, op = ["", "", *scopes][-2:]
    owners = [name.removesuffix(".weight") for name in node.input[1:2] if node.op_type in ("Conv", "Gemm")]
    own = next((name for name in (path, *owners) if name in leaves), None)
    return own or ".".join(filter(None, (path, re.sub(r"_\d+$", "", op))))


def _output_names(program: Untyped, count: int) -> list[str]:
    """Return the keys and fields of what `forward` returns."""
    pytree, structure = require("torch.utils._pytree"), program.call_spec.out_spec
    paths, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten([0] * structure.num_leaves, structure))
    # A result that is None is no output.
    kept = [path for (path, _), x in zip(paths, program.graph_signature.user_outputs, strict=True) if x is not None]
    keys = [[dataclasses.astuple(key)[0] for key in path] for path in kept]
    named = [".".join(map(str, path)) if any(isinstance(x, str) for x in path) else "" for path in keys]
    return [name or f"output{number}" for number, name in enumerate(named if len(named) == count else [""] * count)]


def _fix_axes(model: ModelProto, program: Untyped) -> None:
    """The exporter leaves an axis dynamic even if the module's code allows it only one size."""
    inputs = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    for port in (x for x in model.graph.input if x.name in inputs):
        for dim, size in zip(port.type.tensor_type.shape.dim, inputs[port.name].shape, strict=True):
            allowed = None if isinstance(size, int) else program.range_constraints.get(size.node.expr)
            if allowed is not None and allowed.lower == allowed.upper:
                dim.dim_value = int(allowed.lower)


def name_dynamic_axes(model: ModelProto, axes: Sequence[int]) -> None:
    names: dict[str, str] = {}
    for port in model.graph.input:
        for axis, dim in enumerate(port.type.tensor_type.shape.dim):
            if dim.dim_param:
                is_batch = not axis and "batch" not in names.values()
                dim.dim_param = names.setdefault(dim.dim_param, "batch" if is_batch else f"{port.name}_{axis}")
    shapes = [port.type.tensor_type.shape.dim for port in model.graph.input]
    for axis in axes:
        if (sizes := [x[axis].dim_value for x in shapes if axis < len(x)]) and all(sizes):
            message = f"The module's code fixes axis {axis} of its input at {sizes[0]}, so that isn't dynamic."
            warnings.warn(message, RelayqWarning, stacklevel=4)


def _arguments(example_inputs: Untyped) -> tuple[tuple[Untyped, ...], dict[str, Untyped]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {}


def exported(
    module: Untyped,
    args: tuple[Untyped, ...],
    kwargs: dict[str, Untyped],
    shapes: Untyped,
    input_names: Sequence[str] | None = None,
) -> tuple[ModelProto, Untyped]:
    """Return the model, and PyTorch's exported program. `shapes` is a `torch.export.ShapesCollection`."""
    torch, _ = require("torch"), require("onnxscript")
    try:
        with for_inference(module):
            options = {
                "dynamic_shapes": shapes.dynamic_shapes(module, args, kwargs),
                "optimize": False,
                "input_names": input_names,
            }
            program = torch.onnx.export(module, args, kwargs=kwargs, dynamo=True, verbose=False, **options)
    except (torch.onnx.OnnxExporterError, TypeError) as error:
        cause = [*str(error.__cause__ or error).strip().splitlines(), ""][0].rstrip(".")
        raise QuantizationError(
            f"PyTorch can't export the module: {cause}. Check that it runs on `example_inputs`, and that "
            "`torch.export.export` takes it."
        ) from error
    model = program.model_proto
    leaves = {name for name, part in module.named_modules(remove_duplicate=False) if name and not list(part.children())}
    for node in model.graph.node:
        node.name = _node_name(node, leaves)
    _fix_axes(model, program.exported_program)
    return model, program.exported_program


def trace(module: Untyped, example_inputs: object, open_axes: Sequence[int]) -> tuple[ModelProto, list[str]]:
    """Return the model, and the names of its outputs."""
    torch = require("torch")
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, but got {type(module).__name__}.")
    if not isinstance(open_axes, Sequence) or not all(isinstance(axis, int) and axis >= 0 for axis in open_axes):
        raise QuantizationError(f"`open_axes` must list axes from 0 up, as in (0, 1), but it is {open_axes!r}.")
    pytree, shapes = require("torch.utils._pytree"), torch.export.ShapesCollection()
    # Each its own, or a tensor that is given twice would be traced as one input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, _arguments(example_inputs))
    if not (tensors := [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]):
        raise TypeError(
            "`example_inputs` must be a tensor, or a tuple or dict of `forward`'s arguments, "
            f"but it is a {type(example_inputs).__name__} with no tensor."
        )
    for x in tensors:
        shapes[x] = {axis: torch.export.Dim.AUTO for axis in open_axes if axis < x.ndim}
    model, program = exported(module, args, kwargs, shapes)
    name_dynamic_axes(model, open_axes)
    return model, _output_names(program, len(model.graph.output))
