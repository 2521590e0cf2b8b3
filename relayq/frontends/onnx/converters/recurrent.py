"""Converts LSTM, GRU and RNN to one layer for all inputs, and one for each time step, with shared weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....dialects.tensor import Tensor, full, stack, tensor, where
from .. import loops
from ..loops import Tensors
from ..registry import MICROSOFT, OnnxCall, Runs, converts
from .elementwise import ACTIVATIONS, activate
from .indexing import checked
from .integer_layers import dynamic_matmul

_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
Function = Callable[[Tensor], Tensor]
# Multiplies by some weights, as a layer of the given name.
Product = Callable[[Tensor, str], Tensor]


@dataclass(frozen=True)
class _Cell:
    """Computes one direction. Each time step maps the input's biased product and the state to the new state."""

    call: OnnxCall
    activations: Sequence[Function]
    recur: Product
    last_gate: Product | None  # of a GRU that resets its state first, and whose `recur` then lacks this gate
    inner_bias: Tensor | None  # of a GRU that resets the product
    peepholes: Tensor | None

    def _gate(self, number: int, x: Tensor) -> Tensor:
        bound = self.call.get("clip", None)
        return self.activations[number](x if bound is None else x.clip(-bound, bound))

    def rnn(self, given: Tensor, state: Sequence[Tensor], name: str) -> list[Tensor]:
        return [self._gate(0, self.recur(state[0], name) + given)]

    def gru(self, given: Tensor, state: Sequence[Tensor], name: str) -> list[Tensor]:
        [hidden], (x_update, x_reset, x_new) = state, given.split(-1, 3)
        h_update, h_reset, *h_new = self.recur(hidden, name).split(-1, 2 if self.last_gate else 3)
        update, reset = self._gate(0, x_update + h_update), self._gate(0, x_reset + h_reset)
        if self.last_gate:
            remembered = self.last_gate(reset * hidden, name and f"{name}/reset")
        else:
            remembered = reset * (h_new[0] + (0 if self.inner_bias is None else self.inner_bias))
        new = self._gate(1, x_new + remembered)
        return [new + update * (hidden - new)]

    def lstm(self, given: Tensor, state: Sequence[Tensor], name: str) -> list[Tensor]:
        hidden, memory = state
        *gates, new = (self.recur(hidden, name) + given).split(-1, 4)

        def gate(number: int, seen: Tensor) -> Tensor:
            peek = 0 if self.peepholes is None else self.peepholes.split(0, 3)[number] * seen
            return self._gate(0, gates[number] + peek)

        admit = gate(0, memory)
        keep = 1 - admit if self.call.get("input_forget", 0) else gate(2, memory)
        memory = keep * memory + admit * self._gate(1, new)
        return [gate(1, memory) * self.activations[2](memory), memory]


def _activations(call: OnnxCall, kind: str, directions: int) -> list[Function]:
    """Only the functions that have an alpha or a beta take one from the lists."""
    alphas, betas = (list(call.get(f"activation_{name}", [])) for name in ("alpha", "beta"))
    defaults = {name.lower(): attributes for name, (_, attributes) in ACTIVATIONS.items()}
    functions: list[Function] = []
    for name in call.get("activations", _DEFAULT_ACTIVATIONS[kind] * directions):
        pairs = zip((alphas, betas), defaults.get(name.lower(), {}).values(), strict=False)
        parameters = [given.pop(0) if given else default for given, default in pairs]
        functions.append(functools.partial(activate, name, parameters=parameters))
    return functions


def _product(call: OnnxCall, position: int, direction: int, gates: range | None = None) -> Product:
    weights = call[position].index(0, direction)
    if call.op == "DynamicQuantizeLSTM":
        scale, zero_point = (call[6 + 2 * position + offset].index(0, direction) for offset in (0, 1))
        return lambda x, name: dynamic_matmul(call, x, weights, scale, zero_point, name)
    size = weights.fixed(1)
    matrix = (weights.slice(0, gates.start * size, len(gates) * size) if gates else weights).swapped()
    return lambda x, name: x.matmul(matrix, name)


def _cell_and_inputs(call: OnnxCall, kind: str, x: Tensor, direction: int, name: str) -> tuple[_Cell, Tensor]:
    given, biases, peepholes = (
        _product(call, 1, direction)(x, name and f"{name}/input"),
        call.optional(3),
        call.optional(7),
    )
    resets_state = kind == "GRU" and not call.get("linear_before_reset", 0)
    inner = None
    if biases is not None:
        outer, recurrent = biases.index(0, direction).split(0, 2)
        if kind == "GRU" and not resets_state:
            size = recurrent.fixed(0) // 3
            inner, recurrent = recurrent.slice(0, 2 * size, size), recurrent.slice(0, 0, 2 * size).pad_axis(0, 0, size)
        given += outer + recurrent
    count = len(_DEFAULT_ACTIVATIONS[kind])
    activations = _activations(call, kind, call[1].fixed(0))[direction * count :][:count]
    recur = _product(call, 2, direction, range(2) if resets_state else None)
    last_gate = _product(call, 2, direction, range(2, 3)) if resets_state else None
    peepholes = None if peepholes is None else peepholes.index(0, direction)
    return _Cell(call, activations, recur, last_gate, inner, peepholes), given


def _one_direction(
    call: OnnxCall, x: Tensor, initial: Sequence[Tensor | None], direction: int, is_backward: bool
) -> list[Tensor]:
    """Return the output of every time step, and the last state."""
    kind, lengths = "LSTM" if call.op == "DynamicQuantizeLSTM" else call.op, call.optional(4)
    name, steps = call.part("backward" if is_backward else "forward"), x.shape[0]
    if lengths is not None and lengths.is_const and lengths.value.tolist() == [steps] * lengths.node.size:
        lengths = None
    lengths = None if lengths is None else checked(call, lengths, steps + 1, may_be_negative=False)
    cell, given = _cell_and_inputs(call, kind, x, direction, name)
    zeros = full((x.shape[1], given.shape[-1] // {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]), 0, x.dtype)

    def step(number: Tensor, state: Tensors, iteration: str) -> tuple[Tensors, Tensors]:
        place = tensor(steps - 1) - number if is_backward else number
        new = getattr(cell, kind.lower())(given.index(0, place), state, name and f"{name}/{iteration}")
        if lengths is None:
            return new, new[:1]
        is_live = (lengths.astype("int64") > place).unsqueeze(1)
        return [where(is_live, *pair) for pair in zip(new, state, strict=True)], [where(is_live, new[0], 0)]

    state, [outputs] = loops.scan(call, steps, [zeros if y is None else y.index(0, direction) for y in initial], step)
    return [outputs.flip(0) if is_backward else outputs, *state]


@converts("LSTM GRU RNN", Runs.INT8)
@converts("DynamicQuantizeLSTM", Runs.INT8, MICROSOFT)
def _recurrent(call: OnnxCall) -> tuple[Tensor, ...]:
    call.read |= {"hidden_size", "output_sequence"}
    batch_first = call.get("layout", 0)
    x, *initial = (call.optional(position) for position in (0, 5, 6)[: 2 if call.op in ("GRU", "RNN") else 3])
    x, initial = (
        call[0].move_axis(batch_first, 0),
        [None if y is None else y.move_axis(batch_first, 0) for y in initial],
    )
    mode = call.choice("direction", "forward", "reverse", "bidirectional")
    are_backward = [False, True] if mode == "bidirectional" else [mode == "reverse"]
    outputs, *last = zip(*(_one_direction(call, x, initial, *pair) for pair in enumerate(are_backward)), strict=True)
    return stack(outputs, 1).move_axis(2, 0 if batch_first else 2), *(stack(states, batch_first) for states in last)
