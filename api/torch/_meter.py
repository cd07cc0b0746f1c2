"""What a `PhotonicFlashAttention` call cost: all of it, on one clock."""

import time
from typing import NamedTuple

import torch

from startile.runtime import Runtime, settle, spent


class Reading(NamedTuple):
    devices: str | None = None
    latency_ms: float | None = None
    energy_mj: float | None = None
    source: str | None = None


class Meter:
    """Reads what has happened on a runtime since it was made."""

    def __init__(self, runtime: Runtime, device: torch.device) -> None:
        self._runtime, self._device = runtime, device
        settle(runtime)  # Or the program's earlier tasks would count as the call's.
        self._tasks, self._start = runtime.trace.tasks_by_kind, self._now()

    def read(self, used_pytorch: bool) -> Reading:
        (start, before), (end, after) = self._start, self._now()
        tasks = self._runtime.trace.tasks_by_kind - self._tasks
        kinds = {*tasks, *[self._device.type] * used_pytorch}
        return Reading(
            "+".join(sorted(kinds)) or None,
            1e3 * (end - start),
            None if before is None or after is None else 1e3 * (after - before),
            "modelled" if self._runtime.trace.clock == "virtual" else "measured",
        )

    def _now(self) -> tuple[float, float | None]:
        """Seconds and joules. On the wall clock the runtime's joules are not the call's: they
        leave out PyTorch's work, and have a chip idle for as long as its simulator takes."""
        if self._runtime.trace.clock == "virtual":
            return spent(self._runtime)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter(), None
