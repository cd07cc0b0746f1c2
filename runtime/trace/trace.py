"""`Trace`: an observer of the core, bounded in memory.

Recording keeps an entry and adds to a total, and nothing more. Records are made from the entries
when someone asks for them.
"""

import os
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, overload

from startile.runtime import checks
from startile.runtime.devices import Device
from startile.runtime.errors import ArgumentError
from startile.runtime.job import Job, TaskJob
from startile.runtime.trace import chrome, entries
from startile.runtime.trace.chrome import Contents
from startile.runtime.trace.records import AcquireRecord, TaskRecord
from startile.runtime.trace.summary import Summary, Total, TotalKey, critical_paths, summarise

_MAX_TOTALS = 16_384
_OTHER_LABELS = "(other labels)"


class Trace:
    """The tasks of a run. Get one from `Runtime.trace` or `Trace.load`."""

    def __init__(self, contents: Contents, limit: int | None = None, epoch: float = 0.0) -> None:
        self._epoch = epoch
        self.clock, self.policy, self.devices = contents.clock, contents.policy, contents.devices
        self._entries: deque[Any] = deque(contents.records, limit)
        self._totals: dict[tuple[Any, ...], Total] = {**contents.totals}  # type: ignore[dict-item]
        self._added = contents.dropped + len(contents.records)
        self._records: tuple[int, list[TaskRecord | AcquireRecord], list[TaskRecord]] = -1, [], []

    @classmethod
    def observing(
        cls, devices: Sequence[Device], policy: object, limit: int, epoch: float
    ) -> "Trace":
        name = type(policy).__name__.lower()
        return cls(Contents("wall", name, tuple(devices), [], {}, dropped=0), limit, epoch)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        """Read back, whole, what `save` wrote."""
        return cls(chrome.read(checks.path("path", path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome Trace Event JSON, which Perfetto opens as it is."""
        path = checks.path("path", path)
        records, dropped, totals = self._materialise()[0], self.dropped, self._keyed_totals()
        chrome.write(
            path, Contents(self.clock, self.policy, self.devices, records, totals, dropped)
        )

    @property
    def tasks(self) -> list[TaskRecord]:
        """The latest tasks to end, in order of submission."""
        return self._materialise()[1].copy()

    @property
    def acquires(self) -> list[AcquireRecord]:
        return [record for record in self._materialise()[0] if isinstance(record, AcquireRecord)]

    @property
    def recorded(self) -> int:
        """How many tasks and acquires have ended. Cheap enough to poll."""
        return self._added

    @property
    def dropped(self) -> int:
        """How many older records made way. `summary` still counts their tasks."""
        return self._added - len(self._entries)

    @overload
    def summary(self, by: None = None) -> Summary: ...
    @overload
    def summary(self, by: str) -> dict[str | None, Summary]: ...
    def summary(self, by: str | None = None) -> Summary | dict[str | None, Summary]:
        """Of the whole run, or one for each "label", "kind", "codelet" or "worker"."""
        if by is not None and by not in TotalKey._fields:
            raise ArgumentError(f"by={by!r} is not one of {', '.join(TotalKey._fields)}")
        paths = critical_paths(self._materialise()[0], by)
        parts: dict[str | None, list[Total]] = defaultdict(list)
        for key, total in self._keyed_totals().items():
            parts[getattr(key, by) if by else None].append(total)

        def of(part: str | None) -> Summary:
            workers = sum(d.workers for d in self.devices if by != "kind" or d.kind == part)
            workers = 1 if by == "worker" else workers
            return summarise(parts[part], paths.get(part, 0.0), workers, self.clock)

        return {part: of(part) for part in parts} if by else of(None)

    def clear(self) -> None:
        """Forget every record and total."""
        self._entries, self._totals = deque(maxlen=self._entries.maxlen), {}
        self._added, self._records = 0, (-1, [], [])

    def _add(self, job: Job) -> None:
        if not isinstance(job, TaskJob):
            if job.views:  # A plain wait is no part of the program's graph.
                self._entries.append(entries.acquire_entry(job))
                self._added += 1
            return
        self._entries.append(entries.task_entry(job))
        self._added += 1
        if (worker := job.worker) is not None:
            signature, start, end = job.signature, job.start, job.end
            key = (job.label, signature.codelet.name, worker.name, worker.device.kind)
            total = self._totals.get(key) or self._new_total(key, start)
            total.tasks += 1
            total.busy += end - start
            total.last_end = end - self._epoch  # One worker's tasks end in order.
            if total.joules is not None:
                total.joules = None if signature.joules is None else total.joules + signature.joules

    def _new_total(self, key: tuple[Any, ...], start: float) -> Total:
        if len(self._totals) >= _MAX_TOTALS:
            key = (_OTHER_LABELS, *key[1:])
        return self._totals.setdefault(key, Total(first_start=start - self._epoch))

    def _keyed_totals(self) -> dict[TotalKey, Total]:
        return {TotalKey(*key): total for key, total in self._totals.copy().items()}

    def _materialise(self) -> tuple[list[TaskRecord | AcquireRecord], list[TaskRecord]]:
        """All records in order of completion, and the tasks in order of submission."""
        if self._records[0] != (added := self._added):
            records = [
                entries.record(entry, self._epoch) if isinstance(entry, tuple) else entry
                for entry in self._entries.copy()
            ]
            tasks = sorted((r for r in records if isinstance(r, TaskRecord)), key=lambda r: r.id)
            self._records = added, records, tasks
        return self._records[1:]

    def __repr__(self) -> str:
        return f"<Trace of {len(self._entries)} records, {self.dropped} dropped>"
