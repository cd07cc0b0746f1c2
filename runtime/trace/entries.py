"""Entries: finished jobs in the form that is cheapest to keep, and records made from them.

An entry is a tuple of numbers, text, and shared tuples of them. It keeps no data or exception
alive, and Python's garbage collector stops visiting it, so a full trace does not slow the program.
"""

from operator import attrgetter
from typing import Any

from startile.runtime.data.root import Region, region_bytes
from startile.runtime.job import Job, Score, TaskJob
from startile.runtime.signature import Place
from startile.runtime.trace.records import AcquireRecord, Candidate, RegionRecord, TaskRecord

Entry = tuple[Any, ...]

_region = attrgetter("region")


def task_entry(job: TaskJob) -> Entry:
    option, worker, failure, group = job.option, job.worker, job.failure, job.group_key
    return (
        job.signature.outline, job.id, job.label, job.submitted, job.ready, job.start, job.end,
        option and option.index, worker and worker.name, job.reason, job.priority,
        group if group is None or type(group) is int else str(group), job.tag,
        failure and (failure.task, failure.message), len(job.scores),
        *job.scores, *map(_region, job.views), *job.dependencies,
    )  # fmt: skip


def acquire_entry(job: Job) -> Entry:
    times = job.submitted, job.start, job.end
    return None, job.id, job.label, times, job.dependencies, job.views[0].region, job.modes[0].name


def record(entry: Entry, epoch: float) -> TaskRecord | AcquireRecord:
    if entry[0] is not None:
        return _task_record(entry, epoch)
    _, id, label, times, dependencies, region, mode = entry
    submitted, start, end = (time - epoch for time in times)
    regions = (_region_record(region, mode),)
    return AcquireRecord(id, label, submitted, start, end, tuple(sorted(dependencies)), regions)


def _task_record(entry: Entry, epoch: float) -> TaskRecord:
    (
        outline, id, label, submitted, ready, start, end,
        chosen, worker, reason, priority, group, tag, failure, score_count, *tail,
    ) = entry  # fmt: skip
    codelet, footprint, footprint_text, modes, cost, joules, options, refusals = outline
    scores, tail = tail[:score_count], tail[score_count:]
    regions, dependencies = tail[: len(modes)], tail[len(modes) :]
    scored = [  # A skipped task may never have been scored.
        _candidate(options[i], score, joules, i == chosen) for i, score in enumerate(scores)
    ]
    winner = None if chosen is None else scored[chosen]
    return TaskRecord(
        id=id,
        codelet=codelet,
        implementation=winner.implementation if winner else None,
        worker=worker,
        kind=winner.kind if winner else None,
        footprint=footprint,
        footprint_text=footprint_text,
        label=label,
        submitted=submitted - epoch,
        ready=ready - epoch,
        start=start - epoch,
        end=end - epoch,
        predicted=winner.duration if winner else None,
        energy=joules if winner else None,
        candidates=(*scored, *(_refusal(*refusal) for refusal in refusals)),
        reason=reason,
        dependencies=tuple(sorted(dependencies)),
        regions=tuple(map(_region_record, regions, modes)),
        priority=priority,
        group=group,
        cost=dict(cost),
        tag=tag,
        status="done" if failure is None else "failed" if failure[0] == id else "skipped",
        error=failure[1] if failure else None,
    )


def _candidate(place: Place, score: Score, joules: float | None, chosen: bool) -> Candidate:
    duration, source, wait, transfer, rest, fitness = score
    return Candidate(*place, chosen, None, duration, source, wait, transfer, rest, joules, fitness)


def _refusal(place: Place, reason: str) -> Candidate:
    return Candidate(*place, ruled_out=reason)


def _region_record(region: Region, mode: str) -> RegionRecord:
    (root, root_shape, _), offset, shape, strides, _ = region
    return RegionRecord(root, root_shape, offset, shape, strides, mode, region_bytes(region))
