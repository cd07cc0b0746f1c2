"""A batch in a worker: its buffers as registered roots, and its steps as ordinary jobs."""

import dataclasses
import functools
import pickle
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
from msgspec.structs import replace

from startile.runtime.base.failure import Failure
from startile.runtime.base.modes import MODES, READ
from startile.runtime.cluster.context import load_context
from startile.runtime.cluster.program import (
    Buffer,
    Bundle,
    Call,
    Code,
    Execution,
    Pattern,
    Program,
    Slot,
    Value,
    view_in,
    within,
)
from startile.runtime.cluster.resident import Input, Resident, Residents
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View, region_bytes
from startile.runtime.data.spoilage import Spoilage
from startile.runtime.devices import HOST, Device
from startile.runtime.engines.engine import Engine
from startile.runtime.memory.needs import Needs
from startile.runtime.memory.transfer import Transfer
from startile.runtime.scheduler.core import Core
from startile.runtime.tasks import builtin
from startile.runtime.tasks.codelet import Codelet, Implementation
from startile.runtime.tasks.context import task_context
from startile.runtime.tasks.failure import describe
from startile.runtime.tasks.job import NO_DETAILS, TaskJob
from startile.runtime.tasks.option import option_taking
from startile.runtime.tasks.signature import Signature
from startile.runtime.tasks.states import RUNNING
from startile.runtime.trace import TransferRecord
from startile.runtime.trace.entries import transfer_record

_CACHED_FUNCTIONS = 256
_CANCELLED = Failure("cancelled")
_ELSEWHERE = Failure("it failed in another batch")


class Functions:
    """An agent's unpickled functions, which keep what Numba has compiled."""

    def __init__(self) -> None:
        self._known: dict[bytes, Any] = {}

    def load(self, code: Code, arguments: Sequence[Any]) -> tuple[Code, Any]:
        """One that cannot be unpickled is replaced by a function that says so."""
        if (function := self._known.get(code.digest)) is None:
            try:
                function = unpickled(code.pickle, arguments)
            except Exception as error:
                return code._replace(compiles=False), _raising(error)
            if len(self._known) >= _CACHED_FUNCTIONS:
                self._known.clear()
            self._known[code.digest] = function
        return code, function


class Unpacked:
    def __init__(
        self,
        call: Call,
        program: Program,
        arguments: Sequence[Any],
        functions: Sequence[tuple[Code, Any]],
        device: Device,
        engine: Engine,
        residents: Residents,
        limit_bytes: int | None,
    ) -> None:
        """`limit_bytes` is the most that one buffer may take."""
        self._program, self._arguments, self._device = program, arguments, device
        self._engine, self._residents, self._limit_bytes = engine, residents, limit_bytes
        self._broken: dict[Root, Exception] = {}
        """Buffers that could not be put together. Their tasks fail, and the others run."""
        self._buffers = [*map(self._resident, program.buffers, slots_of(program, call))]
        self.roots = [buffer.root for buffer in self._buffers]
        self.own_bytes = sum([buffer.nbytes for buffer in self._buffers])
        """The size of the buffers that had to be allocated, rather than read in place from a
        key."""
        views = [view_of(self._buffers, *view) for view in program.views]
        pairs = zip(program.patterns, functions, strict=True)
        signatures = [signature_of(pattern, *function, device) for pattern, function in pairs]
        self._load_context = functools.cache(load_context)
        self.jobs = [
            self._job(signatures[f], [views[i] for i in used], args, context)
            for f, used, args, context in program.steps
        ]
        for step in call.failed_steps:
            self.jobs[step].failure = _ELSEWHERE
        self._transfers: list[TransferRecord] = []

    def submit(self, core: Core) -> None:
        for job in self.jobs:
            core.submit(job)

    def write_back(self) -> None:
        """Copy the outputs from the device's own memory to the worker's."""
        if (topology := self._engine.core.topology) is not None:
            for root, buffer in zip(self.roots, self._program.buffers, strict=True):
                if buffer.is_written and root not in self._broken:
                    view = View(root, Layout.whole(root.shape), root.array)
                    spoilage, root.spoilage = root.spoilage, None
                    self._engine.wait_for_data(view, None, Needs.of([view], [READ], topology))
                    root.spoilage = spoilage

    def release(self, has_ended: bool) -> None:
        """Keep each buffer that would spare a later batch a copy, and close the others."""
        is_on_device = self._device.node != HOST
        for resident in self._buffers:
            buffer, root = resident.buffer, resident.root
            is_sound = has_ended and root.spoilage is None and root not in self._broken
            if is_sound and (is_on_device or (resident.is_private and not buffer.is_written)):
                resident.rest()
                self._residents.put(buffer[:3], resident)
            else:
                resident.close()

    def note(self, transfer: Transfer) -> None:
        self._transfers.append(transfer_record(transfer, epoch=0.0))

    def transfers(self) -> list[TransferRecord]:
        if not self._transfers:
            return []
        steps: dict[int | None, int] = {job.id: step for step, job in enumerate(self.jobs)}
        return [replace(record, task=steps.get(record.task)) for record in self._transfers]

    def executions(self, host_bytes: int) -> list[Execution | None]:
        """`host_bytes` is what the process holds. A device's own memory is counted by the core."""
        is_on_host = self._device.node == HOST
        return [_execution(job, host_bytes if is_on_host else job.held_bytes) for job in self.jobs]

    def errors(self) -> dict[int, BaseException]:
        return {
            step: job.failure.cause
            for step, job in enumerate(self.jobs)
            if job.failure and job.failure.task == job.id and job.failure.cause
        }

    def bundles(self) -> list[Bundle]:
        spoiled = [
            root.spoilage.elements(root.shape)
            if root.spoilage and root not in self._broken
            else None
            for root in self.roots
        ]

        def value(index: int, box: Box, version: int) -> Value:
            resident, mask = self._buffers[index], spoiled[index]
            key = within(box, resident.buffer.box)
            if resident.root in self._broken:
                elements = resident.elements[key]
                return elements, np.broadcast_to(True, elements.shape)
            elements = resident.output(box, version, may_share=True)
            return elements, None if mask is None or not mask[key].any() else mask[key].copy()

        for resident in self._buffers:
            if resident.buffer.is_written:
                resident.note_writes()
        return [tuple([value(*output) for output in bundle]) for bundle in self._program.bundles]

    def _resident(self, buffer: Buffer, slots: list[tuple[Box, int, Slot]]) -> Resident:
        resident: Resident = self._residents.take(buffer[:3]) or Resident(buffer, self._engine)
        try:
            if self._limit_bytes is not None and buffer.nbytes > self._limit_bytes:
                raise MemoryError(_too_large(buffer.nbytes, self._limit_bytes))
            resident.load(buffer, inputs := inputs_in(slots, self._arguments))
        except Exception as error:
            resident.close()
            resident = Resident(buffer, self._engine)
            resident.root.array = np.broadcast_to(np.zeros((), buffer.dtype), resident.root.shape)
            self._broken[resident.root] = error
            return resident
        if masks := [(box, mask) for box, _, (_, mask) in inputs if mask is not None]:
            spoiled = np.zeros(resident.root.shape, bool)
            for box, mask in masks:
                spoiled[within(box, buffer.box)] = mask
            resident.root.spoilage = Spoilage.of(spoiled, _ELSEWHERE)
            self._engine.core.graph.ever_spoiled = True
        return resident

    def _job(self, signature: Signature, views: list[View], args: Any, context: bytes) -> TaskJob:
        engine = self._engine
        job = TaskJob(
            next(engine.ids), views, signature.modes, None, 0.0, signature, args, 0, None, None
        )
        try:
            for view in views if self._broken else ():
                if view.root in self._broken:
                    raise self._broken[view.root]
            job.context = self._load_context(context).run(task_context)
            if type(args) is bytes:
                job.args = pickle.loads(args)
            if self._limit_bytes is not None:
                nbytes = sum([region_bytes(view.region) for view in {*views}])
                if nbytes > self._limit_bytes:
                    raise MemoryError(_too_large(nbytes, self._limit_bytes))
            if (topology := engine.core.topology) is not None:
                job.needs = Needs.of(views, job.modes, topology)
                if job.needs and (reason := job.needs.misfit(topology.nodes[self._device.node])):
                    raise MemoryError(f"it {reason}")
        except Exception as error:
            job.failure = Failure("", error, job.id)
        return job


def unpickled(slot: Slot, arguments: Sequence[Any]) -> Any:
    return pickle.loads(slot.take(arguments, slot.box)[0].data)


def slots_of(program: Program, call: Call) -> list[list[tuple[Box, int, Slot]]]:
    """For each buffer, its inputs: where each goes, its version, and where to find it."""
    slots: list[list[tuple[Box, int, Slot]]] = [[] for _ in program.buffers]
    for (buffer, box, version), slot in zip(program.loads, call.loads, strict=True):
        slots[buffer].append((box, version, slot))
    return slots


def inputs_in(slots: list[tuple[Box, int, Slot]], arguments: Sequence[Any]) -> list[Input]:
    return [Input(box, version, slot.take(arguments, box)) for box, version, slot in slots]


def view_of(
    buffers: Sequence[Resident], index: int | None, layout: Layout, dtype: np.dtype[Any]
) -> View:
    """One of a program's `views`, in its buffer."""
    if index is None:  # Scratch, or no elements.
        array = None if layout.size else np.empty(layout.shape, dtype)
        return View(Root(0, layout.shape, dtype, array), Layout.whole(layout.shape), array)
    resident = buffers[index]
    local, elements = view_in(resident.elements, resident.buffer.box, resident.buffer.frame, layout)
    return View(resident.root, local, elements.view(dtype))


def signature_of(pattern: Pattern, code: Code, function: Any, device: Device) -> Signature:
    name, dtypes, modes, list_lengths, returns, pinned = pattern
    implementation = Implementation(
        name, device.kind, "", function, None, code.compiles, reports=code.reports
    )
    options = (option_taking(0.0, 0, implementation, device),)
    is_fill = function is builtin.fill.implementations[0].function
    codelet = builtin.fill if is_fill else Codelet(name, (), returns=returns)
    given = codelet, dtypes, tuple([MODES[mode] for mode in modes]), list_lengths, options
    return Signature(*given, (), pinned=pinned)


def skip_unstarted(jobs: list[TaskJob]) -> None:
    for job in jobs:
        if job.state is not RUNNING and not job.end:
            job.failure = job.failure or _CANCELLED


def pickle_results(jobs: Sequence[TaskJob]) -> None:
    """Replace what each task returned by its pickle. A task fails if there can be none."""
    for job in jobs:
        if job.details.value is not None:
            try:
                job.note(value=cloudpickle.dumps(job.details.value))
            except Exception as error:
                job.note(value=None)
                problem = TypeError(f"its result cannot be sent to the client: {describe(error)}")
                job.failure = Failure("", problem, job.id)


def pickle_error(error: BaseException) -> bytes:
    """The error if it can travel, its description in case it cannot, and its traceback as text."""
    data = None
    with suppress(Exception):
        data = cloudpickle.dumps(error)
    return pickle.dumps((data, describe(error), "".join(traceback.format_tb(error.__traceback__))))


def _too_large(nbytes: int, limit_bytes: int) -> str:
    return f"it needs {nbytes:,} bytes, and memory_limit leaves a task {limit_bytes:,} on a worker"


def _execution(job: TaskJob, held_bytes: int | None) -> Execution | None:
    if job.worker is None:
        return None
    if (report := job.details.report) is not None:  # Its kind of mapping may not be picklable.
        job.note(report=dataclasses.replace(report, notes=dict(report.notes)))
    details = None if job.details is NO_DETAILS else job.details
    return Execution(job.worker.index, job.start, job.end, details, held_bytes)


def _raising(error: Exception) -> Any:
    def function(*arrays: Any, **args: Any) -> None:
        raise ImportError(
            f"the worker could not load the codelet ({error}): install there what it uses, "
            "or see cloudpickle.register_pickle_by_value"
        )

    return function
