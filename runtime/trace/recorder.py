"""The observer of a live run. It keeps an entry and adds to a total, and nothing more.

Only the thread that steps the core adds to it. Any thread may ask for its contents.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from startile.runtime.devices import Device, Worker
from startile.runtime.devices.device import description
from startile.runtime.memory.nodes import Topology
from startile.runtime.memory.transfer import Transfer
from startile.runtime.tasks.job import NO_DETAILS, Job, Released, RunDetails, TaskJob
from startile.runtime.tasks.option import Option
from startile.runtime.trace import entries
from startile.runtime.trace.contents import Contents, Run
from startile.runtime.trace.records import (
    Record,
    RecoveryRecord,
    ReleaseRecord,
    TaskRecord,
    TransferRecord,
)
from startile.runtime.trace.replays import Replay, Reported
from startile.runtime.trace.totals import (
    Total,
    TotalKey,
    Traffic,
    count_transfer,
    device_name,
    idle_joules,
)

if TYPE_CHECKING:
    from startile.runtime.trace.stream import Stream

_MAX_TOTALS = 16_384
_OTHER_LABELS = "(other labels)"
_MOST_UNWRITTEN = 50_000
"""Entries that a stream may lag by, before the run is made to wait for it."""


class Recorder:
    def __init__(self, run: Run, limit: int, topology: Topology | None, epoch: float) -> None:
        self.epoch, self.run, self._limit, self._topology = epoch, run, limit, topology
        self._entries: deque[Any] = deque(maxlen=limit)
        self._stream: Stream | None = None
        self._unwritten: deque[Any] = deque()
        self._totals: dict[tuple[Any, ...], Total] = {}
        self._links: dict[str, Traffic] = {}
        self._horizon: float | None = None
        self._contents: tuple[int, Contents] | None = None
        self.added = 0
        self.catch_up: Callable[[], None] = lambda: None
        """Called before anything is read, so that the engine adds what it has held back."""
        self.running: Callable[[], Sequence[TaskRecord]] = tuple
        """Gives a record of each task that is running."""

    def clear(self) -> None:
        self.catch_up()
        ends = [total.last_end for total in self._totals.copy().values()]
        self._horizon = max(ends, default=self._horizon)
        self._entries.clear()
        self._totals, self._links, self._contents, self.added = {}, {}, None, 0
        for node in self._topology.nodes.values() if self._topology else ():
            node.peak_bytes = node.used_bytes

    @property
    def most_wanted(self) -> int:
        """How many of the latest records are of any use."""
        return self._limit if self._stream is None else 1 << 62

    # Observing

    def add(self, ended: list[TaskJob] | Job | Transfer | Released) -> None:
        if isinstance(ended, list):
            self._add_tasks(ended)
        elif isinstance(ended, Transfer):
            self.keep(entries.transfer_record(ended, self.epoch))
        elif isinstance(ended, Released):
            self.keep(ReleaseRecord(ended.roots, ended.time - self.epoch))
        elif (record := entries.program_record(ended, self.epoch)) is not None:
            self.keep(record)

    def _add_tasks(self, jobs: list[TaskJob]) -> None:
        fields: list[Any] = []
        epoch, add_entry, option, worker, label = self.epoch, entries.add_entry, None, None, None
        for job in jobs:
            if job.worker is None or job.option is None:
                add_entry(fields, job, job.details.metered_joules)
                continue
            start = job.start - epoch
            if job.option is not option or job.worker is not worker or job.label is not label:
                option, worker, label = job.option, job.worker, job.label
                key = (label, job.signature.codelet.name, worker.name, worker.device.kind)
                total = self._totals.get(key) or self._new_total(key, start)
                has_energy = option.joules(0.0) is not None
            seconds = job.end - job.start
            is_known = has_energy or job.details is not NO_DETAILS
            joules = _joules(job.details, job.option, seconds) if is_known else None
            total.add(1, seconds, joules, start, job.end - epoch, job.held_bytes)
            add_entry(fields, job, joules)
        self.add_together(tuple(fields), len(jobs))

    def add_record(self, record: TransferRecord | RecoveryRecord) -> None:
        """Its times are as the engine's clock gave them."""
        self.keep(replace(record, start=record.start - self.epoch, end=record.end - self.epoch))

    def add_devices(self, devices: Sequence[Device]) -> None:
        self.run = replace(self.run, devices=(*self.run.devices, *map(description, devices)))
        self._contents = None

    def add_total(
        self, label: str | None, codelet: str, worker: Worker, tasks: int, seconds: float,
        joules: float | None, start: float, end: float, held_bytes: int,
    ) -> None:  # fmt: skip
        """Count some tasks of a compiled run. `add_together` keeps their records."""
        key, start = (label, codelet, worker.name, worker.device.kind), start - self.epoch
        total = self._totals.get(key) or self._new_total(key, start)
        total.add(tasks, seconds, joules, start, end - self.epoch, held_bytes)

    def add_together(self, kept: Replay | Reported | tuple[Any, ...], tasks: int) -> None:
        """Keep what several tasks' records are made from. It stands among the entries once for
        each of them, so that `limit` counts tasks."""
        self._entries += [kept] * min(tasks, self._limit)
        self.added += tasks
        if self._stream is not None:
            self._pass_on(itertools.repeat(kept, tasks))

    # Streaming

    def stream_to(self, path: Path) -> None:
        from startile.runtime.trace.stream import Stream  # Most programs store no trace.

        self._stream = Stream(path, self.run)

    def is_streaming_to(self, path: Path) -> bool:
        return (stream := self._stream) is not None and stream.is_at(path)

    def flush(self) -> None:
        self.catch_up()
        if (stream := self._stream) is not None:
            running = self.running()
            with stream.lock:
                count = len(self._unwritten)
                unwritten = [self._unwritten.popleft() for _ in range(count)]
                run = replace(self.run, peak_bytes=self._peak_bytes())
                stream.append(run, self._records(unwritten), running)

    def close(self) -> None:
        self.flush()
        self.catch_up, self.running = lambda: None, tuple  # The trace may outlive its engine.
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    # Reading

    @property
    def dropped(self) -> int:
        self.catch_up()
        return max(0, self.added - self._limit)

    @property
    def totals(self) -> dict[TotalKey, Total]:
        self.catch_up()
        return self._copy_totals()

    def _copy_totals(self) -> dict[TotalKey, Total]:
        return {TotalKey(*key): copy.copy(total) for key, total in self._totals.copy().items()}

    def peak_bytes(self) -> dict[str, int]:
        self.catch_up()
        return self._peak_bytes()

    def _peak_bytes(self) -> dict[str, int]:
        peaks = {} if self._topology is None else self._topology.peak_bytes()
        nodes = {device.name: device.node for device in self.run.devices}
        for key, total in self._copy_totals().items():
            if total.peak_bytes is not None:
                node = nodes[device_name(key.worker)]
                peaks[node] = max(peaks.get(node, 0), total.peak_bytes)
        return peaks

    def contents(self) -> Contents:
        self.catch_up()
        if (known := self._contents) is None or known[0] != self.added:
            added, records = self.added, self._records(self._entries.copy())
            links = {link: copy.copy(traffic) for link, traffic in self._links.copy().items()}
            dropped = max(0, added - self._limit)
            horizon = records[0].end if dropped and records else self._horizon
            run = replace(self.run, peak_bytes=self._peak_bytes(), dropped=dropped, horizon=horizon)
            known = self._contents = added, Contents(run, records, self._copy_totals(), links)
        return known[1]

    def joules_by(self, seconds: float) -> float | None:
        """All that has been used by then, if it is known. Far quicker than a summary."""
        totals = self.totals
        known = [total.joules for total in totals.values() if total.joules is not None]
        if len(known) < len(totals):
            return None
        on_links = sum([traffic.joules for traffic in self._links.copy().values()])
        return sum(known) + on_links + idle_joules(self.run.devices, totals, seconds)

    def keep(self, record: Record) -> None:
        """Its times count from `epoch`."""
        if isinstance(record, TransferRecord):
            count_transfer(self._links, record)
        self._entries.append(record)
        self.added += 1
        if self._stream is not None:
            self._pass_on([record])

    def _pass_on(self, more: Iterable[Any]) -> None:
        self._unwritten.extend(more)
        if len(self._unwritten) > _MOST_UNWRITTEN:
            self.flush()

    def _new_total(self, key: tuple[Any, ...], start: float) -> Total:
        if len(self._totals) >= _MAX_TOTALS:
            key = (_OTHER_LABELS, *key[1:])
        return self._totals.setdefault(key, Total(first_start=start))

    def _records(self, kept: Iterable[Any]) -> list[Record]:
        records: list[Record] = []
        for type_, alike in itertools.groupby(kept, type):
            if type_ is tuple:
                for _, repeats in itertools.groupby(alike, id):
                    fields, *others = repeats
                    latest = [*entries.entries_in(fields)][-1 - len(others) :]
                    records += map(entries.task_record, latest, itertools.repeat(self.epoch))
            elif type_ in (Replay, Reported):
                settings: Any = self.run.policy_settings or {}
                weights = settings.get("time", 1.0), settings.get("energy", 0.0)
                for _, repeats in itertools.groupby(alike, id):
                    replay, *others = repeats
                    records += replay.records(1 + len(others), self.epoch, weights)
            else:
                records += alike
        return records


def _joules(details: RunDetails, option: Option, seconds: float) -> float | None:
    """A task's energy: as metered, else as it reported, else as predicted."""
    joules = details.metered_joules
    if joules is None and details.report is not None:
        joules = details.report.joules
    if joules is None:
        joules = option.joules(seconds)
    return None if joules is None else joules + details.declined_joules
