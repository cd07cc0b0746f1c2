"""The arguments of `Runtime`, checked once."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from startile.runtime import checks
from startile.runtime.devices.cpu import usable_cores
from startile.runtime.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from startile.runtime.policies import Dmda, Dmdas, Eager
from startile.runtime.policies.policy import Policy

MAX_WORKERS = 4096
POLICIES = {"eager": Eager, "dmda": Dmda, "dmdas": Dmdas}


@dataclass(frozen=True, slots=True)
class Settings:
    workers: int
    policy: Policy
    limit_bytes: int | None
    home: Path | None
    trace_limit: int

    @classmethod
    def parse(
        cls, cpu: Any, policy: Any, memory_limit: Any, home: Any, trace_limit: Any
    ) -> "Settings":
        return cls(
            usable_cores() if cpu is None else checks.integer("cpu", cpu, 1, MAX_WORKERS),
            _policy(policy),
            None if memory_limit is None else checks.byte_count("memory_limit", memory_limit),
            _home(home),
            checks.integer("trace_limit", trace_limit, 0, 1 << 62),
        )

    @property
    def window(self) -> int:
        """The unfinished tasks at which submission blocks."""
        return max(4096, 512 * self.workers)

    @property
    def budget_bytes(self) -> int:
        """The temporaries that may be allocated ahead of the sequential program."""
        return max(64, 16 * self.workers) << 20


def default_home() -> Path:
    folder = os.environ.get("STARTILE_HOME") or platformdirs.user_cache_dir("startile")
    return Path(os.path.expanduser(folder)).absolute()


def _home(home: Any) -> Path | None:
    if home is None or home is False:
        return default_home() if home is None else None
    if not isinstance(home, str | os.PathLike) or home == "":
        raise ArgumentTypeError(f"home must be a folder, None or False, not {home!r}")
    return Path(os.path.expanduser(home)).absolute()


def refuse_unsupported(
    devices: Any, cluster: Any, clock: Any, machine: Any, compute: Any, spill_dir: Any
) -> None:
    if clock not in ("wall", "virtual"):
        raise ArgumentError(f"clock must be 'wall' or 'virtual', not {clock!r}")
    for name, value, is_default in (
        ("devices", devices, devices in (None, [], ())),
        ("cluster", cluster, cluster is None),
        ("clock", clock, clock == "wall"),
        ("machine", machine, machine is None),
        ("compute", compute, compute is True),
        ("spill_dir", spill_dir, spill_dir is None),
    ):
        if not is_default:
            raise UnsupportedError(
                f"{name}={value!r} is not supported: this version runs on this machine's CPU, "
                "in memory, on the wall clock"
            )


def _policy(policy: Any) -> Policy:
    if isinstance(policy, str):
        if policy not in POLICIES:
            raise ArgumentError(f"policy={policy!r} is not one of {', '.join(POLICIES)}")
        return POLICIES[policy]()  # type: ignore[no-any-return]
    if isinstance(policy, type) or not isinstance(policy, Policy):
        raise ArgumentTypeError(f"policy must be a name, or an object like Dmdas(), not {policy!r}")
    return policy
