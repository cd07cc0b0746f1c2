"""The stored trace: Chrome's Trace Event JSON, with one event to a line.

    {"otherData":{"startile":{"format_version":1,"streaming":false,"run":{...}}},"traceEvents":[
    {"cat":"row",...}
    ,{"cat":"task","ph":"X",...,"args":{the whole record}}
    ]}

Each record that takes time is a complete ("X") event on a row. The arrows and counters are for
Perfetto alone: they follow from the records, and are not read back. A stream has no totals, and
tells of changes to the run in "run" events.
"""

import gzip
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from startile.runtime.base.atomic import replacing
from startile.runtime.trace.contents import Contents, Run
from startile.runtime.trace.counters import Counters
from startile.runtime.trace.records import (
    AcquireRecord,
    Record,
    RecoveryRecord,
    ReleaseRecord,
    TaskRecord,
    TransferRecord,
    WaitRecord,
)
from startile.runtime.trace.totals import Total, TotalKey, Traffic

FORMAT_VERSION = 1
TAIL = b"\n]}\n"

CATEGORIES: dict[type, str] = {
    TaskRecord: "task",
    AcquireRecord: "acquire",
    WaitRecord: "wait",
    ReleaseRecord: "release",
    TransferRecord: "transfer",
    RecoveryRecord: "recovery",
}
DECORATIONS = ("row", "dependency", "counter")

_MOST_ARROWS = 200_000
_CHUNK = 4096
_POINTS_IN_A_CHUNK = 512
_MICROSECONDS = 1e6
_INSIDE = 0.001
"""Perfetto binds an arrow to the slice around its end, so the end lies this many microseconds
inside."""


class Header(Struct, omit_defaults=True):
    format_version: int
    streaming: bool
    """Whether the file is a stream that has not been closed."""
    run: Run
    totals: list[tuple[TotalKey, Total]] | None = None
    links: list[Traffic] | None = None


class Running(Struct):
    """The tasks that had yet to end."""

    tasks: Sequence[TaskRecord]


def write(path: Path, contents: Contents) -> None:
    run, records = contents.run, contents.records
    totals, links = [*contents.totals.items()], [*contents.links.values()]
    events = Events(run)
    with replacing(path) as draft, draft.open("wb") as plain:
        is_packed = path.suffix == ".gz"
        with gzip.GzipFile("", "wb", 3, plain, mtime=0) if is_packed else plain as file:
            file.write(opening(Header(FORMAT_VERSION, not contents.complete, run, totals, links)))
            file.writelines(events.encode(run, records))
            file.write(running_line(contents.running) + TAIL)


def running_line(tasks: Sequence[TaskRecord]) -> bytes:
    event = {"cat": "running", "ph": "M", "name": "running", "pid": 1, "args": Running(tasks)}
    return _lines([event]) if tasks else b""


def opening(header: Header) -> bytes:
    """The start of a file, up to and including a first event, so that each later event starts with
    a comma."""
    process = {"cat": "row", "ph": "M", "name": "process_name", "pid": 1}
    name = f"Startile, {header.run.policy}, {header.run.marking} times"
    first = _json({**process, "args": {"name": name}})
    return b'{"otherData":%s,"traceEvents":[\n%s' % (_json({"startile": header}), first)


class Events:
    """Turns records into events, any number at a time, in order of completion."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._rows: dict[str, int] = {}
        self._row_ends: dict[str, float] = {}
        self._counters = Counters()
        self._sources: dict[int, tuple[int, float]] = {}
        """The row and time at which an arrow from each task starts, by the task's id."""
        self._arrows = 0

    def encode(self, run: Run, records: Sequence[Record]) -> Iterator[bytes]:
        if run != self._run:
            self._run = run
            yield _lines([{"cat": "run", "ph": "M", "name": "startile", "pid": 1, "args": run}])
        for first in range(0, len(records), _CHUNK):
            chunk, events = records[first : first + _CHUNK], list[dict[str, Any]]()
            for record in chunk:
                self._add(record, events)
            yield _lines([*events, *self._counts(chunk)])

    def _add(self, record: Record, events: list[dict[str, Any]]) -> None:
        if isinstance(record, ReleaseRecord):
            events.append(
                {"cat": "release", "ph": "M", "name": "release", "pid": 1, "args": record}
            )
            return
        name, title = _name_and_row(record)
        title = self._lane(title, record)
        if (row := self._rows.get(title)) is None:
            row = self._rows[title] = len(self._rows) + 1
            label = {"cat": "row", "ph": "M", "name": "thread_name", "pid": 1, "tid": row}
            events.append({**label, "args": {"name": title}})
        start, end = round(record.start * _MICROSECONDS, 3), round(record.end * _MICROSECONDS, 3)
        events.append({
            "cat": CATEGORIES[type(record)], "ph": "X", "name": name, "pid": 1, "tid": row,
            "ts": start, "dur": round(end - start, 3), "args": record,
        })  # fmt: skip
        if self._arrows < _MOST_ARROWS and isinstance(record, TaskRecord | AcquireRecord):
            inside = _INSIDE if end - start > 2 * _INSIDE else 0.0
            for source in filter(None, map(self._sources.get, record.dependencies)):
                self._arrows += 1
                arrow = {"cat": "dependency", "name": "dependency", "id": self._arrows, "pid": 1}
                events.append({**arrow, "ph": "s", "tid": source[0], "ts": source[1]})
                target = round(start + inside, 3)
                events.append({**arrow, "ph": "f", "bp": "e", "tid": row, "ts": target})
            self._sources[record.id] = row, round(end - inside, 3)
            if len(self._sources) > 2 * _MOST_ARROWS:  # A stream may go on for ever.
                self._sources = dict(itertools.islice(self._sources.items(), _MOST_ARROWS, None))

    def _lane(self, title: str, record: Record) -> str:
        """The title of a row that is free for `record`. Perfetto drops a slice that partly overlaps
        another on its row, which only a worker's slices never do."""
        if type(record) is TaskRecord:
            return title
        titles = itertools.chain([title], (f"{title} ({n})" for n in itertools.count(2)))
        lane = next(one for one in titles if self._row_ends.get(one, -1e100) <= record.start)
        self._row_ends[lane] = record.end
        return lane

    def _counts(self, chunk: Sequence[Record]) -> Iterator[dict[str, Any]]:
        for name, unit, times, values in self._counters.advance(self._run, chunk):
            changes = np.flatnonzero(np.diff(values, prepend=np.nan))
            some = changes[:: -(-len(changes) // _POINTS_IN_A_CHUNK)]
            title = name if unit == "joules" else f"memory of {name}"
            for i in sorted({*some.tolist(), int(values.argmax()), len(values) - 1}):
                yield {
                    "cat": "counter", "ph": "C", "name": title, "pid": 1,
                    "ts": round(times[i] * _MICROSECONDS, 3), "args": {unit: values[i]},
                }  # fmt: skip


def _name_and_row(record: Record) -> tuple[str, str]:
    if isinstance(record, TaskRecord):
        return record.codelet, record.worker or "never ran"
    if isinstance(record, TransferRecord):
        return record.reason, record.link
    if isinstance(record, RecoveryRecord):
        return record.action, f"recovery on {record.node}"
    return f"wait for {record.reason}" if isinstance(record, WaitRecord) else "acquire", "program"


def _plain(value: Any) -> Any:
    """Convert NumPy's scalars, which a user's policy may have put in a record, to Python's."""
    return value.item() if isinstance(value, np.generic) else str.__str__(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)


def _json(value: Any) -> bytes:
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:  # A lone surrogate, as in a file's name. JSON can escape it.
        plain = msgspec.to_builtins(value, enc_hook=_plain)
        finite = json.loads(json.dumps(plain), parse_constant=lambda _: None)
        return json.dumps(finite, separators=(",", ":")).encode()


def _lines(events: Sequence[dict[str, Any]]) -> bytes:
    return b"\n,".join([b"", *map(_json, events)])
