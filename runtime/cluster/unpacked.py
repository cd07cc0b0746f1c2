"""A batch in a worker: its buffers as registered roots, and its steps as ordinary jobs."""

import dataclasses
import functools
import pickle
from collections.abc import Sequence
from typing import Any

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
from startile.runtime.data import boxes
from startile.runtime.data.arrays import raw
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.data.spoilage import Spoilage
from startile.runtime.devices import HOST, Device
from startile.runtime.engines.engine import Engine
from startile.runtime.memory.directory import Directory
from startile.runtime.memory.needs import Needs
from startile.runtime.memory.transfer import Transfer
from startile.runtime.scheduler.core import Core
from startile.runtime.tasks.codelet import Codelet, Implementation
from startile.runtime.tasks.context import task_context
from startile.runtime.tasks.job import NO_DETAILS, TaskJob
from startile.runtime.tasks.option import option_taking
from startile.runtime.tasks.signature import Signature
from startile.runtime.trace import TransferRecord
from startile.runtime.trace.entries import transfer_record

_CACHED_FUNCTIONS = 256
_ELSEWHERE = Failure("it failed in another batch")


class Unpacked:
    def __init__(
        self,
        call: Call,
        arguments: Sequence[Any],
        device: Device,
        engine: Engine,
        functions: dict[bytes, Any],
    ) -> None:
        """`functions` is the agent's cache of unpickled functions, which keep what Numba has
        compiled."""
        self._arguments, self._device, self._engine = arguments, device, engine
        self._functions = functions
        self._program = program = Program(*self._unpickle(call.program))
        slots: list[list[tuple[Box, Slot]]] = [[] for _ in program.buffers]
        for (buffer, box), slot in zip(program.loads, call.loads, strict=True):
            slots[buffer].append((box, slot))
        self._broken: dict[Root, Exception] = {}
        """Buffers that could not be put together. Their tasks fail, and the others run."""
        self.own_bytes = 0
        """The size of the buffers that had to be allocated, rather than read in place from a
        key."""
        self.roots = [*map(self._root, program.buffers, slots)]
        views = [self._view(*view) for view in program.views]
        signatures = [*map(self._signature, program.patterns, call.codes)]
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

    def release(self) -> None:
        for root in self.roots if self._engine.core.topology is not None else ():
            self._engine.release(root)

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

        def value(index: int, box: Box) -> Value:
            array, mask = self.roots[index].array, spoiled[index]
            assert array is not None
            key = within(box, self._program.buffers[index].box)
            elements = raw(array)[key]
            if self.roots[index] in self._broken:
                return elements, np.broadcast_to(True, elements.shape)
            elements = elements if elements.size == array.size else elements.copy("K")
            return elements, None if mask is None or not mask[key].any() else mask[key].copy()

        return [tuple([value(*output) for output in bundle]) for bundle in self._program.bundles]

    def _root(self, buffer: Buffer, slots: list[tuple[Box, Slot]]) -> Root:
        try:
            loads = [(box, slot.take(self._arguments, box)) for box, slot in slots]
            elements = buffer.assemble(loads)
        except Exception as error:
            nothing = np.broadcast_to(np.zeros((), buffer.dtype), boxes.lengths(buffer.box))
            self._broken[root := Root(buffer.root, nothing.shape, buffer.dtype, nothing)] = error
            return root
        if len(loads) != 1 or elements is not loads[0][1][0]:
            self.own_bytes += elements.nbytes
        root = Root(buffer.root, elements.shape, buffer.dtype, elements.view(buffer.dtype))
        if (topology := self._engine.core.topology) is not None:  # The frame is the client's.
            topology.directories[root] = Directory(root, Layout.whole(root.shape), topology.host)
        if masks := [(box, mask) for box, (_, mask) in loads if mask is not None]:
            spoiled = np.zeros(root.shape, bool)
            for box, mask in masks:
                spoiled[within(box, buffer.box)] = mask
            root.spoilage = Spoilage.of(spoiled, _ELSEWHERE)
            self._engine.core.graph.ever_spoiled = True
        return root

    def _view(self, index: int | None, layout: Layout, dtype: np.dtype[Any]) -> View:
        if index is None:  # Scratch, or no elements.
            array = None if layout.size else np.empty(layout.shape, dtype)
            return View(Root(0, layout.shape, dtype, array), Layout.whole(layout.shape), array)
        root, buffer = self.roots[index], self._program.buffers[index]
        assert root.array is not None
        local, elements = view_in(raw(root.array), buffer.box, buffer.frame, layout)
        return View(root, local, elements.view(dtype))

    def _signature(self, pattern: Pattern, code: Code) -> Signature:
        digest, compiles, reports, slot = code
        if (function := self._functions.get(digest)) is None:
            try:
                function = self._unpickle(slot)
            except Exception as error:
                function, compiles = _raising(error), False
            else:
                if len(self._functions) >= _CACHED_FUNCTIONS:
                    self._functions.clear()
                self._functions[digest] = function
        implementation = Implementation(
            pattern.name, self._device.kind, "", function, None, compiles, reports=reports
        )
        options = (option_taking(0.0, 0, implementation, self._device),)
        modes = tuple([MODES[name] for name in pattern.modes])
        return Signature(
            Codelet(pattern.name, ()), pattern.dtypes, modes, pattern.list_lengths, options, ()
        )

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
            if (topology := engine.core.topology) is not None:
                job.needs = Needs.of(views, job.modes, topology)
                if job.needs and (reason := job.needs.misfit(topology.nodes[self._device.node])):
                    raise MemoryError(f"it {reason}")
        except Exception as error:
            job.failure = Failure("", error, job.id)
        return job

    def _unpickle(self, slot: Slot) -> Any:
        return pickle.loads(slot.take(self._arguments, slot.box)[0].data)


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
