"""The arguments of `Runtime`, checked once."""

import os
import sys
import tempfile
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from startile.runtime.base import checks
from startile.runtime.base.checks import shown
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError, FileError
from startile.runtime.base.home import default_home
from startile.runtime.devices import Device, cuda, plugins
from startile.runtime.devices.cores import usable_cores
from startile.runtime.devices.cpu import cpu_device
from startile.runtime.devices.device import MAX_WORKERS, SIMULATED, check_together
from startile.runtime.devices.machine import TASK_OVERHEAD_SECONDS, Machine
from startile.runtime.scheduler.policies import BY_NAME, Policy

MAX_PROCESSES = 1024
_LEAST_SHARE_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class ClusterSettings:
    target: Any
    """A `distributed.Client`, a scheduler's address, or a number of processes to start."""
    timeout_seconds: float
    devices: tuple[Device | str, ...]
    """The devices that each worker starts, besides its own."""
    threads: int = 1
    """The CPU workers of each process that is started."""
    limit_bytes: int | None = None
    """The memory limit of each process that is started."""
    spill_dir: Path | None = None
    """The folder into which the processes that are started spill."""


@dataclass(frozen=True, slots=True)
class Settings:
    devices: tuple[Device, ...]
    """Empty on a cluster, whose workers report their own."""
    policy: Policy
    virtual: bool = False
    described: bool = False
    """Whether the devices come from a machine file."""
    overhead_seconds: float = 0.0
    compute: bool = True
    limit_bytes: int | None = None
    spill_dir: Path | None = None
    home: Path | None = None
    trace_limit: int = 0
    watchdog_seconds: float | None = None
    cluster: ClusterSettings | None = None

    @classmethod
    def parse(
        cls,
        cpu: Any,
        devices: Any,
        cluster: Any,
        policy: Any,
        clock: Any,
        machine: Any,
        compute: Any,
        memory_limit: Any,
        spill_dir: Any,
        home: Any,
        trace_limit: Any,
        watchdog: Any,
        cluster_timeout: Any,
    ) -> "Settings":
        virtual = _is_virtual(clock, machine, compute)
        if virtual and cluster is not None:
            raise ArgumentError("a cluster runs on the wall clock: to model one, pass machine=")
        if machine is not None and (cpu is not None or devices is not None):
            raise ArgumentError("machine describes all the devices: leave out cpu and devices")
        described = None if machine is None else Machine.load(checks.path("machine", machine))
        overhead_seconds = described.overhead_seconds if described else TASK_OVERHEAD_SECONDS
        limit = None if memory_limit is None else checks.byte_count("memory_limit", memory_limit)
        folder = _home(home)
        seconds = None if watchdog is None else checks.amount("watchdog", watchdog, positive=True)
        spill_dir = _spill_dir(spill_dir, limit, folder)
        remote = _cluster(cluster, cluster_timeout, cpu, devices, limit, spill_dir)
        return cls(
            described.devices if described else () if remote else parse_devices(cpu, devices),
            parse_policy(policy),
            virtual,
            described is not None,
            overhead_seconds if virtual else 0.0,
            compute,
            limit,
            spill_dir,
            folder,
            checks.integer("trace_limit", trace_limit, 0, 1 << 62),
            None if virtual else seconds,
            remote,
        )

    @property
    def cpu(self) -> Device | None:
        """The device for this machine's processor, or None if the runtime has no CPU workers."""
        first = self.devices[0]
        return first if type(first) is Device and first.name == "cpu" and not first.link else None

    @property
    def workers(self) -> int:
        return sum(device.workers for device in self.devices)

    @property
    def window(self) -> int:
        """The number of unfinished tasks at which submission blocks."""
        return max(4096, 512 * self.workers)

    @property
    def budget_bytes(self) -> int:
        """The bytes of temporaries that may be allocated ahead of the sequential program."""
        usual = max(64, 16 * self.workers) << 20
        return usual if self.limit_bytes is None else min(usual, self.limit_bytes // 2)

    @property
    def moves_data(self) -> bool:
        has_nodes = self.limit_bytes is not None or any(device.link for device in self.devices)
        return has_nodes or self.cluster is not None


def parse_policy(policy: Any) -> Policy:
    if isinstance(policy, str):
        if policy not in BY_NAME:
            raise ArgumentError(f"policy={shown(policy)} is not one of {', '.join(BY_NAME)}")
        policy = BY_NAME[policy]()
    if isinstance(policy, type) or not isinstance(policy, Policy):
        raise ArgumentTypeError(
            "policy must be a name, or an object with push and pop like Dmdas(), "
            f"not {shown(policy)}"
        )
    return policy


def _is_virtual(clock: Any, machine: Any, compute: Any) -> bool:
    if not isinstance(clock, str) or clock not in ("wall", "virtual"):
        raise ArgumentError(f"clock must be 'wall' or 'virtual', not {shown(clock)}")
    if not isinstance(compute, bool):
        raise ArgumentTypeError(f"compute must be True or False, not {shown(compute)}")
    if clock == "wall" and (machine is not None or not compute):
        given = "compute=False" if machine is None else f"machine={shown(machine)}"
        raise ArgumentError(f"{given} needs clock='virtual'")
    return clock == "virtual"


def _cluster(
    target: Any, timeout: Any, cpu: Any, devices: Any, limit: int | None, spill_dir: Path | None
) -> ClusterSettings | None:
    seconds = checks.amount("cluster_timeout", timeout, positive=True)
    if target is None:
        return None
    if isinstance(target, Integral):
        count = checks.integer("cluster", target, 1, MAX_PROCESSES)
        threads = max(1, usable_cores() // count) if cpu is None else cpu
        threads = checks.integer("cpu", threads, 1, MAX_WORKERS)
        if (share := limit and limit // count) is not None and share < _LEAST_SHARE_BYTES:
            raise ArgumentError(f"memory_limit={limit:,} is under 16 MiB for each of the processes")
        return ClusterSettings(count, seconds, _listed(devices), threads, share, spill_dir)
    distributed = sys.modules.get("distributed")  # Whoever has a client has imported it.
    is_client = distributed is not None and isinstance(target, distributed.Client)
    if not is_client and not (isinstance(target, str) and target.strip()):
        raise ArgumentTypeError(
            "cluster must be a distributed.Client, a scheduler's address, or a number of "
            f"processes to start, not {shown(target)}"
        )
    for name, value, flag in (
        ("cpu", cpu, "--nthreads"),
        ("memory_limit", limit, "--memory-limit"),
    ):
        if value is not None:
            raise ArgumentError(
                f"{name} cannot change workers that are running: give `dask worker` {flag}"
            )
    return ClusterSettings(target if is_client else target.strip(), seconds, _listed(devices))


def _listed(given: Any) -> tuple[Device | str, ...]:
    if isinstance(given, Device):
        raise ArgumentTypeError(f"devices must be a list: put {given.name} in [brackets]")
    if not isinstance(given, list | tuple | None):
        raise ArgumentTypeError(
            f"devices must be a list of devices or their names, not {shown(given)}"
        )
    for item in given or ():
        if not isinstance(item, str | Device):
            raise ArgumentTypeError(
                f"devices has {shown(item)}, which is neither a Device nor a name"
            )
    return tuple(given or ())


def parse_devices(cpu: Any, given: Any) -> tuple[Device, ...]:
    devices: list[Device] = [*cuda.usable()[0]] if given is None else []
    for item in _listed(given):
        devices += plugins.load(item) if isinstance(item, str) else [item]
    least = 0 if devices else 1
    if workers := usable_cores() if cpu is None else checks.integer("cpu", cpu, least, MAX_WORKERS):
        devices.insert(0, cpu_device(workers, any(SIMULATED in d.features for d in devices)))
    check_together(devices)
    return tuple(devices)


def _home(home: Any) -> Path | None:
    if home is None or home is False:
        return default_home() if home is None else None
    if not isinstance(home, str | os.PathLike) or home == "":
        raise ArgumentTypeError(f"home must be a folder, None or False, not {shown(home)}")
    return Path(os.path.expanduser(home)).absolute()


def _spill_dir(given: Any, limit_bytes: int | None, home: Path | None) -> Path | None:
    if given is None:  # The system's temporary folder is often in memory, so it comes second.
        return None if limit_bytes is None else home or Path(tempfile.gettempdir())
    if limit_bytes is None:
        raise ArgumentError(
            f"spill_dir={shown(given)} needs a memory_limit, or nothing would spill"
        )
    folder = checks.path("spill_dir", given).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise FileError(f"cannot write in spill_dir {given}: {error}") from error
    return folder
