"""Choosing the devices that the policy may give a task to.

That is done when the task is placed, since workers may have come or gone since it was submitted.
"""

import itertools
import math
from collections import defaultdict
from typing import Any

from startile.runtime.base.errors import ArgumentError
from startile.runtime.base.modes import SCRATCH
from startile.runtime.cluster.replica_map import ReplicaMap, Use
from startile.runtime.cluster.view import ClusterView
from startile.runtime.cluster.worker_state import RemoteDevice, WorkerState, signatures_for
from startile.runtime.data import boxes
from startile.runtime.models import Models
from startile.runtime.scheduler.machine_state import MachineState
from startile.runtime.tasks.job import Near, TaskJob
from startile.runtime.tasks.signature import Misfits, Signature, SpecList

_BRIEF_SECONDS = 50e-6
"""A worker runs tasks this short faster than the client can place them, so spreading them gains
nothing. If such a task's inputs are all on one worker, no other worker is a candidate."""
_NEIGHBOURS = 4
"""In a large cluster, a group that has a home worker gets only this many candidates. Scoring every
worker would be most of the client's work."""
_CACHED_SIGNATURES = 1 << 14


class Candidates:
    def __init__(
        self,
        devices: tuple[RemoteDevice, ...],
        view: MachineState,
        cluster: ClusterView,
        models: Models,
    ) -> None:
        self._devices, self._view, self._cluster = devices, view, cluster
        self._signatures, self._turns = signatures_for(devices, models), itertools.count()
        self._capacities = {d.node: d.memory_bytes or 0 for d in devices if d.has_own_memory}
        self._restricted: dict[tuple[Signature, WorkerState, int], Signature] = {}
        self._workers = [*{device.ws: None for device in devices}]

    def choose(self, job: TaskJob, uses: list[Use | None]) -> str | None:
        """Set the task's options, and its group's home. If no device can run it, return why."""
        if job.signature.devices is not self._devices and (problem := self._sign(job, ())):
            return problem
        group = job.group
        if type(job.group_key) is Near and group is not None and group.home is None:
            there = [o.device for o in job.options if o.device.node == job.group_key.node]
            if workers := self._view.workers[there[0]] if there else None:
                group.home = workers[next(self._turns) % len(workers)]
        if self._capacities and (misfits := self._misfits(job, uses)):
            self._sign(job, misfits)  # If it fits nowhere, it fails on the worker, which says why.
        elif group is None and _is_brief(free := job.signature):
            ws = self._cluster.sole_holder(job, self._view.now)
            if ws is not None and ws.loss is None:
                self._restrict(job, ws, 1, "it is too brief to be worth taking from")
                job.signature = job.signature if _is_brief(job.signature) else free
        elif group is not None and group.home is not None and len(self._workers) > 2 * _NEIGHBOURS:
            device: Any = group.home.device
            self._restrict(job, device.ws, _NEIGHBOURS, "it is no neighbour of its group's home,")
        return None

    def _restrict(self, job: TaskJob, ws: WorkerState, count: int, reason: str) -> None:
        """Restrict the task to `count` workers, from `ws` on, unless none of them can run it."""
        key = job.signature, ws, count
        if (restricted := self._restricted.get(key)) is not None:
            job.switch_signature(restricted)
            return
        place = self._workers.index(ws)
        offered = (self._workers * 2)[place : place + count]
        others = [device.node for device in self._devices if device.ws not in offered]
        self._sign(job, tuple([(node, f"{reason} {ws.name}") for node in others]))
        if len(self._restricted) >= _CACHED_SIGNATURES:
            self._restricted.clear()
        self._restricted[key] = job.signature

    def _sign(self, job: TaskJob, misfits: Misfits) -> str | None:
        """Give the task a signature for the present devices, less the nodes in `misfits`. If that
        would leave no device, change nothing and return why."""
        old, specs = job.signature, (view.spec for view in job.views)
        nested = [
            next(specs) if length is None else SpecList(itertools.islice(specs, length))
            for length in old.list_lengths or [None] * len(job.views)
        ]
        try:
            new = self._signatures.get(old.codelet, nested, job.args, old.on, misfits)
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
