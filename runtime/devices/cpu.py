"""The host's processor as a device."""

import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from startile.kernels.codegen import target
from startile.kernels.codegen.target import host
from startile.runtime.devices.device import Device

# Nominal figures. They size tasks and make first guesses, so they must not depend on timings.
_CYCLES_PER_SECOND = 2.5e9
_BYTES_PER_SECOND = 20e9
_WATTS, _IDLE_WATTS = 8.0, 1.0
"""The assumed power of one core with its share of the package, busy and idle. It serves only for
comparing with a modelled chip."""


def cpu_device(workers: int, has_power: bool = False) -> Device:
    flops_per_cycle = host().unit.vector_bytes  # Two multiply-adds of 4-byte lanes.
    peak = flops_per_cycle * _CYCLES_PER_SECOND
    power: dict[str, Any] = {"watts": _WATTS, "idle_watts": _IDLE_WATTS} if has_power else {}
    features = (pairs.name,) if (pairs := target.host_pairs()) else ()
    return Device(
        "cpu", "cpu", _model_name(), workers, peak, _BYTES_PER_SECOND, features=features, **power
    )


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, under its affinity mask and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of each cgroup that this process is in and of those above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            fields = " ".join(_read(folder / name) for name in files).split()
            if len(fields) == 2 and fields[0].isdigit():  # No limit reads "max" or "-1".
                yield int(fields[0]) / int(fields[1])


@functools.cache
def _model_name() -> str:
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({host().cpu})"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
