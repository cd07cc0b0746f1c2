"""The processor cores that this process may use, and the NUMA nodes that they are in.

Linux tells both in /sys. A core counts once, however many hardware threads it has, since those
share its multipliers.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/")


@dataclass(frozen=True, slots=True)
class Core:
    node: int
    cpus: frozenset[int]
    """The system's numbers for those of its hardware threads that this process may use."""


def usable_cores(root: Path = _ROOT) -> int:
    """How many physical cores the affinity mask and the cgroups' quotas allow this process."""
    if not (cores := len(physical_cores(root))):
        import psutil

        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return max(1, min([cores, *map(math.ceil, _quotas(root))]))


def physical_cores(root: Path = _ROOT) -> list[Core]:
    """The cores in the affinity mask, in order of node. Empty on a system with no such mask."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    system = root / "sys/devices/system"
    node_of = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in _cpu_list(folder / "cpulist")
    }
    cores, left = [], {*allowed}
    for cpu in sorted(allowed):
        if cpu in left:
            siblings = _cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
            cores.append(Core(node_of.get(cpu, 0), frozenset({cpu, *siblings} & left)))
            left -= cores[-1].cpus
    return sorted(cores, key=lambda core: core.node)


def read_system_file(path: Path) -> str:
    """Its text, or nothing on a system that lacks it."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _cpu_list(path: Path) -> Iterator[int]:
    """The numbers in a file such as "0-3,8"."""
    for part in read_system_file(path).replace(",", " ").split():
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of each cgroup that this process is in and of those above it."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            fields = " ".join(read_system_file(folder / name) for name in files).split()
            if len(fields) == 2 and fields[0].isdigit():  # No limit reads "max" or "-1".
                yield int(fields[0]) / int(fields[1])
