"""Telling the trace and the cost models of compiled runs, from the logs that the executor wrote.

That takes longer than a short task does. So runs wait to be reported, and those that follow each
other alike are added up together.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.devices import Worker
from startile.runtime.graphs.compiled import CompiledGraph, Tables
from startile.runtime.graphs.parameters import Values
from startile.runtime.graphs.tables import Log, Sum
from startile.runtime.trace.records import ReleaseRecord, WaitRecord
from startile.runtime.trace.replays import Replay, RunLog


class Setting(NamedTuple):
    """What runs must have in common to be reported together."""

    compiled: CompiledGraph
    tables: Tables
    values: Values
    label: str | None
    workers: tuple[Worker, ...]
    failure: tuple[int | None, str] | None
    """Why the run stopped early: the id of the task that failed, if one did, and the message."""


def report(runs: Iterable[tuple[Any, list[RunLog]]]) -> None:
    """Each has the fields of a `Setting`, and some logs. No other thread may be in the core."""
    for fields, alike in groupby(runs, itemgetter(0)):
        setting, logs = Setting(*fields), [log for _, some in alike for log in some]
        if setting.failure is None or setting.compiled.root_ids is not None:
            _report(setting, logs)
        else:
            for log in logs:
                _report(setting, [log])


def take_ids(ids: Iterator[int], count: int) -> int:
    """The first of so many consecutive ids, which no other thread can come between."""
    return next(ids) if count == 1 else next(islice(ids, count - 1, None)) - count + 1


def succeeded(log: np.ndarray) -> np.ndarray:
    """For each row, whether its task ran to its end and did not fail."""
    done: np.ndarray = (log[:, Log.END] != 0) & (log[:, Log.STATUS] == 0)
    return done


def _report(setting: Setting, runs: list[RunLog]) -> None:
    compiled, tables, values, label, workers, failure = setting
    engine, described = compiled.engine, tables.description
    kinds, recorder = described.kinds, engine.recorder
    shares = [described.work(kind.task, values) if described.work else 1.0 for kind in kinds]
    predictions = [kind.option.predict() for kind in kinds]
    if described.work:
        predictions = [(x and x * n, how) for (x, how), n in zip(predictions, shares, strict=True)]
    held_bytes, succeeded_tasks = engine.core.budget.reserved_bytes + compiled.arena.nbytes, 0

    log = runs[0][-1] if len(runs) == 1 else np.concatenate([run[-1] for run in runs])
    sums = np.zeros((len(kinds), len(workers), len(Sum)), np.int64)
    compiled.executor.add_up((log, described.row_kinds, sums))
    used = sums[..., Sum.TASKS].nonzero()
    for kind, thread, (ran, busy, start, end) in zip(
        *map(np.ndarray.tolist, (*used, sums[used])), strict=True
    ):
        (own_label, codelet, option, _), seconds = kinds[kind], 1e-9 * busy
        if not compiled.only_launches:
            option.history.learn(option.size * shares[kind], seconds / ran, ran)
            engine.models.unsaved.add(option.history)
        each = option.joules(seconds / ran)
        recorder.add_total(
            own_label or label, codelet, workers[thread], ran, seconds, each and each * ran,
            1e-9 * start, 1e-9 * end, held_bytes,
        )  # fmt: skip
        succeeded_tasks += ran
    compiled.is_calibrated = compiled.only_launches or all(
        kind.option.history.calibrated for kind in kinds
    )

    compile_seconds, compiled.lowering.compile_seconds = compiled.lowering.compile_seconds, None
    replay = partial(
        Replay, described.planned(values), label=label, workers=workers, predictions=predictions,
        held_bytes=held_bytes, only_launches=compiled.only_launches,
    )  # fmt: skip
    if compiled.root_ids is not None:  # The core takes over what a captured graph has left.
        kept = replay(runs, compiled.root_ids, compile_seconds=compile_seconds, failure=None)
        recorder.add_together(kept, succeeded_tasks)
        return
    slots, tasks = len(compiled.graph.slots), compiled.graph.tasks
    first_root = take_ids(engine.root_ids, slots * len(runs))
    if len(tasks) == 1:
        kept = replay(runs, first_root, compile_seconds=compile_seconds, failure=failure)
        recorder.add_together(kept, len(runs))
        return
    # A call of several tasks also lets go of its temporaries, and waits for its last tasks.
    temporaries, epoch = sorted(compiled.arena.offsets), recorder.epoch
    last = sorted({*range(len(tasks))}.difference(*[task.dependencies for task in tasks]))
    for root, run in zip(count(first_root, slots), runs):
        kept = replay([run], root, compile_seconds=compile_seconds, failure=failure)
        recorder.add_together(kept, len(tasks))
        first_id, submitted, ended, _ = run
        if temporaries:
            recorder.keep(ReleaseRecord(tuple([root + n for n in temporaries]), submitted - epoch))
        ids = tuple([first_id + n for n in last])
        recorder.keep(WaitRecord("tasks", submitted - epoch, ended - epoch, ids))
        compile_seconds = None  # Only the first run waited for the compiler.
