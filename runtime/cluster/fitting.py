"""Fitting tasks to the workers that are there when they are placed, which need not be those that
were there when they were submitted."""

import itertools
import math
from collections import defaultdict
from typing import Any

from startile.runtime.base.errors import ArgumentError
from startile.runtime.base.modes import SCRATCH
from startile.runtime.cluster.atlas import Atlas, Use
from startile.runtime.cluster.members import Member, PacedOption, RemoteDevice
from startile.runtime.cluster.outlook import Outlook
from startile.runtime.data import boxes
from startile.runtime.models import Models
from startile.runtime.scheduler.core import withholding
from startile.runtime.scheduler.machine_state import MachineState
from startile.runtime.scheduler.policies import Policy
from startile.runtime.tasks.job import Near, TaskJob
from startile.runtime.tasks.signature import Misfits, Signature, Signatures, SpecList

_BRIEF_SECONDS = 50e-6
"""A worker gets through tasks this short faster than the client can place them. Spreading them
gains nothing, so one whose inputs are all on one worker is offered no other."""
_NEIGHBOURS = 4
"""In a large cluster, a group that has a home is offered only so many workers. Scoring them all
would be most of the client's work."""
_CACHED_SIGNATURES = 1 << 14


class Fitter:
    def __init__(self, devices: tuple[RemoteDevice, ...], view: Outlook, models: Models):
        self._devices, self._view, self._turns = devices, view, itertools.count()
        self._signatures = Signatures(devices, models, option_type=PacedOption)
        self._capacities = {d.node: d.memory_bytes or 0 for d in devices if d.has_own_memory}
        self._confined: dict[tuple[Signature, Member, int], Signature] = {}
        self._members = [*{device.member: None for device in devices}]

    def fit(self, job: TaskJob) -> str | None:
        """Give the job its options, and its group a home. Returns why nothing can run it, if so."""
        if job.signature.devices is not self._devices and (problem := self._sign(job, ())):
            return problem
        group = job.group
        if type(job.group_key) is Near and group is not None and group.home is None:
            there = [o.device for o in job.options if o.device.node == job.group_key.node]
            if workers := self._view.workers[there[0]] if there else None:
                group.home = workers[next(self._turns) % len(workers)]
        if self._capacities and (misfits := self._misfits(job)):
            self._sign(job, misfits)  # If it fits nowhere, it fails on the worker, which says why.
        elif group is None and _is_brief(free := job.signature):
            if (member := self._view.sole_holder(job)) is not None and member.loss is None:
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
            _resign(job, confined)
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
            _resign(job, self._signatures.get(old.codelet, nested, job.args, old.on, misfits))
        except ArgumentError as error:
            return str(error)
        return None

    def _misfits(self, job: TaskJob) -> Misfits:
        by_atlas: dict[Atlas, list[Use]] = defaultdict(list)
        for use in filter(None, job.uses):
            by_atlas[use.atlas].append(use)
        scratch = [v.spec for v, mode in zip(job.views, job.modes, strict=True) if mode is SCRATCH]
        nbytes = sum([math.prod(shape) * dtype.itemsize for shape, dtype in scratch])
        for atlas, uses in by_atlas.items():
            groups = boxes.entangled([use.box for use in uses], [use.writes for use in uses])
            nbytes += sum(map(atlas.nbytes, {hull for hull, _ in groups}))
        return tuple(
            (node, f"it needs {nbytes:,} bytes, and {node} holds {capacity:,}")
            for node, capacity in self._capacities.items()
            if nbytes > capacity
        )


def _resign(job: TaskJob, signature: Signature) -> None:
    if job.group is not None:
        job.group.add(signature)
        job.group.remove(job.signature)
    job.signature = signature


def _is_brief(signature: Signature) -> bool:
    seconds, source = signature.options[0].predict()
    return source == "history" and (seconds or 0.0) < _BRIEF_SECONDS


def drain(policy: Policy, view: MachineState, held: int) -> list[TaskJob]:
    """A policy cannot be reset, so every worker is offered tasks until it holds none."""
    everyone = [worker for workers in view.workers.values() for worker in workers]
    view.idle = dict.fromkeys(everyone)
    view.busy_until = {device: [0.0] * device.workers for device in view.workers}
    jobs: list[TaskJob] = []
    while (before := len(jobs)) < held:
        for worker in everyone:
            choice: Any = policy.pop(worker, view) if len(jobs) < held else None
            if choice is not None:
                jobs.append(choice[0] if type(choice) is tuple else choice)
        if len(jobs) == before:
            raise withholding(held - before)
    view.idle.clear()
    return jobs
