"""Finds how many threads this process can keep busy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..errors import warn_once

_PROCESS = Path("/proc/self")


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """Count physical cores. A core's second thread shares its vector units, so it would add little."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {cpu: Path(topology.format(cpu)) for cpu in usable_cpus()}
    return len({file.read_text() if file.exists() else cpu for cpu, file in files.items()})


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []


def _cgroup_folders() -> Iterator[Path]:
    """Yield the folders of this process's control groups, and of their ancestors, whose quotas bind it too."""
    groups = {}
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(_PROCESS / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        if group := groups.get(filesystem.partition(" ")[0]):
            # A container may have only its own part of the tree mounted.
            root, folder = mount.split()[3:5]
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder, level) for level in (below, *below.parents))


def _quotas() -> Iterator[int]:
    """Yield the CPU quotas in whole cores, since threads that use one up are all stopped for its period."""
    for folder in _cgroup_folders():
        lines = [
            line for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for line in _lines(folder / name)
        ]
        # With no quota, there are no files, or they say "max" or -1.
        with contextlib.suppress(ValueError):
            quota, period = map(int, " ".join(lines).split())
            if quota > 0:
                yield max(1, quota // period)


def usable_cores() -> int:
    return min([physical_cores(), *_quotas()])


def default_threads() -> int:
    """Return what TVM's variable or else OpenMP's asks for, or else one for each usable core."""
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        # OpenMP takes a list, with a count for each depth of nesting.
        count = os.environ.get(name, "").partition(",")[0].strip()
        if count.isdecimal() and int(count):
            return min(int(count), len(usable_cpus()))
        if count not in ("", "0"):
            warn_once(f"{name} is {os.environ[name]!r}, which is not a number of threads, so it is ignored.")
    return usable_cores()
