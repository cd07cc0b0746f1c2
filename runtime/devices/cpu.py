"""The host's processor as a device."""

import functools
import platform
from pathlib import Path
from typing import Any

from startile.kernels.codegen import target
from startile.kernels.codegen.target import host
from startile.runtime.devices.cores import read_system_file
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


@functools.cache
def _model_name() -> str:
    lines = read_system_file(Path("/proc/cpuinfo")).splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({host().cpu})"
