"""A lower bound on makespan: the larger of two, neither of which counts transfers or overhead.

One is the critical path, with each task where it is fastest. The other is the linear program that
divides the tasks among unequal workers so that all finish together, as in StarPU.
A task takes what it took on the model of device where it ran, and elsewhere what was predicted.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from startile.runtime.trace.records import AcquireRecord, Record, TaskRecord

Step = TaskRecord | AcquireRecord
Durations = dict[str, float]
"""Of one task, by device model."""

_STEP = math.log(1.02)
_MOST_KINDS = 2000


def split(records: Iterable[Record], by: str | None) -> dict[str | None, list[Step]]:
    """The tasks that share each value of the field `by`, with the acquires that follow them."""
    parts: dict[str | None, list[Step]] = defaultdict(list)
    parts_of: dict[int, set[str | None]] = {}
    for record in records:
        if isinstance(record, TaskRecord):
            parts_of[record.id] = {getattr(record, by) if by else None}
        elif isinstance(record, AcquireRecord):
            parts_of[record.id] = {p for id in record.dependencies for p in parts_of.get(id, ())}
        else:
            continue
        for part in parts_of[record.id]:
            parts[part].append(record)
    return parts


def lower_bound(steps: Sequence[Step], workers: Mapping[str, int]) -> float:
    """`steps` are in order of completion. `workers` counts them by device model."""
    ran = [step for step in steps if isinstance(step, TaskRecord) and step.worker is not None]
    took = steady_seconds(ran)
    tasks = {task.id: _durations(task, took[task.id], workers) for task in ran}
    fastest = {id: min(task.values(), default=0.0) for id, task in tasks.items()}
    return max(_critical_path(steps, fastest), _shared_work([*tasks.values()], workers))


def steady_seconds(tasks: Sequence[TaskRecord]) -> dict[int, float]:
    """What each task took. One that compiled counts as the quickest like it, if there is one."""
    quickest: dict[tuple[str, str | None, str], float] = {}
    keys = [(task.codelet, task.implementation, task.footprint) for task in tasks]
    for task, key in zip(tasks, keys, strict=True):
        quickest[key] = min(task.end - task.start, quickest.get(key, math.inf))
    return {
        task.id: quickest[key] if task.compiled else task.end - task.start
        for task, key in zip(tasks, keys, strict=True)
    }


def _durations(task: TaskRecord, took: float, models: Mapping[str, int]) -> Durations:
    """Where nothing was predicted, it is taken to be as fast as anywhere."""
    able = [c for c in task.candidates if c.ruled_out is None and c.device in models]
    fastest = min([took, *(c.duration for c in able if c.duration is not None)])
    found: Durations = {}
    for candidate in able:
        seconds = fastest if candidate.duration is None else candidate.duration
        found[str(candidate.device)] = min(seconds, found.get(str(candidate.device), seconds))
    return found | {str(candidate.device): took for candidate in able if candidate.chosen}


def _critical_path(records: Iterable[Step], seconds: Mapping[int, float]) -> float:
    chains: dict[int, float] = {}
    for record in records:
        before = max([chains.get(id, 0.0) for id in record.dependencies], default=0.0)
        chains[record.id] = before + seconds.get(record.id, 0.0)
    return max(chains.values(), default=0.0)


def _shared_work(tasks: Sequence[Durations], workers: Mapping[str, int]) -> float:
    """The least time in which the workers could do the tasks, if those could be split at will."""
    used = sorted({model for task in tasks for model in task})
    if len(used) <= 1:
        return sum(sum(task.values()) for task in tasks) / sum([workers[m] for m in used] or [1])
    step = _STEP
    while len(kinds := _kinds(tasks, step)) > _MOST_KINDS and step < 100:
        step *= 2
    return _solve(kinds, {model: workers[model] for model in used})


def _kinds(tasks: Sequence[Durations], step: float) -> list[tuple[float, Durations]]:
    """Tasks that are slowed about alike on each model, as (seconds at best, least slowdowns).
    Taking the least keeps the result a bound."""
    work: dict[frozenset[tuple[str, int]], float] = defaultdict(float)
    slowdowns: dict[frozenset[tuple[str, int]], Durations] = {}
    for task in tasks:
        if (best := min(task.values(), default=0.0)) > 0:
            ratios = {model: seconds / best for model, seconds in task.items()}
            key = frozenset((model, int(math.log(ratio) / step)) for model, ratio in ratios.items())
            work[key] += best
            least = slowdowns.setdefault(key, ratios)
            least.update({model: min(ratio, least[model]) for model, ratio in ratios.items()})
    return [(work[key], slowdowns[key]) for key in work]


def _solve(kinds: list[tuple[float, Durations]], workers: dict[str, int]) -> float:
    """Minimise T, where x[k, m] is the share of all the work that is of kind k and runs on m:

    sum over m of x[k, m] = work[k],    sum over k of x[k, m] * slowdown[k, m] <= workers[m] * T
    """
    from scipy.optimize import linprog  # Slow to import.
    from scipy.sparse import lil_array

    if not (total := sum(work for work, _ in kinds)):
        return 0.0
    row_of = {model: row for row, model in enumerate(workers)}
    pairs = [(k, *pair) for k, (_, slowdowns) in enumerate(kinds) for pair in slowdowns.items()]
    shares, loads = (lil_array((rows, len(pairs) + 1)) for rows in (len(kinds), len(workers)))
    for column, (k, model, slowdown) in enumerate(pairs):
        shares[k, column], loads[row_of[model], column] = 1.0, min(slowdown, 1e9)
    for model, row in row_of.items():
        loads[row, -1] = -workers[model]
    objective, work = [0.0] * len(pairs) + [1.0], [work / total for work, _ in kinds]
    return float(linprog(objective, loads, [0.0] * len(workers), shares, work).fun) * total
