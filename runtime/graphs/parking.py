"""Workers that wait for runs in native code.

A worker that Python woke for each run would need the GIL, so a run's workers would start one after
another. A parked worker needs none, and wakes others in turn. It stays parked until it is sent
something else to do.
"""

import sys
from collections.abc import Iterable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from startile.runtime.devices import Worker
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs.executor import Executor
from startile.runtime.graphs.tables import LINE

_by_engine: "WeakKeyDictionary[ThreadEngine, Parking]" = WeakKeyDictionary()


class Parking:
    """A native mailbox for each of an engine's workers."""

    def __init__(self, engine: ThreadEngine, executor: Executor) -> None:
        self._executor = executor
        workers = [
            worker for of_device in engine.core.view.workers.values() for worker in of_device
        ]
        mailboxes = np.zeros((len(workers), LINE), np.int64)
        self._mailboxes = dict(zip(workers, mailboxes, strict=True))
        self._addresses = {worker: words.ctypes.data for worker, words in self._mailboxes.items()}
        self._limited_at: dict[Worker, int] = {}
        """How many modules there were when each worker last lowered its BLAS threads. An import may
        have loaded another BLAS."""

    @classmethod
    def of(cls, engine: ThreadEngine, executor: Executor) -> "Parking":
        return _by_engine.get(engine) or _by_engine.setdefault(engine, cls(engine, executor))

    def park(
        self, engine: ThreadEngine, workers: Iterable[Worker], may_call_blas: bool
    ) -> list[int]:
        """Ask the workers to park, unless they have. Returns the addresses of their mailboxes."""
        parked, modules, found = engine.parked, len(sys.modules), []
        for worker in workers:
            if worker not in parked or (may_call_blas and self._limited_at.get(worker) != modules):
                engine.send(worker, partial(self._wait, engine, worker, may_call_blas))
            found.append(self._addresses[worker])
        return found

    def _wait(self, engine: ThreadEngine, worker: Worker, may_call_blas: bool) -> None:
        if may_call_blas:
            engine.blas.lower_for_thread()
            self._limited_at[worker] = len(sys.modules)
        mailbox, executor = self._mailboxes[worker], self._executor
        engine.park(worker, partial(executor.serve, mailbox), partial(executor.unpark, mailbox))
