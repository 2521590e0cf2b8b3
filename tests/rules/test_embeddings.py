"""Embedding tables take 8 bits, with a scale for each row."""

import numpy as np
import pytest

import relayq
from relayq.dialects import dialect
from relayq.ir import Symbol, ops
from tests import nets

pytestmark = pytest.mark.relax_is_enough


def with_table(table):
    net = nets.Net()
    rows = nets.look_up(ops.const(table, "float32"), net.input(Symbol("batch"), 7, dtype="int64")).named("words")
    return net.module(rows, net.dense(rows))


def largest_constant(mod):
    return max((x for x in dialect.read(mod).nodes if x.is_const), key=lambda x: x.size)


@pytest.mark.parametrize("options", [{}, {"token_ranges": False}], ids=str)
def test_every_row_keeps_its_precision(options):
    table = np.random.default_rng(0).standard_normal((600, 64)) * np.logspace(-3, 3, 600)[:, None]
    table[5] = 0
    qmod, ids = nets.quantized(with_table(table), **options), np.array([[0, 5, 599, 300, 7, 7, 1]])
    assert largest_constant(qmod).dtype == "int8"
    [rows], _ = (model := nets.built(qmod)).run(ids)
    assert (np.abs(rows - table[ids[0]]) <= np.abs(table[ids[0]]).max(1, keepdims=True) / 253).all()
    with pytest.raises(relayq.QuantizationError, match="600 entries"):
        model.run(ids + 1)


def test_a_table_that_would_lose_much_stays_float():
    table = np.random.default_rng(0).standard_normal((64, 4096))
    table[:, 0] = 100
    qmod = nets.quantized(with_table(table), calibrated=False)
    assert "outliers" in relayq.report(qmod)["words"].reason
    assert any(x.is_const and x.is_float and x.shape == table.shape for x in dialect.read(qmod).nodes)
