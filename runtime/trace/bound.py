"""A lower bound on makespan: the larger of two, neither of which counts transfers or overhead.

One is the longest chain of dependencies, with each task where it is fastest. The other is the
linear program that divides the tasks among unequal workers so that all finish together, as in
StarPU. Durations are those of `durations.py`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from startile.runtime.trace.durations import Durations
from startile.runtime.trace.records import AcquireRecord, Record, TaskRecord

Step = TaskRecord | AcquireRecord

_STEP = math.log(1.02)
_MOST_KINDS = 2000
_NEVER = 1e9
"""The slowdown that stands for infinity, on a device that cannot run a task."""


class Bound(NamedTuple):
    work_seconds: float
    chain_seconds: float
    chain: list[TaskRecord]

    @property
    def seconds(self) -> float:
        return max(self.work_seconds, self.chain_seconds)


def split(records: Iterable[Record], by: str) -> dict[str | None, list[Step]]:
    """The tasks that share each value of the field `by`, with the acquires that follow them."""
    parts: dict[str | None, list[Step]] = defaultdict(list)
    parts_of: dict[int, Iterable[str | None]] = {}
    for record in records:
        if isinstance(record, TaskRecord):
            parts_of[record.id] = (getattr(record, by),)
        elif isinstance(record, AcquireRecord):
            parts_of[record.id] = {p for id in record.dependencies for p in parts_of.get(id, ())}
        else:
            continue
        for part in parts_of[record.id]:
            parts[part].append(record)
    return parts


def lower_bound(
    records: Iterable[Record], durations: Durations, workers: Mapping[str, int]
) -> Bound:
    """The bound for `records`, which are in order of completion. `workers` has the number of
    workers of each device model."""
    steps = [step for step in records if isinstance(step, (TaskRecord, AcquireRecord))]
    ran = [step for step in steps if isinstance(step, TaskRecord) and step.worker is not None]
    if not ran or not workers:
        return Bound(0.0, 0.0, [])
    seconds = _by_model(ran, durations, [*workers])
    fastest = seconds.min(axis=1)
    by_id = durations.took
    if len(workers) > 1:
        by_id = dict(zip([task.id for task in ran], fastest.tolist(), strict=True))
    chain = _longest_chain(steps, by_id)
    return Bound(_shared_work(seconds, fastest, np.array([*workers.values()])), *chain)


def _by_model(tasks: list[TaskRecord], durations: Durations, models: list[str]) -> np.ndarray:
    """The seconds of each task (rows) on each device model (columns), infinite where it cannot run.
    An unknown duration is taken to be the one that the task had."""
    took = [durations.took[task.id] for task in tasks]
    if len(models) == 1:
        return np.array(took)[:, None]
    columns, width = {model: i for i, model in enumerate(models)}, len(models)
    cells = [math.inf] * (len(tasks) * width)
    for row, task in enumerate(tasks):
        own = None
        for candidate in task.candidates:
            if candidate.ruled_out is None and candidate.device in columns:
                cell = row * width + columns[candidate.device]
                if candidate.chosen:
                    own = cell
                elif (seconds := durations.on(task, candidate)) is None:
                    cells[cell] = min(cells[cell], took[row])
                elif seconds < cells[cell]:
                    cells[cell] = seconds
        cells[row * width if own is None else own] = took[row]
    return np.array(cells).reshape(len(tasks), width)


def _longest_chain(
    steps: Sequence[Step], seconds: Mapping[int, float]
) -> tuple[float, list[TaskRecord]]:
    lengths: dict[int, float] = {}
    for step in steps:
        longest = 0.0
        for id in step.dependencies:
            if (length := lengths.get(id, 0.0)) > longest:
                longest = length
        lengths[step.id] = longest + seconds.get(step.id, 0.0)
    wanted: int | None = max(lengths, key=lengths.__getitem__)
    length, chain = max(lengths.values()), []
    for step in reversed(steps):
        if step.id == wanted:
            if isinstance(step, TaskRecord):
                chain.append(step)
            before = step.dependencies
            if len(before) == 1:
                wanted = before[0]
            else:
                wanted = max(before, key=lambda id: lengths.get(id, -1.0), default=None)
    return length, chain[::-1]


def _shared_work(seconds: np.ndarray, fastest: np.ndarray, workers: np.ndarray) -> float:
    """The least time in which the workers could do the tasks, if those could be split at will."""
    used = np.isfinite(seconds).any(axis=0)
    if used.sum() == 1 or not fastest.any():
        return float(fastest.sum() / workers[used].sum())
    seconds, fastest = seconds[fastest > 0][:, used], fastest[fastest > 0]
    slowdowns = np.minimum(seconds, _NEVER * fastest[:, None]) / fastest[:, None]
    return _solve(*_kinds(slowdowns, fastest), workers[used])


def _kinds(slowdowns: np.ndarray, work: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merges tasks that are slowed about alike on each model. Taking their least slowdowns keeps
    the result a bound, so it does not matter if two unlike rows happen to hash alike."""
    logarithms, step = np.log(slowdowns), _STEP
    mixer = np.random.default_rng(0).integers(1 << 40, size=slowdowns.shape[1])
    while True:
        hashes, kinds = np.unique((logarithms / step).astype(int) @ mixer, return_inverse=True)
        if len(hashes) <= _MOST_KINDS:
            break
        step *= 2
    least = np.full((len(hashes), slowdowns.shape[1]), _NEVER)
    np.minimum.at(least, kinds, slowdowns)
    return least, np.bincount(kinds, work)


def _solve(slowdowns: np.ndarray, work: np.ndarray, workers: np.ndarray) -> float:
    """Minimise T, where x[k, m] is the share of all the work that is of kind k and runs on m:

    sum over m of x[k, m] = work[k],    sum over k of x[k, m] * slowdown[k, m] <= workers[m] * T
    """
    from scipy.optimize import linprog  # Slow to import.
    from scipy.sparse import coo_array, hstack

    kinds, models = np.nonzero(slowdowns < _NEVER / 2)
    columns, total = np.arange(len(kinds)), work.sum()
    shares = coo_array((np.ones(len(kinds)), (kinds, columns)), (len(work), len(kinds) + 1))
    loads = coo_array((slowdowns[kinds, models], (models, columns)), (len(workers), len(kinds)))
    loads = hstack([loads, coo_array(-workers[:, None])])
    objective = np.append(np.zeros(len(kinds)), 1.0)
    result = linprog(objective, loads, np.zeros(len(workers)), shares, work / total)
    return float(total * (result.fun if result.success else 1 / workers.sum()))
