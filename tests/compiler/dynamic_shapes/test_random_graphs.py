"""Random graphs of open shapes, on integers, which make every order of evaluation exact."""

import numpy as np

from relayq.dialects.resizing import repeat, slice_between
from relayq.dialects.tensor import concatenate, of, positions, tensor, where
from relayq.ir import composites, dims, ops
from tests import nets
from tests.dynamic_cases import EDGES, A, B, Case, module_of


def _random_op(x, earlier, rng):
    axis, other = int(rng.integers(x.rank)), rng.choice([y for y in earlier if y.shape == x.shape])
    channels = x.shape[1] if x.rank > 2 else None
    match rng.integers(14):
        case 0:
            return x.pad(rng.integers(0, 2, (x.rank, 2)).tolist(), 9)
        case 1:
            return concatenate([x, other], axis)
        case 2:
            return x - other.reduce([ops.Max, ops.Sum][rng.integers(2)], [rng.choice([axis, -1])])
        case 3 if isinstance(x.shape[-1], int):
            return x.matmul(tensor(rng.integers(-3, 4, (x.shape[-1], 9)), "int32"), "")
        case 4 if x.rank > 1:
            return (x.astype("int8").astype("int32").matmul(other.clip(-9, 9).swapped(), "")).clip(-999, 999)
        case 5:
            return where(positions(x, axis) < x.shape[-1], x * 3, other)
        case 6:
            start, end = [(1, 2**62), (0, -1), (-3, 2**62)][rng.integers(3)]
            is_open = not isinstance(x.shape[axis], int)
            return (
                slice_between(x, axis, tensor(start), tensor(end), int(rng.integers(1, 3))) if is_open else x.flip(axis)
            )
        case 7 if axis:
            return x.reshape(*x.shape[: axis - 1], x.shape[axis - 1] * x.shape[axis], *x.shape[axis + 1 :])
        case 8 if x.rank < 4:
            return x.unsqueeze(axis).broadcast_to(x.with_length(axis, rng.choice([2, A]), x.shape[axis]))
        case 9:
            return repeat(x, axis, 2)
        case 10 if isinstance(channels, int):
            weights = ops.const(rng.integers(-3, 4, (5, channels, *[3] * (x.rank - 2))), "int8")
            return of(ops.conv(x.astype("int8").node, weights, [int(rng.integers(1, 3))], [1], dtype="int32"))
        case 11 if x.rank > 2:
            return of(composites.pool("max", x.node, [3] * (x.rank - 2), padding=[1]))
    return x.transpose(*rng.permutation(x.rank).tolist())


def test_one_build_matches_the_reference(graph_seed):
    rng = np.random.default_rng(graph_seed)

    def outputs(net):
        values = [of(net.input(A, 8, B, dtype="int8")).astype("int32")]
        for _ in range(7):
            small = [x for x in values if dims.estimate(x.size, 17) < 50_000]
            values.append(_random_op(rng.choice(small[-2:]), values, rng))
        return [values[-1].node, rng.choice(values).node]

    case = Case(*module_of(outputs))
    case.check(nets.built(case.mod, threads=2).run, [(1, 1), (0, 3), (2, 0), *rng.choice(EDGES[:15], (5, 2)).tolist()])
