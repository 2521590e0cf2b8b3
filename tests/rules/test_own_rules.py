"""A user's rule, written with the public names only."""

import pytest

import relayq
from relayq import rules
from relayq.dialects import dialect
from relayq.ir import ops
from tests import nets


@pytest.fixture(autouse=True)
def restored_rules(monkeypatch):
    for table in (rules.registry.PARTITION, rules.registry.ANNOTATE, rules.registry.REALIZE):
        monkeypatch.setitem(table, "sort", None)
        del table["sort"]


@pytest.fixture
def sorting():
    net = nets.Net()
    return net.module(net.dense(dialect.call(lambda x: dialect.ops.sort(x, axis=1), [net.dense(net.input(4, 8))])))


def sorted_dtype(qmod):
    return next(node.dtype for node in dialect.read(qmod).nodes if node.op_name == "sort")


def annotate_as(kind):
    rules.register_annotate("sort")(lambda node, config: rules.Annotation([rules.Kind.INPUT], kind))


def test_an_unknown_op_stays_float_and_quantization_resumes(sorting):
    qmod = nets.quantized(sorting)
    assert (sorted_dtype(qmod), nets.float_layers(qmod)) == ("float32", [])
    assert [layer.reason for layer in relayq.report(qmod).layers] == ["", "sort has no rule", ""]


def test_a_rule_of_ones_own(sorting, calibrated):
    annotate_as(rules.Kind.ACTIVATION)

    @rules.register_realize("sort")
    def realize(node, operands, config):
        [x] = operands
        return rules.Wide.of(rules.rebuild(node, [x.centered()]), x.grid.scale)

    qmod = nets.quantized(sorting, calibrated)
    assert sorted_dtype(qmod) == "int32"
    assert nets.worst_db(relayq.build(sorting).run, relayq.build(qmod).run, nets.samples(sorting)) > 32
    rules.register_partition("sort")(lambda node, config: "it is Tuesday")
    assert "it is Tuesday" in str(relayq.report(nets.quantized(sorting, calibrated)))


@pytest.mark.parametrize(
    ("realize", "message"),
    [
        (lambda x: x.data, "must return a Narrow"),
        (lambda x: x.with_data(ops.reshape(x.data, (-1,))), "returned shape"),
        (lambda x: x.with_data(ops.cast(ops.multiply(x.centered(), 3), "int8")), "without a requantize"),
    ],
)
def test_the_verifier_names_a_faulty_rule(sorting, realize, message):
    annotate_as(rules.Kind.INPUT)
    rules.register_realize("sort")(lambda node, operands, config: realize(*operands))
    with pytest.raises(relayq.VerificationError, match=f"rule of sort.*{message}"):
        nets.quantized(sorting)
