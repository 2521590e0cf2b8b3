"""A cost model chooses the form and the blocking of Winograd's convolution, or leaves a layer to the direct kernel."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from .....ir import Dim, Node, Shape, dims, ops
from .....ir.dims import ceil_div
from ... import inner_products
from ...isa import MatmulKernel
from ...machine import Machine
from .forms import FORMS, Form, largest_result

VECTORS = 2  # Each row has so many vectors of accumulators.
# It must take under this fraction of the direct kernel's time, since its larger weights crowd other layers' out.
_WORTHWHILE = 0.8
_CYCLES_PER_POINT = 2.5  # It takes these to transform one vector.
_TRADED_BYTES_PER_CYCLE = 8  # Cores pass each other their data at this rate.
# Weights are transformed for so many input channels at a time, which stay in the first-level cache.
CHUNK = 64
_CYCLES_PER_WEIGHT = 1.9  # It takes these to transform one vector of weights for one point.
_RELOADING = 0.1  # Reloading the accumulators for each chunk adds this fraction to the products' time.


@dataclass(frozen=True)
class Schedule:
    form: Form
    rows: int  # The accumulators of so many rows are in registers together.
    groups: int  # A tile has so many groups of those, which are transformed together.
    parts: int  # The output channels are split into these, to give each thread work.
    transforms_weights: bool = False  # If so, each tile does that as it runs, and far fewer bytes are fetched.


def planes_of(node: Node) -> int:
    return np.dtype(node.inputs[0].dtype).itemsize


def patch_counts(shape: Shape, form: Form) -> list[Dim]:
    return [shape[0], *(ceil_div(extent, form.outputs) for extent in shape[1:3])]


def _usual_shape(node: Node) -> tuple[int, ...]:
    """A dynamic batch is taken to be of one image."""
    return dims.estimate(node.shape[0], 1) or 1, *(max(dims.estimate(dim), 1) for dim in node.shape[1:])


def _direct_cycles(node: Node, machine: Machine) -> float:
    """Return what the direct kernel takes for one position, one input channel and one output channel."""
    return 9 / machine.micro_kernel(MatmulKernel, node.inputs[0].dtype, "int8").products_per_cycle


def _bytes_of_a_window(schedule: Schedule) -> int:
    return 9 if schedule.transforms_weights else 2 * schedule.form.points**2


def _cycles_of_a_product(machine: Machine, rows: int) -> float:
    """Return what one vector of accumulators takes for a pair of input channels."""
    assert machine.int16_kernel
    saving = inner_products.TIME_TAKEN if machine.has_spare_adders else 1
    return machine.int16_kernel.cycles * saving * (1 + 0.6 / rows)


def choose_schedule(node: ops.Layer, machine: Machine) -> Schedule | None:
    """Return None where the direct kernel is faster, or the only one."""
    weights, block, micro = node.inputs[1], VECTORS * machine.lanes, machine.int16_kernel
    is_quantized = node.multiplies_bytes or node.multiplies_int16
    if not (micro and isinstance(node, ops.Conv) and is_quantized and node.taps == (3, 3)):
        return None
    (outputs, inputs), shape, planes = weights.dims[:2], _usual_shape(node), planes_of(node)
    size = math.prod(shape)
    if {*node.strides, *node.dilation, node.groups} != {1} or min(outputs, inputs) < block or inputs % 2:
        return None

    largest, data_size = largest_result(weights.value, node.inputs[0].dtype), math.prod(_usual_shape(node.inputs[0]))
    all_rows = {form: planes * dims.estimate(dims.product(patch_counts(shape, form))) for form in FORMS}
    cycles_of_a_product = functools.cache(functools.partial(_cycles_of_a_product, machine))
    far_bytes_per_cycle = machine.far_bytes_per_cycle

    def cycles(schedule: Schedule) -> float:
        points, rows = schedule.form.points**2, schedule.rows * schedule.groups
        blocks = ceil_div(ceil_div(outputs, block), schedule.parts)
        multiplying = blocks * rows * VECTORS * inputs / 2 * cycles_of_a_product(schedule.rows)
        transforming = rows * (inputs / block + blocks * VECTORS) * _CYCLES_PER_POINT
        tasks = ceil_div(all_rows[schedule.form], rows) * schedule.parts
        turns, weight_bytes = ceil_div(tasks, machine.threads), blocks * block * inputs * _bytes_of_a_window(schedule)
        if schedule.transforms_weights:
            transforming += blocks * VECTORS * inputs / 2 * _CYCLES_PER_WEIGHT + _RELOADING * multiplying
        fetches = 1 if weight_bytes + points * rows * inputs * 2 < machine.cache_bytes else (1 + turns) / 2
        # Threads that divide the channels trade their pixels, there and back.
        traded_bytes = 2 * planes * (data_size + size) * (schedule.parts > 1)
        moving = fetches * weight_bytes / far_bytes_per_cycle + traded_bytes / _TRADED_BYTES_PER_CYCLE
        return turns * points * (multiplying + transforming) + moving

    candidates = [
        Schedule(form, rows, groups, parts, transforms_weights)
        for form in FORMS
        if min(shape[1:3]) >= form.outputs and form.holds(largest)
        for rows, groups, parts in itertools.product(
            range(4, 9 if machine.registers > 16 else 7, planes), range(1, 13), {1, machine.threads}
        )
        for transforms_weights in ([False] if inputs % CHUNK else [False, True])
        if form.points**2 * rows * groups * (inputs * 2 + block * 4) <= machine.cache_bytes
    ]
    direct = size * inputs * _direct_cycles(node, machine) / machine.threads
    best = min(candidates, key=cycles, default=None)
    return best if best and cycles(best) < _WORTHWHILE * direct else None


def pays_off(node: ops.Layer, schedule: Schedule, machine: Machine) -> Dim:
    """Return 1 at the sizes where it beats the direct kernel, and 0 where an image is too small for its weights."""
    points, (outputs, inputs) = schedule.form.points**2, node.inputs[1].dims[:2]
    pairs = outputs * inputs // machine.threads
    per_patch = planes_of(node) * points * pairs / machine.lanes / 2 * _cycles_of_a_product(machine, schedule.rows)
    per_position = pairs * _direct_cycles(node, machine)
    per_patch *= 1 + _RELOADING * schedule.transforms_weights
    for_weights = (_bytes_of_a_window(schedule) - 9) * pairs // machine.far_bytes_per_cycle
    for_weights += round(schedule.transforms_weights * points * pairs / machine.lanes / 2 * _CYCLES_PER_WEIGHT)
    patches, positions = dims.product(patch_counts(node.shape, schedule.form)), dims.product(node.shape[:-1])
    return dims.one_if_less(patches * round(per_patch) + for_weights, positions * round(_WORTHWHILE * per_position))
