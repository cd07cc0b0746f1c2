"""Collectives: work that several workers do together, with messages from one to another.

Each worker's *part* is a batch whose one step is a function. Together the parts are a pure function
of versions, so if a worker is lost they all run again, and the client hears of nothing in between.
The program's thread borrows the data, and the outputs become current only if every part succeeds.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from startile.runtime.base.errors import warn_caller
from startile.runtime.base.modes import Mode
from startile.runtime.cluster.batch import PendingBatch
from startile.runtime.cluster.engine import ClusterEngine
from startile.runtime.cluster.parts import Part, bind, commit
from startile.runtime.cluster.program import PartFailed
from startile.runtime.cluster.worker_state import WorkerState
from startile.runtime.data.root import View
from startile.runtime.devices import HOST
from startile.runtime.tasks.job import HostJob
from startile.runtime.trace import RecoveryRecord


class Answer(NamedTuple):
    """What a part's function returned."""

    value: Any
    ws: WorkerState
    """The worker that ran it. After a loss that is not the planned one."""


class Collective:
    """A thread's turn at some data, in which it may run parts on it."""

    def __init__(self, engine: ClusterEngine, job: HostJob) -> None:
        self._engine, self._job = engine, job

    @property
    def has_spoiled_data(self) -> bool:
        return any(view.root.spoilage for view in self._job.views)

    def run(self, parts: Sequence[Part]) -> list[Answer]:
        """Raises `PartFailed` if a part's function does, or if workers keep dying with it. The
        caller then submits the tasks itself. That gives a warning, unless a task has failed."""
        engine, placement, start = self._engine, self._engine.placement, perf_counter()
        bound: list[tuple[PendingBatch, Any]] = []
        engine.atomically(lambda: bound.extend(bind(parts, placement.builder, self._job)))
        together = engine.submitter.teams.run([pending for pending, _ in bound])
        try:
            answers = engine.await_on_loop(together, is_cancellable=True)
        except PartFailed as failure:
            cause = f"the client submitted some tasks one by one, since {failure.args[0]}"
            record = RecoveryRecord("redone", HOST, cause, (), start, perf_counter())
            engine.atomically(partial(engine.recorder.add_record, record))
            if len(failure.args) == 1:
                warn_caller(cause)
            raise
        engine.atomically(
            partial(commit, [outputs for _, outputs in bound], placement.replica_maps)
        )
        engine.atomically(engine.take_events)  # So that the trace has the transfers.
        return [Answer(*answer) for answer in answers]


@contextmanager
def collective(
    engine: ClusterEngine, views: Sequence[View], modes: Sequence[Mode], label: str | None
) -> Iterator[Collective]:
    """Wait for earlier tasks on the views, and hold later ones back. No data is fetched."""

    def wait(job: HostJob) -> None:
        job.replays = job.leaves_data = True
        engine.core.wait(job)

    with engine.borrow(views, modes, label, event=wait) as job:
        yield Collective(engine, job)
