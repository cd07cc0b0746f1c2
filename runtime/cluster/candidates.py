"""Choosing the devices that the policy may give a task to.

That is done when the task is placed, since workers may have come or gone since it was submitted.
"""

import math
from collections import defaultdict

from startile.runtime.base.errors import ArgumentError
from startile.runtime.base.modes import SCRATCH
from startile.runtime.cluster.groups import Groups
from startile.runtime.cluster.replica_map import ReplicaMap, Use
from startile.runtime.cluster.view import ClusterView
from startile.runtime.cluster.worker_state import RemoteDevice, WorkerState, signatures_for
from startile.runtime.data import boxes
from startile.runtime.models import Models
from startile.runtime.scheduler.machine_state import MachineState
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.signature import Misfits, Signature

_BRIEF_SECONDS = 50e-6
"""A worker runs tasks this short faster than the client can place them, so spreading them gains
nothing. If such a task's inputs are all on one worker, no other worker is a candidate."""
_CACHED_SIGNATURES = 1 << 14


class Candidates:
    def __init__(
        self,
        devices: tuple[RemoteDevice, ...],
        view: MachineState,
        cluster: ClusterView,
        groups: Groups,
        models: Models,
    ) -> None:
        self._devices, self._view, self._cluster = devices, view, cluster
        self._signatures, self._groups = signatures_for(devices, models), groups
        self._capacities = {d.node: d.memory_bytes or 0 for d in devices if d.has_own_memory}
        self._restricted: dict[tuple[Signature, WorkerState, str], Signature] = {}

    def choose(self, job: TaskJob, uses: list[Use | None]) -> str | None:
        """Set the task's options. If no device can run it, return why."""
        if job.signature.devices is not self._devices and (problem := self._sign(job, ())):
            return problem
        if misfits := self._misfits(job, uses) if self._capacities else ():
            self._sign(job, misfits)  # If it fits nowhere, it fails on the worker, which says why.
        if (home := self._groups.home_of(job)) is not None:
            self._restrict(job, home, "its group keeps to", misfits)
        elif job.group is None and _is_brief(free := job.signature):
            ws = self._cluster.sole_holder(job, self._view.now)
            if ws is not None and ws.loss is None:
                self._restrict(job, ws, "it is too brief to be worth taking from", misfits)
                job.signature = job.signature if _is_brief(job.signature) else free
        return None

    def _restrict(self, job: TaskJob, ws: WorkerState, reason: str, misfits: Misfits) -> None:
        """Restrict the task to one worker, unless that cannot run it."""
        if (restricted := self._restricted.get(key := (job.signature, ws, reason))) is not None:
            job.switch_signature(restricted)
            return
        reason = f"{reason} {ws.name}"
        self._sign(job, (*misfits, *[(d.node, reason) for d in self._devices if d.ws is not ws]))
        if len(self._restricted) >= _CACHED_SIGNATURES:
            self._restricted.clear()
        self._restricted[key] = job.signature

    def _sign(self, job: TaskJob, misfits: Misfits) -> str | None:
        """Give the task a signature for the present devices, less the nodes in `misfits`. If that
        would leave no device, change nothing and return why."""
        try:
            new = self._signatures.again(job.signature, job.views, job.args, misfits)
        except ArgumentError as error:
            return str(error)
        job.switch_signature(new)
        return None

    def _misfits(self, job: TaskJob, uses: list[Use | None]) -> Misfits:
        """The devices' memory nodes that are too small for the task, each with the reason."""
        by_map: dict[ReplicaMap, list[Use]] = defaultdict(list)
        for use in filter(None, uses):
            by_map[use.replica_map].append(use)
        scratch = [v.spec for v, mode in zip(job.views, job.modes, strict=True) if mode is SCRATCH]
        nbytes = sum([math.prod(shape) * dtype.itemsize for shape, dtype in scratch])
        for replica_map, its in by_map.items():
            groups = boxes.entangled([use.box for use in its], [use.writes for use in its])
            nbytes += sum(map(replica_map.nbytes, {hull for hull, _ in groups}))
        return tuple(
            (node, f"it needs {nbytes:,} bytes, and {node} holds {capacity:,}")
            for node, capacity in self._capacities.items()
            if nbytes > capacity
        )


def _is_brief(signature: Signature) -> bool:
    seconds, source = signature.options[0].predict()
    return source == "history" and (seconds or 0.0) < _BRIEF_SECONDS
