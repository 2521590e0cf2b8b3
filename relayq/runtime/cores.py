"""How many threads this process can keep busy."""

from __future__ import annotations

import os
from pathlib import Path


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """A core's second thread shares its vector units, so it would add little."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {cpu: Path(topology.format(cpu)) for cpu in usable_cpus()}
    return len({file.read_text() if file.exists() else cpu for cpu, file in files.items()})
