"""An accelerator's rules and patterns find 8-bit layers, and what they leave is still exact."""

import pytest

import relayq
from relayq.compat import HAS_RELAY, tvm
from tests import nets
from tests.compiler.lowering.test_tvms_own_build import TARGETS, assert_right, operators
from tests.tvm_scripts import Script

relay_only = pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")


def operand_dtypes(function):
    """Of each of its layers."""
    found = []

    def visit(expr):
        if getattr(getattr(expr, "op", None), "name", "").endswith(("conv2d", "dense", "matmul")):
            found.append(tuple(str((x.checked_type if HAS_RELAY else x.ty).dtype) for x in expr.args))

    (tvm.relay if HAS_RELAY else tvm.relax).analysis.post_order_visit(function, visit)
    return found


def reads_bytes(call):
    return all(x.checked_type.dtype == "int8" for x in call.args)


def partitioned(mod, name, *first):
    passes = tvm.relay.transform
    return tvm.transform.Sequential([*first, passes.AnnotateTarget(name), passes.PartitionGraph()])(mod)


def offloaded(mod):
    return [function for function in mod.functions.values() if "Compiler" in (function.attrs or ())]


@relay_only
@pytest.mark.parametrize("folds_first", [False, True])
def test_a_rule_for_8_bit_convolutions(qmod, folds_first):
    tvm.ir.register_op_attr("nn.conv2d", f"target.{(name := f'by_rule{folds_first:d}')}", reads_bytes)
    parted = partitioned(qmod, name, *[tvm.relay.transform.FoldConstant()] * folds_first)
    assert [operand_dtypes(function) for function in offloaded(parted)] == [[("int8", "int8")]] * 3
    assert operand_dtypes(parted["main"]) == [("int16", "int16")]
    assert set(operand_dtypes(qmod["main"])) == {("int16", "int16")}


@relay_only
def test_after_a_change_of_layout(qmod):
    with tvm.transform.PassContext(3):
        changed = tvm.relay.transform.ConvertLayout({"nn.conv2d": ["NHWC", "default"]})(qmod)
    assert operand_dtypes(relayq.narrow_operands(changed)["main"]) == [("int8", "int8")] * 4
    assert set(nets.layer_dtypes(changed).values()) == {"int8"}


@relay_only
def test_a_pattern_runs_beside_relayqs_kernels(qmod):
    relay, patterns = tvm.relay, tvm.relay.dataflow_pattern
    dense = patterns.is_op("nn.dense")(patterns.wildcard().has_dtype("int8"), patterns.is_constant())
    parted = partitioned(qmod, "by_pattern", relay.transform.MergeComposite([("by_pattern.dense", dense)]))
    assert [operand_dtypes(function) for function in offloaded(parted)] == [[("int8", "int8")]]

    def generate(function):
        """The accelerator, which is TVM's plain code for a product."""
        [data], found = function.params, []
        relay.analysis.post_order_visit(function, lambda x: isinstance(x, relay.Constant) and found.append(x.data))
        x = tvm.te.placeholder(data.checked_type.shape, "int8")
        y = tvm.topi.nn.dense(x, tvm.topi.utils.const_matrix(found[0].numpy()), out_dtype="int32")
        return tvm.build(tvm.te.create_schedule(y.op), [x, y], "llvm", name=str(function.attrs["global_symbol"]))

    tvm.register_func("relay.ext.by_pattern", generate)
    script = Script(parted)
    assert operators(script)
    assert "by_pattern" in script.calls
    assert_right(qmod, script)


@relay_only
def test_other_modules_are_partitioned_as_they_are():
    relay = tvm.relay
    x, weights = (relay.cast(relay.var(name, shape=(4, 4), dtype="int8"), "int16") for name in "xw")
    tvm.ir.register_op_attr("nn.dense", "target.for_others", reads_bytes)
    assert not offloaded(partitioned(tvm.IRModule.from_expr(relay.nn.dense(x, weights)), "for_others"))


def test_narrow_operands(qmod):
    narrow = relayq.narrow_operands(qmod)
    assert operand_dtypes(narrow["main"]) == [("int8", "int8")] * 4
    assert relayq.report(narrow) == relayq.report(qmod)
    script = Script(narrow)
    assert len(operators(script)) == 1
    assert_right(qmod, script)


@pytest.mark.slow
@relay_only
def test_narrow_operands_stay_exact_on_tvms_kernels_for_x86(qmod):
    with tvm.transform.PassContext(3, disabled_pass=["relayq.Lower"]):
        optimized, _ = tvm.relay.optimize(relayq.narrow_operands(qmod), tvm.target.Target(TARGETS["haswell"][0]))
    assert "uint8" not in optimized.astext(False)
    assert "int16" in optimized.astext(False)


@pytest.mark.skipif(HAS_RELAY, reason="needs Relax")
def test_relaxs_patterns(qmod):
    from tvm.relax import dpl

    conv = dpl.is_op("relax.nn.conv2d")(dpl.wildcard().has_dtype("int8"), dpl.wildcard())
    parted = tvm.relax.transform.FuseOpsByPattern([("npu.conv2d", conv)], annotate_codegen=True)(qmod)
    assert sum("Codegen" in function.attrs for function in parted.functions.values()) == 3
    lowered = relayq.lower(parted)
    assert sum("Codegen" in function.attrs for function in lowered.functions.values()) == 3
    assert not operand_dtypes(lowered["main"])
    fused = tvm.relax.transform.FuseOpsByPattern([("npu.conv2d", conv)])(qmod)
    assert nets.worst_db(nets.in_numpy(qmod), Script(fused).run, nets.samples(qmod, 1)) > 60
