"""The costs that the planner chooses by."""

import numpy as np

from relayq.compiler.cpu.costs import layer_cycles
from relayq.ir import ops
from tests import nets


def dense(rows, inputs, outputs):
    return ops.dense(nets.Net().input(rows, inputs), ops.const(np.ones((outputs, inputs)), "float32"))


def test_a_large_product_is_bound_by_its_micro_kernel():
    layer = dense(384, 1024, 1024)
    cycles = [layer_cycles(layer, precision, False, 1) for precision in ("int8", "int16", "float32")]
    at_the_peak = layer.macs / np.array([64, 32, 16])
    assert (at_the_peak < cycles).all()
    assert (cycles < 1.4 * at_the_peak).all()


def test_one_row_waits_for_its_weights_whatever_its_own_width():
    int8, int16, float32 = (layer_cycles(dense(1, 1024, 1024), x, False, 1) for x in ("int8", "int16", "float32"))
    assert int16 < 1.01 * int8 < float32 / 3


def test_a_range_at_run_time_beats_int16_only_with_many_outputs():
    def is_cheaper(layer):
        return layer_cycles(layer, "int8", True, 1) < layer_cycles(layer, "int16", False, 1)

    assert is_cheaper(dense(64, 256, 256))
    assert not is_cheaper(dense(4096, 256, 16))
