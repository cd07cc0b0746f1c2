"""What the page says of the chosen item. It comes in chunks, so that a click unpacks only one."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from startile.page.items import Items, Other
from startile.runtime.trace import AcquireRecord, TransferRecord, WaitRecord
from startile.runtime.trace.sections import Section, size
from startile.runtime.tracing import Trace

CHUNK_ITEMS = 256

_WAITED_UNTIL = {
    "tasks": "some tasks had ended",
    "results": "its results had been written back",
    "window": "the window of unfinished tasks had room",
    "replay": "a compiled graph had run",
}

_TIMINGS = {
    "own": "",
    "share": " Its time is its share, by bytes, of a larger transfer's.",
    "none": " It was not timed.",
}


class Details(NamedTuple):
    sections: list[Section]
    """The sections of the item's explanation. The first one's title names the item."""
    before: Sequence[int]
    """The ids of the tasks and acquires that the item waited for."""
    after: Sequence[int]
    """The ids of the tasks and acquires that waited for the item."""
    held_by: dict[str, int] = {}  # noqa: RUF012
    """For a task, the id of the last task that it waited for, by the `reason` of each wait."""


def chunks(trace: Trace, items: Items) -> Iterator[list[Details]]:
    each = _of_each(trace, items)
    while chunk := list(itertools.islice(each, CHUNK_ITEMS)):
        yield chunk


def _of_each(trace: Trace, items: Items) -> Iterator[Details]:
    after_acquire: dict[int, list[int]] = defaultdict(list)
    for task in items.tasks:
        why = trace.explain(task.id)
        held_by = {wait.reason: wait.task for wait in why.waits if wait.task is not None}
        yield Details(why.sections(), why.dependencies, why.dependants, held_by)
        for id in task.dependencies:
            if id < 0:
                after_acquire[id].append(task.id)
    for other in items.others:
        yield _of_other(other, after_acquire)


def _of_other(record: Other, after_acquire: dict[int, list[int]]) -> Details:
    if isinstance(record, TransferRecord):
        route = f"from {record.source or 'its initial value'} to {record.destination}"
        line = (
            f"It took {size(record.bytes)} of array {record.root} {route}.{_TIMINGS[record.timing]}"
        )
        after = [] if record.task is None else [record.task]
        return Details([Section(f"Transfer: {record.reason}", (line,))], [], after)
    if isinstance(record, AcquireRecord):
        held = [f"{size(x.bytes)} of array {x.root} in mode {x.mode}" for x in record.regions]
        verb = "held" if record.borrowed else "waited for"
        line = f"The program {verb} {', and '.join(held)}." if held else "It joins a commute round."
        sections = [Section("Acquire" if held else "Join", (line,))]
        return Details(sections, record.dependencies, after_acquire[record.id])
    if isinstance(record, WaitRecord):
        line = f"The program was blocked until {_WAITED_UNTIL[record.reason]}."
        return Details([Section("Wait", (line,))], record.dependencies, [])
    return Details([Section(f"Recovery: {record.action}", (record.cause,))], [], record.tasks)
