"""A build with a tuner's results gets the kernels that were tuned. No test measures: records are made directly."""

import numpy as np
import pytest

import relayq
from relayq.compat import HAS_RELAY, tvm
from relayq.ir import ops
from tests import nets
from tests.compiler.lowering.test_tvms_own_build import assert_right, operators, two_results
from tests.tvm_scripts import Schedule, Script, meta_schedule

pytestmark = pytest.mark.filterwarnings("ignore:A build with these tuning results")
relay_only = pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")
relax_only = pytest.mark.skipif(HAS_RELAY, reason="needs Relax")
TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 2})


@pytest.fixture(scope="module")
def small():
    net = nets.Net()
    stem = nets.relu(net.conv(net.input(1, 4, 6, 6), 8))
    pooled = ops.reduce(ops.Mean, ops.add(net.conv(stem, 8, 1), stem), [2, 3], keepdims=False)
    return nets.quantized(net.module(net.dense(pooled, 4), stem))


def autotvm_records(mod, count=1):
    tasks = tvm.autotvm.task.extract_from_program(mod, {}, TARGET, ops=[tvm.relay.op.get("nn.conv2d")])
    result = tvm.autotvm.MeasureResult((1e-3,), 0, 1, 1)
    configs = ((task, task.config_space.get(len(task.config_space) - 1 - n)) for task in tasks for n in range(count))
    return [(tvm.autotvm.MeasureInput(TARGET, task, config), result) for task, config in configs]


@pytest.mark.slow
@relay_only
def test_autotvm(small):
    relayq.errors.warn_once.cache_clear()
    with pytest.warns(relayq.RelayqWarning, match="need no tuning"):
        records = autotvm_records(small)
    with tvm.autotvm.apply_history_best(records):
        script = Script(small, TARGET)
    assert not operators(script)
    # The last configuration of each task takes all the channels in one block.
    assert '"NCHW8c"' in script.calls
    assert_right(small, script)


@relay_only
def test_a_log_of_other_layers_changes_nothing(small, mod):
    with tvm.autotvm.apply_history_best(autotvm_records(mod)):
        assert operators(Script(small, TARGET))


@pytest.mark.slow
@relay_only
def test_autotvms_graph_tuner(small, tmp_path):
    from tvm.autotvm.graph_tuner import DPTuner

    conv, records, log = tvm.relay.op.get("nn.conv2d"), autotvm_records(small), str(tmp_path / "best.log")
    tuner = DPTuner(small["main"], {"x": (1, 4, 6, 6)}, records, [conv], TARGET, log_file=str(tmp_path / "log"))
    tuner.benchmark_layout_transform(min_exec_num=1)
    tuner.run()
    tuner.write_opt_sch2record_file(log)
    with tvm.autotvm.apply_graph_best(log):
        script = Script(small, TARGET)
    assert not operators(script)
    assert '"NCHW8c"' in script.calls
    assert_right(small, script)


def with_the_auto_scheduler(mod, records):
    options = {"relay.backend.use_auto_scheduler": True}
    with tvm.auto_scheduler.ApplyHistoryBest(records):
        return Script(mod, TARGET, config=options)


@pytest.mark.slow
@relay_only
def test_the_auto_scheduler(caplog):
    # With a record for a dense layer, TVM 0.19 fails to rewrite its layout, in a float model too.
    scheduler, small = tvm.auto_scheduler, two_results()
    tasks, _ = scheduler.extract_tasks(small, {}, TARGET)
    result = scheduler.MeasureResult([1e-3], 0, "", 1, 1)
    options = {"sample_init_min_population": 1, "evolutionary_search_population": 4}
    policies = (scheduler.SketchPolicy(task, params=options, seed=1, verbose=0) for task in tasks)
    states = (policy.sample_initial_population()[0] for policy in policies)
    records = [(scheduler.MeasureInput(*pair), result) for pair in zip(tasks, states, strict=True)]
    script = with_the_auto_scheduler(small, records)
    assert len(tasks) == 2
    assert "Cannot find tuned schedules" not in caplog.text
    assert not operators(script)
    assert_right(small, script)


def meta_schedule_database(tasks):
    """Each task has a schedule that only annotates it."""
    database = meta_schedule.database.MemoryDatabase()
    for task in tasks:
        schedule = Schedule(task.dispatched[0])
        root = schedule.get_block("root") if HAS_RELAY else schedule.get_sblock("root")
        schedule.annotate(root, "tuned_by_the_test", 1)
        workload = database.commit_workload(task.dispatched[0])
        database.commit_tuning_record(meta_schedule.database.TuningRecord(schedule.trace, workload, [1e-3], TARGET))
    return database


@pytest.mark.slow
@relay_only
def test_meta_schedule_on_relay(small):
    from tvm.meta_schedule import relay_integration

    tasks = relay_integration.extract_tasks(small, TARGET, {})
    assert sum("conv2d" in task.task_name or "dense" in task.task_name for task in tasks) == 3
    # At this level of dispatch, a function that the database lacks is an error.
    options = {"relay.backend.use_meta_schedule": True, "relay.backend.use_meta_schedule_dispatch": 4}
    with meta_schedule_database(tasks):
        script = Script(small, TARGET, config=options)
    assert not operators(script)
    assert_right(small, script)


@relay_only
@pytest.mark.parametrize("tuner", ["auto_scheduler", "meta_schedule"])
@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_a_lowered_module_keeps_its_kernels_under_a_tuner(small, tuner, executor):
    with meta_schedule_database([]):
        script = Script(relayq.lower(small), TARGET, executor, config={f"relay.backend.use_{tuner}": True})
    assert operators(script)
    assert_right(small, script)


@pytest.mark.slow
@relax_only
def test_meta_schedule_on_relax(small):
    with TARGET:
        legalized = tvm.relax.get_pipeline("zero")(small)
    tasks = meta_schedule.relax_integration.extract_tasks(legalized, TARGET)
    assert sum("conv2d" in task.task_name or "matmul" in task.task_name for task in tasks) == 3
    with TARGET, meta_schedule_database(tasks):
        tuned = [tvm.relax.transform.MetaScheduleApplyDatabase()(legalized), tvm.relax.get_pipeline("zero")(small)]
    for mod in tuned:
        assert mod.script().count("tuned_by_the_test") >= len(tasks)
        script = Script(mod, TARGET)
        assert not operators(script)
        assert_right(small, script)


@relax_only
def test_the_static_shape_tuning_pipeline(small, tmp_path):
    tuned = tvm.relax.get_pipeline("static_shape_tuning", total_trials=0, target=TARGET, work_dir=str(tmp_path))(small)
    script, [feed] = Script(tuned, TARGET), nets.samples(small, 1)
    assert not operators(script)
    np.testing.assert_allclose(script.run(feed)[0], nets.in_numpy(small)(feed)[0], atol=1e-4)
