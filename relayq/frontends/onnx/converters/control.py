"""Converts If, Loop and Scan."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from ....dialects.tensor import NotFixed, Tensor, full, of, stack, tensor
from ....ir import ops
from .. import files, loops
from ..loops import Tensors
from ..registry import OnnxCall, Runs, Value, converts


def _either(condition: Tensor, then: Value, otherwise: Value) -> Value:
    if condition.is_const or then is otherwise:
        return then if then is otherwise or condition.value.item() else otherwise
    if isinstance(then, list) and isinstance(otherwise, list) and len(then) == len(otherwise):
        return _tensors([_either(condition, *pair) for pair in zip(then, otherwise, strict=True)])
    if not (isinstance(then, Tensor) and isinstance(otherwise, Tensor)) or then.rank != otherwise.rank:
        raise NotFixed("the rank of a result, or the length of a sequence, depends on its condition", condition.node)
    return of(ops.If.of(condition.reshape().node, then.node, otherwise.node))


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [x for x in values if isinstance(x, Tensor)]
    if len(tensors) != len(values):
        raise TypeError("it carries a sequence, and its number of iterations is known only at run time")
    return tensors


@converts("If", Runs.INT8)
def _if(call: OnnxCall) -> tuple[Value, ...]:
    condition, branches = call[0], [call.get("else_branch"), call.get("then_branch")]
    if condition.is_const:
        return tuple(call.scope.run_subgraph(branches[bool(condition.value.item())], []))
    otherwise, then = (call.scope.run_subgraph(branch, []) for branch in branches)
    return tuple(_either(condition, *pair) for pair in zip(then, otherwise, strict=True))


def _nothing_stacked(call: OnnxCall, position: int) -> Tensor:
    declared = call.get("body").output[position].type.tensor_type
    shape = [dim.dim_value for dim in declared.shape.dim]
    return full([0, *shape], 0, files.HELD_AS[files.type_name(declared.elem_type)])


def _unrolled(call: OnnxCall, limit: Tensor | None, goes_on: Tensor, state: list[Value]) -> tuple[Value, ...] | None:
    """Unroll a loop that surely ends soon, or return None. Iterations after a data-dependent end change nothing."""
    body, iterations, has_condition = call.get("body"), tensor(0), call.optional(1) is not None
    is_bounded = limit is not None and limit.is_const and limit.value.item() <= ops.MAX_UNROLLED
    collected: list[list[Tensor]] = []
    allowed = call.unrolled_iterations(ops.MAX_UNROLLED)
    for iteration in itertools.count():
        within = tensor(True, "bool") if limit is None else limit > iteration
        if any(x.is_const and not x.value for x in (within, goes_on)):
            break
        if not ((goes_on := goes_on & within).is_const or is_bounded) or iteration != next(allowed, None):
            return None
        again, *results = call.scope.run_subgraph(
            body, [tensor(iteration), goes_on, *state], f"{_name(call)}/{iteration}/", tensor(iteration)
        )
        state = [_either(goes_on, new, old) for new, old in zip(results, state, strict=False)]
        # An iteration after the end is a branch that isn't taken, so a bad index in it is no error.
        items = _tensors(results[len(state) :])
        collected.append(_tensors([_either(goes_on, x, full(x.shape, 0, x.dtype)) for x in items]))
        iterations += goes_on.astype("int64")
        [goes_on] = _tensors([_either(goes_on, _tensors([again])[0].reshape(), goes_on) if has_condition else goes_on])
    if not collected:
        return *state, *(_nothing_stacked(call, position) for position in range(1 + len(state), len(body.output)))
    return *state, *(stack(steps, 0).slice(0, 0, iterations.length()) for steps in zip(*collected, strict=True))


def _name(call: OnnxCall) -> str:
    return call.name or call.op


@converts("Loop", Runs.INT8)
def _loop(call: OnnxCall) -> tuple[Value, ...]:
    limit, condition = (None if x is None else x.reshape() for x in map(call.optional, (0, 1)))
    yes, initial = tensor(True, "bool"), call.values(2)
    if (unrolled := _unrolled(call, limit, yes if condition is None else condition, initial)) is not None:
        return unrolled

    def both(condition: Tensor | None, iterations: Tensor) -> Tensor:
        tests = [x for x in (condition, None if limit is None else iterations < limit) if x is not None]
        if not tests:
            raise ValueError("it never ends")
        return functools.reduce(Tensor.__and__, tests)

    def iteration(number: Tensor, state: Tensors, name: str) -> tuple[Tensor, Tensors, Tensors]:
        again, *results = _tensors(
            call.scope.run_subgraph(call.get("body"), [number, yes, *state], f"{_name(call)}/{name}/", number)
        )
        return (
            both(None if condition is None else again.reshape(), number + 1),
            results[: len(state)],
            results[len(state) :],
        )

    state, stacked = loops.at_run_time(both(condition, tensor(0)), _tensors(initial), iteration)
    return *state, *stacked


def _scan(call: OnnxCall, operands: list[Tensor], backward: Sequence[int], prefix: str) -> list[Tensor]:
    scanned = call.get("num_scan_inputs")
    sequences = list(zip(operands[-scanned:], call.get("scan_input_axes", [0] * scanned), backward, strict=True))
    count = sequences[0][0].shape[sequences[0][1]]

    def step(number: Tensor, state: Tensors, name: str) -> tuple[Tensors, Tensors]:
        items = [
            x.index(axis, tensor(count - 1) - number if is_backward else number) for x, axis, is_backward in sequences
        ]
        results = _tensors(call.scope.run_subgraph(call.get("body"), [*state, *items], f"{prefix}{name}/", number))
        return results[: len(state)], results[len(state) :]

    state, stacked = loops.scan(call, count, operands[:-scanned], step)
    options = (call.get(f"scan_output_{name}", [0] * len(stacked)) for name in ("axes", "directions"))
    outputs = zip(stacked, *options, strict=True)
    return [*state, *((x.flip(0) if is_backward else x).move_axis(0, axis) for x, axis, is_backward in outputs)]


@converts("Scan", Runs.INT8)
def _scan_in_any_opset(call: OnnxCall) -> tuple[Tensor, ...]:
    prefix, forward = f"{_name(call)}/", [0] * call.get("num_scan_inputs")
    if call.opset >= 9:
        return tuple(_scan(call, call.tensors(), call.get("scan_input_directions", forward), prefix))
    # Opset 8 has a batch axis before the scanned one.
    operands, backward = call.tensors(1), call.get("directions", forward)
    batch = range(operands[0].fixed(0))
    samples = [_scan(call, [x.index(0, n) for x in operands], backward, f"{prefix}{n}/") for n in batch]
    return tuple(stack(results, 0) for results in zip(*samples, strict=True))
