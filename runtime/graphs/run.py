"""One run of a compiled graph: its state, and the threads that share it."""

import math
import threading
from queue import SimpleQueue

import numpy as np

from startile.runtime.engines.blas import BlasLimit
from startile.runtime.graphs import loop
from startile.runtime.graphs.tables import Tables


class Run:
    def __init__(self, tables: Tables) -> None:
        tasks, workers = len(tables.places), len(tables.workers)
        self._rows = tables.rows
        self.shared = loop.Shared(tables.words.copy(), tables.pending.copy(), workers)
        self.log = loop.Log(
            np.full(tasks, -1, np.int16),
            np.zeros((tasks, 2)),
            np.zeros((workers, len(tables.keys), loop.LINE)),
        )
        self.errors: dict[int, BaseException] = {}
        """By row."""
        self._door = threading.Lock()
        self._inside: int | None = 0
        """Helpers that have come in. None once no more may."""
        self._left: SimpleQueue[None] = SimpleQueue()

    def current(self, worker: int) -> int:
        """The row that it last started, or -1."""
        return int(self.shared.words[loop.line.py_func(worker) + loop.CURRENT])

    def work(self, me: int, until: float) -> bool:
        try:
            return bool(loop.work(self._rows, self.shared, self.log, me, until))
        except BaseException as error:
            self.errors[self.current(me)] = error
            loop.stop(self.shared)
            return True

    def help(self, me: int, blas: BlasLimit | None) -> None:
        """A worker that was busy with another thread's task may come after the run has ended."""
        with self._door:
            if self._inside is None:
                return
            self._inside += 1
        try:
            if blas:
                blas.impose()
            self.work(me, math.inf)
        finally:
            self._left.put(None)

    def end(self) -> None:
        loop.stop(self.shared)
        with self._door:
            inside, self._inside = self._inside or 0, None
        for _ in range(inside):
            self._left.get()
