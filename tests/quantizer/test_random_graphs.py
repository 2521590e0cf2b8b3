"""Any graph quantizes, passes the verifier, stays close to float, and means the same on every engine."""

import pytest

import relayq
from tests import nets
from tests.random_graphs import random_module

OPTIONS = [
    {},
    {},
    {"quantize_attention": True},
    {"dtype_input": "uint8"},
    {"store_lowbit_output": True},
    {"integer_only": True},
    {"rounding": "TONEAREST"},
    {"do_simulation": True},
    {"partition_conversions": "enabled"},
    {"token_ranges": False, "weight_scale": "max"},
    {"nbit_input": 12, "dtype_input": "int16", "nbit_activation": 64, "dtype_activation": "int64"},
]


def check(mod, qmod, feeds, through_tvm):
    in_numpy = nets.in_numpy(qmod)
    assert nets.worst_db(nets.in_numpy(mod), in_numpy, feeds) > 20
    # Float ops may differ in their last bit, which can move a later rounding by one step.
    assert nets.worst_db(in_numpy, nets.built(qmod).run, feeds) > 40
    if through_tvm:
        assert nets.worst_db(in_numpy, nets.in_tvm(qmod), feeds) > 40


def test_calibrated(graph_seed):
    mod, options = random_module(graph_seed), OPTIONS[graph_seed % len(OPTIONS)]
    if "integer_only" in options:
        # A square root, and a maximum with an array of constants, have no rule.
        layers = relayq.report(nets.quantized(mod, calibrated=False)).layers
        options = {**options, "skip_layers": [x.name for x in layers if x.reason and x.op in ("sqrt", "maximum")]}
    check(mod, nets.quantized(mod, **options), nets.samples(mod, 4), graph_seed % 4 == 0)


@pytest.mark.slow
def test_no_dataset(graph_seed):
    mod = random_module(graph_seed)
    qmod = nets.quantized(mod, calibrated=False, quantize_attention=graph_seed % 2)
    assert graph_seed % 2 == 0 or not nets.float_layers(qmod)
    check(mod, qmod, nets.samples(mod, 4), graph_seed % 4 == 1)


def test_float_build(graph_seed):
    mod = random_module(graph_seed)
    assert nets.worst_db(nets.in_numpy(mod), nets.built(mod).run, nets.samples(mod, 2)) > 100
