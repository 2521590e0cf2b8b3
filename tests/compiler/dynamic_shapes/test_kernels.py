"""One build matches the reference, bit for bit, at every size."""

import pytest

from relayq.ir import ops
from tests import nets
from tests.dynamic_cases import CASES, A, Case, case, edge_sizes, module_of


@pytest.mark.slow
@pytest.mark.relax_is_enough
@pytest.mark.parametrize("name", CASES)
def test_sizes_at_every_edge(name):
    model = nets.built(case(name).mod, threads=3)
    case(name).check(model.run, edge_sizes())


@pytest.mark.relax_is_enough
def test_any_number_of_threads():
    case("layers").check(nets.built(case("layers").mod).run, [(1, 1, 2), (2, 37, 41)])


def test_a_dynamic_batch_alone():
    own = Case(*module_of(lambda net: [net.sums(net.input(A, 34, 9, 6, dtype="int8"), 34, 3, 3, padding=[1])]))
    own.check(nets.built(own.mod, threads=2).run, [(0,), (1,), (2,), (17,)])


def test_a_long_epilogue_serves_every_height_of_a_tile():
    def layer(net):
        x = ops.dense(net.input(A, 24, dtype="int8"), net.weights(70, 24), "int32")
        for step in range(11):
            x = ops.binary(ops.Maximum, ops.multiply(x, 3), step - 50)
        return [x]

    own = Case(*module_of(layer))
    own.check(nets.built(own.mod, threads=2).run, [(rows,) for rows in (*range(18), 301)])
