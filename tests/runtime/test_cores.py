import pytest

import relayq
from relayq.runtime import cores

pytestmark = pytest.mark.relax_is_enough

V1 = "31 20 0:27 {root} {folder}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct"
V2 = "30 20 0:26 {root} {folder} rw - cgroup2 cgroup2 rw"


def v1(group, quota):
    files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}
    return {f"cpu,cpuacct/{group}/{name}": text for name, text in files.items()}


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(cores, "usable_cpus", lambda: list(range(32)))
    monkeypatch.setattr(cores, "physical_cores", lambda: 16)
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("groups", "mount", "root", "files", "expected"),
    [
        ("0::/", V2, "/", {"cpu.max": "max 100000"}, 16),
        ("0::/", V2, "/", {"cpu.max": "125000 50000"}, 2),
        ("0::/", V2, "/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", V2, "/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/pod/app", V2, "/", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("0::/pod/app", V2, "/", {"other/cpu.max": "100000 100000", "pod/app/cpu.max": "800000 100000"}, 8),
        ("5:cpuset:/x\n4:cpu,cpuacct:/a/b\n0::/", V1, "/", v1("a", 400000) | v1("a/b", -1) | v1("x", 1000), 4),
        ("4:cpu,cpuacct:/box/1/job", V1, "/box/1", v1("", 600000) | v1("job", 500000), 5),
        ("4:cpu,cpuacct:/", V1, "/", v1("", -1), 16),
    ],
)
def test_quotas(groups, mount, root, files, expected, tmp_path):
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "mountinfo").write_text(mount.format(root=root, folder=tmp_path / "groups") + "\n")
    for name, text in files.items():
        (path := tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert cores.default_threads() == expected


@pytest.mark.parametrize(
    ("tvm", "openmp", "expected"),
    [("3", "5", 3), ("", "5", 5), ("0", " 4,2", 4), ("", "", 16), ("24", "", 24), ("100", "", 32)],
)
def test_variables(tvm, openmp, expected, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", tvm)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert cores.default_threads() == expected


@pytest.mark.parametrize("junk", ["many", "-2", "1.5"])
def test_a_variable_that_is_no_count_is_named(junk, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", junk)
    with pytest.warns(relayq.RelayqWarning, match=f"OMP_NUM_THREADS is '{junk}'"):
        assert cores.default_threads() == 16
