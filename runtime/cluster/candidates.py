"""Fitting tasks to the workers that are there when they are placed, which need not be those that
were there when they were submitted."""

import itertools
import math
from collections import defaultdict
from typing import Any

from startile.runtime.base.errors import ArgumentError
from startile.runtime.base.modes import SCRATCH
from startile.runtime.cluster.replica_map import Atlas, Use
from startile.runtime.cluster.view import Outlook
from startile.runtime.cluster.worker_state import Member, RemoteDevice, signatures_for
from startile.runtime.data import boxes
from startile.runtime.models import Models
from startile.runtime.scheduler.machine_state import MachineState
from startile.runtime.tasks.job import Near, TaskJob
from startile.runtime.tasks.signature import Misfits, Signature, SpecList

_BRIEF_SECONDS = 50e-6
"""A worker gets through tasks this short faster than the client can place them. Spreading them
gains nothing, so one whose inputs are all on one worker is offered no other."""
_NEIGHBOURS = 4
"""In a large cluster, a group that has a home is offered only so many workers. Scoring them all
would be most of the client's work."""
_CACHED_SIGNATURES = 1 << 14


class Fitter:
    def __init__(
        self,
        devices: tuple[RemoteDevice, ...],
        view: MachineState,
        outlook: Outlook,
        models: Models,
    ) -> None:
        self._devices, self._view, self._outlook = devices, view, outlook
        self._signatures, self._turns = signatures_for(devices, models), itertools.count()
        self._capacities = {d.node: d.memory_bytes or 0 for d in devices if d.has_own_memory}
        self._confined: dict[tuple[Signature, Member, int], Signature] = {}
        self._members = [*{device.member: None for device in devices}]

    def fit(self, job: TaskJob, uses: list[Use | None]) -> str | None:
        """Give the job its options, and its group a home. Returns why nothing can run it, if so."""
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
            member = self._outlook.sole_holder(job, self._view.now)
            if member is not None and member.loss is None:
                self._confine(job, member, 1, "it is too brief to be worth taking from")
                job.signature = job.signature if _is_brief(job.signature) else free
        elif group is not None and group.home is not None and len(self._members) > 2 * _NEIGHBOURS:
            device: Any = group.home.device
            self._confine(
                job, device.member, _NEIGHBOURS, "it is no neighbour of its group's home,"
            )
        return None

    def _confine(self, job: TaskJob, member: Member, count: int, reason: str) -> None:
        """Offer the job only this member and those after it, unless none of them can run it."""
        key = job.signature, member, count
        if (confined := self._confined.get(key)) is not None:
            job.switch_signature(confined)
            return
        place = self._members.index(member)
        offered = (self._members * 2)[place : place + count]
        others = [device.node for device in self._devices if device.member not in offered]
        self._sign(job, tuple([(node, f"{reason} {member.name}") for node in others]))
        if len(self._confined) >= _CACHED_SIGNATURES:
            self._confined.clear()
        self._confined[key] = job.signature

    def _sign(self, job: TaskJob, misfits: Misfits) -> str | None:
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
        by_atlas: dict[Atlas, list[Use]] = defaultdict(list)
        for use in filter(None, uses):
            by_atlas[use.atlas].append(use)
        scratch = [v.spec for v, mode in zip(job.views, job.modes, strict=True) if mode is SCRATCH]
        nbytes = sum([math.prod(shape) * dtype.itemsize for shape, dtype in scratch])
        for atlas, its in by_atlas.items():
            groups = boxes.entangled([use.box for use in its], [use.writes for use in its])
            nbytes += sum(map(atlas.nbytes, {hull for hull, _ in groups}))
        return tuple(
            (node, f"it needs {nbytes:,} bytes, and {node} holds {capacity:,}")
            for node, capacity in self._capacities.items()
            if nbytes > capacity
        )


def _is_brief(signature: Signature) -> bool:
    seconds, source = signature.options[0].predict()
    return source == "history" and (seconds or 0.0) < _BRIEF_SECONDS
