"""Random graphs of shape ops, and an interpreter that runs their plans in a real arena, with no compiler."""

import math

import numpy as np

from relayq.compiler.schedule import calls
from relayq.compiler.schedule.memory import plan_arena
from relayq.ir import Graph, ops


def elements(view, memory):
    """`view` as an array on `memory`, the bytes of its storage. NumPy refuses one that reaches outside."""
    strides = [stride * np.dtype(view.dtype).itemsize for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, memory, view.byte_offset, strides)


def random_shape_op(x, rng):
    """One that a view can express. A reshape only may be."""
    match rng.integers(5):
        case 0:
            return ops.transpose(x, rng.permutation(x.rank).tolist())
        case 1:
            starts, steps = rng.integers(0, x.dims).tolist(), rng.choice([1, 1, 2, -1], x.rank).tolist()
            return ops.strided_slice(x, [range(n)[a::b] for n, a, b in zip(x.dims, starts, steps, strict=True)])
        case 2:
            return ops.broadcast_to(x, [*[2] * (x.rank < 3), *(3 if n == 1 else n for n in x.dims)])
    shape = []
    for _ in range(rng.integers(0, 4)):
        left = x.size // math.prod(shape)
        shape.append(int(rng.choice([n for n in range(1, left + 1) if left % n == 0])))
    return ops.reshape(x, [*shape, -1])


def _random_op(x, earlier, rng):
    axis, other = int(rng.integers(x.rank)), rng.choice([y for y in earlier if y.dims == x.dims])
    match rng.integers(10):
        case 0:
            return ops.pad(x, rng.integers(0, 2, (x.rank, 2)).tolist(), 9)
        case 1:
            return ops.concatenate([x, other], axis)
        case 2:
            return ops.subtract(x, ops.reduce([ops.Max, ops.Sum][rng.integers(2)], other, [axis]))
        case 3:
            return ops.dense(x, ops.const(rng.integers(-3, 4, (x.dims[-1], x.dims[-1])), "int32"))
        case 4:
            return ops.take(x, rng.integers(0, x.dims[axis], 3), axis)
        case 5:
            return ops.add(ops.multiply(x, 3), other)
        case 6:
            return ops.cast(ops.cast(x, "int8"), "int32")
    return random_shape_op(x, rng)


def random_graph(seed):
    """And a feed. Its integers make every order of evaluation exact."""
    rng = np.random.default_rng(seed)
    nodes = [ops.var("x", (2, 3, 4), "int32")]
    for _ in range(14):
        nodes.append(_random_op(rng.choice([x for x in nodes if x.size < 200][-3:]), nodes, rng))
    graph = Graph.of(nodes[:1], [nodes[-1], *rng.choice(nodes, 2)])
    return graph, {"x": rng.integers(-9, 10, (2, 3, 4), "int32")}


def _touched(step, views):
    match step:
        case calls.Compute(kernel):
            return [views[node] for node in (kernel.result, *kernel.reads)]
        case calls.Copy(source, target):
            return [source, target]
    return step.targets


def run(plan, feed):
    uses = [[view.storage for view in _touched(step, plan.views)] for step in plan.calls]
    size, offsets = plan_arena(uses)
    arena = np.full(size, 0x55, "uint8")
    memory = {storage: arena[offset : offset + storage.size] for storage, offset in offsets.items()}

    def at(view):
        storage = view.storage
        if storage not in memory:
            is_constant = storage.constant is not None
            memory[storage] = storage.constant.tobytes() if is_constant else np.full(storage.size, 0x55, "uint8")
        return elements(view, memory[storage])

    def computed(node, kernel):
        if node not in kernel.inlined and node is not kernel.anchor:
            assert node in kernel.reads
            return at(plan.views[node])
        return node.evaluate([computed(source, kernel) for source in node.inputs])

    for x in plan.inputs:
        at(plan.views[x])[...] = feed[x.name]
    for step in plan.calls:
        match step:
            case calls.Compute(kernel):
                at(plan.views[kernel.result])[...] = computed(kernel.result, kernel)
            case calls.Copy(source, target):
                at(target)[...] = at(source)
            case calls.Fill(value, targets):
                for target in targets:
                    at(target)[...] = value
    return [at(plan.views[x]) for x in plan.outputs]
