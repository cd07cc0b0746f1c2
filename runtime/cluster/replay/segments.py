"""Cutting each worker's tasks into *segments*, with messages between them.

All workers keep to one order of the tasks, in which a message is sent before it is received. So
none can wait for ever. A task that overwrites a box comes after all that read it, on any worker, so
a message may be received anywhere between its writers and its readers.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from startile.runtime.cluster.replay.dataflow import Dataflow, Read
from startile.runtime.cluster.replay.partition import MESSAGE_SECONDS, Schedule, message_seconds
from startile.runtime.cluster.replica_map import ReplicaMap, Use
from startile.runtime.cluster.worker_state import RemoteDevice
from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.boxmap import BoxMap


class Piece(NamedTuple):
    """A box that one worker sends another."""

    writer: int
    use: Use
    """That of its reader."""
    box: Box


@dataclass(slots=True, eq=False)
class Message:
    source: RemoteDevice
    target: RemoteDevice
    sent_after: int
    """A position in the order of all tasks."""
    received_before: int
    """Likewise. The number of tasks stands for the end of the run."""
    pieces: list[Piece] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum([use.replica_map.nbytes(box) for _, use, box in self.pieces])


class Segment(NamedTuple):
    receives: list[Message]
    tasks: list[int]
    sends: list[Message]


def cut(flow: Dataflow, schedule: Schedule, until: Use | None) -> dict[RemoteDevice, list[Segment]]:
    """Each worker's segments for one run. After them, each has what the next run starts from, and
    `until`."""
    sends: dict[int, list[Message]] = defaultdict(list)
    receives: dict[tuple[RemoteDevice, int], list[Message]] = defaultdict(list)
    end = len(schedule.order)
    last_sends: dict[RemoteDevice, list[Message]] = defaultdict(list)
    for message in _messages(flow, schedule, until):
        is_last = message.sent_after == end
        (last_sends[message.source] if is_last else sends[message.sent_after]).append(message)
        receives[message.target, message.received_before].append(message)

    found = {device: [Segment([], [], [])] for device in schedule.devices}
    for position, task in enumerate(schedule.order):
        segments = found[device := schedule.devices[task]]
        awaited = receives.get((device, position), [])
        if segments[-1].sends or (awaited and segments[-1].tasks):
            segments.append(Segment([], [], []))
        segments[-1].receives.extend(awaited)
        segments[-1].tasks.append(task)
        segments[-1].sends.extend(sends.get(position, ()))
    for device, segments in found.items():
        segments[-1].sends.extend(last_sends[device])
        if awaited := receives.get((device, end), []):
            segments.append(Segment(awaited, [], []))
    return found


def _messages(flow: Dataflow, schedule: Schedule, until: Use | None) -> Iterator[Message]:
    """The messages of each pair of workers, in the order in which both handle them."""
    by_pair: dict[tuple[RemoteDevice, RemoteDevice], list[Message]] = defaultdict(list)
    for single in _pieces(flow, schedule, until):
        by_pair[single.source, single.target].append(single)
    for (source, target), singles in by_pair.items():
        messages = _joined(singles, schedule)
        earliest = len(schedule.order)
        for message in reversed(messages):
            earliest = message.received_before = min(earliest, message.received_before)
        yield from messages
        if (target, source) not in by_pair:  # Or the source could run ahead without limit.
            yield Message(target, source, len(schedule.order), len(schedule.order))


def _pieces(flow: Dataflow, schedule: Schedule, until: Use | None) -> Iterator[Message]:
    """A message for each box that a worker reads and lacks."""
    devices, order = schedule.devices, schedule.order
    positions = {task: position for position, task in enumerate(order)}
    wanted = [
        (devices[task], len(order) if read.is_carried else positions[task], read)
        for task in order
        for read in flow.reads[task]
    ]
    for device in dict.fromkeys(devices) if until is not None else ():
        assert until is not None
        ((box, writer),) = flow.last_writers(until.replica_map, until.box)
        wanted.append((device, len(order), Read(until, box, writer, True)))
    wanted.sort(key=lambda item: item[1])
    received: dict[tuple[RemoteDevice, ReplicaMap], BoxMap[int | None]] = {}
    for target, position, (use, box, writer, _) in wanted:
        if writer is None or devices[writer] is target:
            continue
        if (writers := received.get(key := (target, use.replica_map))) is None:
            writers = received[key] = BoxMap(boxes.lengths(use.replica_map.whole), None)
        if lacking := [Piece(writer, use, x) for x, held in writers.items(box) if held != writer]:
            writers.put(box, writer)
            yield Message(devices[writer], target, positions[writer], position, lacking)


def _joined(singles: Sequence[Message], schedule: Schedule) -> list[Message]:
    """Join the messages of one pair of workers, where that is predicted to hold up no reader."""
    order, messages, needed_at = schedule.order, list[Message](), math.inf
    for single in sorted(singles, key=lambda message: message.sent_after):
        position = single.received_before
        its_need = schedule.starts[order[position]] if position < len(order) else math.inf
        last = messages[-1] if messages else None
        if last is not None and single.sent_after < last.received_before:
            delay = message_seconds(single.source, single.target, single.nbytes)
            arrival = schedule.ends[order[single.sent_after]] + delay
            if single.sent_after == last.sent_after or arrival <= needed_at + MESSAGE_SECONDS:
                last.sent_after, last.pieces = single.sent_after, last.pieces + single.pieces
                last.received_before = min(last.received_before, position)
                needed_at = min(needed_at, its_need)
                continue
        messages.append(single)
        needed_at = its_need
    return messages
