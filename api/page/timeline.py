"""The timeline's data: a column for each property of the items, and the lanes that hold them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from startile.page.details import CHUNK_ITEMS
from startile.page.items import Items, Other
from startile.runtime.trace import (
    AcquireRecord,
    RecoveryRecord,
    TaskRecord,
    TransferRecord,
    WaitRecord,
)
from startile.runtime.trace.sections import marking_of
from startile.runtime.trace.totals import device_name
from startile.runtime.tracing import Trace

_MOST_ROWS = 4
"""The most rows that one lane gets for items that overlap in time. Further items are drawn over
others."""

_TIMED_AS = {"share": "estimated", "none": "not timed"}

Record = TaskRecord | Other


def of(trace: Trace, items: Items) -> dict[str, Any]:
    records = items.records
    item_of = {task.id: item for item, task in enumerate(items.tasks)}
    critical = [item_of[id] for id in trace.summary().critical_path if id in item_of]
    texts: dict[str | None, int] = {}

    def indices(column: Iterable[str | None]) -> list[int]:
        return [texts.setdefault(text, len(texts)) for text in column]

    return {
        "tasks": len(items.tasks),
        "id": [getattr(record, "id", None) for record in records],
        "name": indices(map(_name, records)),
        "label": indices(getattr(record, "label", None) for record in records),
        "texts": list(texts),
        "start": _rounded(record.start - items.origin for record in records),
        "end": _rounded(max(record.start, record.end) - items.origin for record in records),
        "predicted": _rounded(getattr(record, "predicted", None) or 0 for record in records),
        "troubled": [(item, word) for item, x in enumerate(records) if (word := _trouble(x))],
        "failures": [
            (item, (task.error or "").partition("\n")[0])
            for item, task in enumerate(items.tasks)
            if task.status == "failed"
        ],
        "earliest": items.earliest - items.origin,
        "critical": critical,
        "inexact": [
            (n, x)
            for n, one in enumerate(records)
            if (x := _TIMED_AS.get(getattr(one, "timing", "")))
        ],
        "lanes": [(0, "critical path", critical), *_lanes(trace, records)],
        "devices": [device.name for device in trace.devices],
        "timesAre": marking_of(trace.clock),
        "isWhole": trace.complete and not (trace.dropped or items.left_out),
        "chunkItems": CHUNK_ITEMS,
    }


def counters_of(trace: Trace, origin: float) -> list[dict[str, Any]]:
    marks = {"bytes": marking_of(trace.clock), "joules": trace.summary().energy_is}
    return [
        {
            "title": f"memory of {counter.name}" if counter.unit == "bytes" else counter.name,
            "unit": counter.unit,
            "mark": marks[counter.unit],
            "times": _rounded(counter.times - origin),
            "values": np.nan_to_num(counter.values).tolist(),
        }
        for counter in trace.counters
        if len(counter.times)
    ]


def _rounded(seconds: Iterable[float]) -> list[float]:
    """Round times to nanoseconds, which halves their digits. Infinity becomes zero, since JSON
    lacks it."""
    finite = np.nan_to_num(np.fromiter(seconds, float), posinf=0, neginf=0)
    return list(finite.round(9).tolist())


def _name(record: Record) -> str:
    if isinstance(record, TaskRecord):
        return record.codelet
    if isinstance(record, TransferRecord):
        return record.reason
    if isinstance(record, RecoveryRecord):
        return record.action
    if isinstance(record, WaitRecord):
        return "wait"
    return "acquire" if record.regions else "join"


def _trouble(record: Record) -> str | None:
    if isinstance(record, TaskRecord) and record.status != "done":
        return record.status
    return "given up" if isinstance(record, RecoveryRecord) and record.action == "lost" else None


def _lanes(trace: Trace, records: Sequence[Record]) -> Iterator[tuple[int, str, list[int]]]:
    """The timeline's lanes. Each has a name, its items, and the number of a group of lanes that
    share a background."""
    groups: dict[tuple[str, str], dict[str, list[int]]] = {
        ("device", device.name): {f"{device.name}:{i}": [] for i in range(device.workers)}
        for device in trace.devices
    }
    places = [*map(_place, records)]
    for group, lane in sorted(set(places)):
        groups.setdefault(group, {}).setdefault(lane, [])
    for item in sorted(range(len(records)), key=lambda item: records[item].start):
        group, lane = places[item]
        groups[group][lane].append(item)
    for number, lanes in enumerate(groups.values(), 1):
        for name, members in lanes.items():
            yield from ((number, name, row) for row in _rows(members, records))


def _place(record: Record) -> tuple[tuple[str, str], str]:
    """The record's group of lanes, and its lane. Groups are shown in the order of these keys."""
    if isinstance(record, TaskRecord):
        if record.worker is None:
            return ("idle", ""), "never ran"
        return ("device", device_name(record.worker)), record.worker
    if isinstance(record, TransferRecord):
        return ("link", ""), record.link
    if isinstance(record, AcquireRecord | WaitRecord):
        return ("program", ""), "program"
    return ("recovery", ""), f"recovery on {record.node}"


def _rows(members: list[int], records: Sequence[Record]) -> list[list[int]]:
    """Each item goes in the first row that is free by its start."""
    rows: list[list[int]] = [[] for _ in range(_MOST_ROWS)]
    ends = [-math.inf] * _MOST_ROWS
    for item in members:
        record = records[item]
        latest = max(record.start + 1e-9, min(ends))
        row = next(row for row, end in enumerate(ends) if end <= latest)
        rows[row].append(item)
        ends[row] = max(ends[row], record.end)
    return [rows[0], *filter(None, rows[1:])]
