"""A plan in the form that the loop reads: a row for each task, with each worker's rows adjacent."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from startile.runtime.devices import Worker
from startile.runtime.graphs import loop
from startile.runtime.tasks.job import TaskJob
from startile.runtime.trace.entries import Entry, task_entry


class Tables:
    def __init__(
        self,
        jobs: Sequence[TaskJob],
        calls: np.ndarray,
        lists: dict[Worker, list[int]],
        locks: Sequence[int],
        scratch: Sequence[np.ndarray],
    ) -> None:
        """Each job has its option and dependencies, and in `calls` the addresses of its thunk and
        its frame. `lists` has each worker's tasks in order."""
        self.workers = [*lists]
        self.busy_workers = sum(map(bool, lists.values()))
        self.places = places = np.array([*itertools.chain(*lists.values())], np.int64)
        """Of each row's task, in the graph."""

        self.words = np.zeros(loop.line.py_func(len(lists)), np.int64)
        ends = [0, *itertools.accumulate(map(len, lists.values()))]
        for i, (worker, its_places) in enumerate(lists.items()):
            line = self.words[loop.line.py_func(i) :]
            line[loop.CURSOR], line[loop.END], line[loop.CURRENT] = ends[i], ends[i + 1], -1
            line[loop.LOCK], line[loop.SCRATCH] = locks[i], scratch[i].ctypes.data
            for place in its_places:
                jobs[place].worker = worker

        row_of = np.argsort(places)
        counts = np.array([len(job.dependencies) for job in jobs], np.int64)
        sources = row_of[np.array([id for job in jobs for id in job.dependencies], np.int64)]
        successors = np.repeat(row_of, counts)[np.argsort(sources, kind="stable")]
        edges = np.concatenate([[0], np.cumsum(np.bincount(sources, minlength=len(jobs)))])
        self.pending = counts[places]

        keys: dict[tuple[str | None, str], int] = {}
        totals = [keys.setdefault((job.label, job.codelet.name), len(keys)) for job in jobs]
        self.keys = [*keys]
        """The label and codelet of each of a worker's totals."""
        joules = [None if job.option is None else job.option.joules(None) for job in jobs]
        self.planned: list[Entry] = [*map(task_entry, jobs, joules)]
        known = np.array([math.nan if amount is None else amount for amount in joules])
        thunks, frames = calls[places].T.copy()
        self.rows = loop.Rows(
            thunks, frames, successors, edges, np.array(totals)[places], known[places]
        )
