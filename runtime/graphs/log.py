"""Telling the trace and the cost models of a compiled run, from the log that the executor wrote."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.tables import Log
from startile.runtime.tasks.option import Option
from startile.runtime.trace.replays import PlannedGraph, PlannedTask

_FEW_ROWS = 32
"""Up to this many, Python adds up a log sooner than NumPy does."""


class Kind(NamedTuple):
    """What some tasks of a graph have in common, so that they can be counted together."""

    label: str | None
    codelet: str
    option: Option


class Description(NamedTuple):
    """The tasks of a compiled graph, for one set of values of its parameters."""

    planned: PlannedGraph
    kinds: Sequence[Kind]
    row_kinds: np.ndarray
    """For each row of the log, an index into `kinds`."""

    @classmethod
    def of(
        cls, graph: TaskGraph, chosen: Sequence[int], order: np.ndarray, threads: Sequence[int]
    ) -> "Description":
        """`chosen` has the index of each task's option, and `threads` its planned thread."""
        roots = [(slot.shape, slot.dtype.itemsize, slot.is_owned) for slot in graph.slots]
        regions = [(x.slot, *x.layout, x.broadcast_strides) for x in graph.operands]
        numbers: dict[tuple[object, ...], int] = {}
        kinds: list[Kind] = []
        tasks = []
        for task, index, thread in zip(graph.tasks, chosen, threads, strict=True):
            signature, group = task.signature, task.group
            option = signature.options[index]
            joules = option.joules(None)
            key = task.label, option.history, option.size, joules
            if (kind := numbers.setdefault(key, len(numbers))) == len(kinds):
                kinds.append(Kind(task.label, signature.codelet.name, option))
            tasks.append(
                PlannedTask(
                    signature.outline, index, kind, thread, task.label, task.priority,
                    group if group is None or type(group) is int else str(group), task.tag,
                    joules, task.dependencies, tuple([regions[n] for n in task.operands]),
                )
            )  # fmt: skip
        temporaries = [n for n, slot in enumerate(graph.slots) if slot.is_temporary]
        row_kinds = np.array([task.kind for task in tasks])[order]
        return cls(PlannedGraph(tasks, roots, temporaries, order), kinds, row_kinds)

    def sums(self, log: np.ndarray, threads: int) -> Iterable[tuple[int, int, int, int, int, int]]:
        """The tasks that succeeded, added up: (kind, thread, tasks, their nanoseconds, the first
        start, the last end). A kind and a thread may come up more than once."""
        if len(log) <= _FEW_ROWS:
            return [
                (kind, thread, 1, end - start, start, end)
                for kind, (thread, start, end, status) in zip(self.row_kinds.tolist(), log.tolist())  # noqa: B905
                if end and not status
            ]
        keys = self.row_kinds * threads + log[:, Log.THREAD]
        starts, ends = log[:, Log.START], log[:, Log.END]
        if not (done := succeeded(log)).all():
            keys, starts, ends = keys[done], starts[done], ends[done]
        counts, busy = np.bincount(keys), np.bincount(keys, ends - starts)
        first, last = np.full(len(counts), np.iinfo(np.int64).max), np.zeros(len(counts), np.int64)
        np.minimum.at(first, keys, starts)
        np.maximum.at(last, keys, ends)
        used = np.flatnonzero(counts)
        columns = *divmod(used, threads), counts[used], busy[used], first[used], last[used]
        return zip(*(column.tolist() for column in columns), strict=True)


def succeeded(log: np.ndarray) -> np.ndarray:
    """For each row, whether its task ran to its end and did not fail."""
    done: np.ndarray = (log[:, Log.END] != 0) & (log[:, Log.STATUS] == 0)
    return done
