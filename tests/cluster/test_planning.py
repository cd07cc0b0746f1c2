"""The cluster's placement under the real core, with no thread, no Dask and a made-up clock."""

import itertools
from collections import Counter

import numpy as np
import pytest

import startile
from harness import device
from startile.policies import Dmdas
from startile.runtime.base.modes import READ
from startile.runtime.cluster.batch import PendingBatch
from startile.runtime.cluster.placement import Cancel, ClusterPlacement, Outcome
from startile.runtime.cluster.program import Execution
from startile.runtime.cluster.replica_maps import Fetch
from startile.runtime.cluster.run_spec import RunSpecs
from startile.runtime.cluster.worker_state import WorkerState, signatures_for
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.models import Models
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.core import Core
from startile.runtime.tasks.context import task_context
from startile.runtime.tasks.job import HostJob, TaskJob
from startile.runtime.tasks.states import DONE, PLACED, REPORTED, STAGING, WAITING

SECONDS = 0.01


@startile.codelet(("rw",), cost=lambda *_: SECONDS)
def update(x):
    x += 1


@startile.codelet(("r", "w"), cost=lambda *_: SECONDS)
def copy(source, target):
    target[...] = source


class Planner:
    """Stands in for the engine. The test says when each batch reports, and how it went."""

    def __init__(self, workers):
        self.now, self.ended, self.woken = 0.0, [], []
        self.models, self._ids, self._run_specs = Models(None), itertools.count(), RunSpecs()
        self.placement = ClusterPlacement(Dmdas(), self.models)
        self.core = Core(self.placement, Budget(0, 0), 1 << 20, self._observe)
        self.devices = tuple(remote(f"w{i}") for i in range(workers))
        self._signatures = signatures_for(self.devices, self.models)
        self.placement.set_workers(self.devices)

    def _observe(self, ended):
        self.ended += ended if type(ended) is list else [ended]

    def data(self, nbytes=8):
        array = np.zeros(nbytes, np.uint8)
        root = Root(next(self._ids), array.shape, array.dtype, array)
        return View(root, Layout.whole(root.shape), array)

    def submit(self, codelet, *views):
        signature = self._signatures.get(codelet, [view.spec for view in views], None, None)
        job = TaskJob(
            next(self._ids), views, signature.modes, None, self.now, signature, None, 0, None, None
        )
        job.context = task_context()
        self._run_specs.pack(job)
        self.core.submit(job)
        return job

    def plan(self):
        """Run a round, and return the instructions that have gathered."""
        self.placement.plan()
        self.woken += self.core.dispatch(self.now)
        instructions, self.placement.instructions = self.placement.instructions, []
        return instructions

    def report(self, pending, seconds=SECONDS, errors=None, skipped=()):
        runs = []
        for job in pending.jobs:
            start, self.now = self.now, self.now + seconds
            runs.append(None if job in skipped else Execution(0, start, self.now))
        outcome = Outcome(pending, pending.batch.device, {}, runs, errors or {})
        for job, error in self.placement.report(outcome, self.now):
            self.core.finish(job, error)
        self.woken += self.core.dispatch(self.now)

    def run(self, seconds=lambda pending: SECONDS):
        while self.core.graph.unfinished:
            batches = self.plan()
            assert batches
            for pending in batches:
                self.report(pending, seconds(pending))
        assert (self.placement.running, self.placement.unplaced) == (0, 0)
        assert self.placement.replica_maps.uses == {}


def tasks_of(batches):
    return [job for pending in batches for job in pending.jobs]


def remote(name):
    ws = WorkerState(name, "", "", 1 << 30, 0.0, {None: startile.Link(1e-4, 1e9)})
    ws.adopt([device(workers=1)])
    return ws.devices[0]


def test_a_chain_is_placed_ahead_as_one_batch_and_ends_only_when_reported():
    planner = Planner(2)
    x = planner.data()
    jobs = [planner.submit(update, x) for _ in range(5)]
    (pending,) = planner.plan()
    assert pending.jobs == jobs
    assert [job.state for job in jobs] == [PLACED] * 5
    planner.report(pending)
    assert planner.ended == jobs


def test_planning_stops_a_little_way_ahead_and_shares_the_work():
    planner = Planner(2)
    jobs = [planner.submit(update, planner.data()) for _ in range(200)]
    batches = planner.plan()
    counts = Counter(job.worker for job in tasks_of(batches)).values()
    assert len(counts) == 2
    assert max(counts) - min(counts) <= 1
    assert max(counts) * SECONDS < 0.2
    assert planner.plan() == []
    for pending in batches:
        planner.report(pending)
    planner.run()
    assert all(job.state is DONE for job in jobs)


def test_a_task_that_reports_before_its_dependency_ends_after_it():
    planner = Planner(1)
    x = planner.data()
    first = planner.submit(update, x)
    (earlier,) = planner.plan()
    second = planner.submit(update, x)
    (later,) = planner.plan()
    planner.report(later)
    assert (first.state, second.state) == (PLACED, REPORTED)
    planner.report(earlier)
    assert planner.ended == [first, second]
    assert second.end - second.start == pytest.approx(SECONDS)


def test_a_failure_spreads_to_placed_readers_and_later_ones_are_never_sent():
    planner = Planner(1)
    x, y = planner.data(), planner.data()
    failing, reader = planner.submit(update, x), planner.submit(copy, x, y)
    (pending,) = planner.plan()
    planner.report(pending, errors={0: ValueError("no")}, skipped=[reader])
    late = planner.submit(update, y)
    assert planner.plan() == []
    assert late.state is DONE
    assert failing.failure is reader.failure is late.failure
    assert [failure.task for failure in planner.core.failures.unraised] == [failing.id]


def test_cancelling_ends_unplaced_tasks_at_once_and_asks_workers_to_skip_the_rest():
    planner = Planner(1)
    jobs = [planner.submit(update, planner.data()) for _ in range(50)]
    batches = planner.plan()
    placed = tasks_of(batches)
    planner.core.cancel()
    assert planner.plan() == [Cancel(batches)]
    assert [job for job in jobs if job.state is not DONE] == placed != jobs
    for pending in batches:
        planner.report(pending, skipped=placed[1:])
    assert [job for job in jobs if job.failure is None] == placed[:1]
    assert not planner.core.graph.unfinished


def test_tasks_wait_while_there_is_no_worker_and_go_to_one_that_joins():
    planner = Planner(1)
    jobs = [planner.submit(update, planner.data()) for _ in range(50)]
    batches = planner.plan()
    planner.placement.set_workers(())
    for pending in batches:
        planner.report(pending)
    assert planner.plan() == []
    left = [job for job in jobs if job not in tasks_of(batches)]
    assert {job.state for job in left} == {WAITING}
    planner.placement.set_workers((remote("new"),))
    planner.run()
    assert {job.worker.device.ws.name for job in left} == {"new"}


def test_a_slow_worker_gets_slower_predictions_from_the_shared_model():
    planner = Planner(2)
    slow, fast = planner.devices
    jobs = [planner.submit(update, planner.data()) for _ in range(300)]
    planner.run(lambda pending: SECONDS * (3 if pending.batch.device is slow else 1))
    predicted = {option.device: option.predict()[0] for option in jobs[-1].options}
    assert predicted[slow] > 1.5 * predicted[fast]


def test_a_thread_is_woken_only_once_its_data_has_been_fetched():
    planner = Planner(1)
    planner.submit(update, x := planner.data())
    planner.core.wait(thread := HostJob(-1, [x], [READ], None, 0.0))
    (pending,) = planner.plan()
    assert type(pending) is PendingBatch
    planner.report(pending)
    (fetch,) = planner.plan()
    assert (type(fetch), thread.state, planner.woken) == (Fetch, STAGING, [])
    planner.placement.fetched(fetch)
    planner.plan()
    assert planner.woken == [thread]
