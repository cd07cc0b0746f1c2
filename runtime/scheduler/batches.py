"""Giving a worker many short tasks at once.

Asking a policy, and waking a worker, take longer than a task of a few microseconds. Such a task has
nothing to decide either, if it has one option. So a worker takes a *batch* of them, with those that
they make ready, and runs it in order. They stay ordinary jobs, with their own dependencies,
failures and records.

The default policy would take these tasks in order of submission too. Whenever it could prefer
another task to one of them, the policy is given them all. Batching also pauses after a batch whose
tasks turned out to be long, since one worker has then run what several could have shared.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from statistics import median_low
from typing import Any

from startile.runtime.devices import Worker
from startile.runtime.models import Models
from startile.runtime.scheduler.policies.dmda import Dmdas
from startile.runtime.tasks.dependencies import Graph
from startile.runtime.tasks.failure import describe
from startile.runtime.tasks.job import NO_DETAILS, Job, Score, TaskJob
from startile.runtime.tasks.signature import Signature
from startile.runtime.tasks.states import PLACED, WAITING

SHORT_SECONDS = 20e-6
"""A task is short if its measured history predicts less than this."""
BATCH_SECONDS = 2e-3
"""A worker starts no more of a batch's tasks after this long. Batches are planned to take half."""
OVERDUE_SECONDS = 20e-3
"""After this long, a batch's other tasks stop waiting for the one that is running."""
_MOST_TASKS = 512
_PAUSE = 10
"""After a batch of long tasks, there is none for this many times as long as it took."""


@dataclass(slots=True, eq=False)
class Batch:
    """The worker's thread and the core share it. Each end of a deque is used by one at a time."""

    worker: Worker
    began: float
    waiting: deque[TaskJob] = field(default_factory=deque)
    """The worker takes these from the left. The core may take them back from the right."""
    finished: deque[tuple[TaskJob, BaseException | None]] = field(default_factory=deque)
    """Each with what it raised."""
    ended: float = math.inf
    """When the worker stopped taking tasks."""
    collected: SimpleQueue[None] = field(default_factory=SimpleQueue)
    """The worker puts to this once the core has ended the tasks."""
    was_awaited: bool = False
    """Whether a submitter has waited for that. None waits twice, in case a task is stuck."""


class Batches:
    def __init__(self, policy: Dmdas, models: Models, graph: Graph) -> None:
        self._policy, self._models, self._graph = policy, models, graph
        self.held: deque[TaskJob] = deque()
        """The short tasks that are ready, and wait for a worker."""
        self.running: list[Batch] = []
        self._newest_queued: float = -1
        """The highest id among the policy's tasks. It would take any later one after them."""
        self._paused_until = 0.0
        self._scores: dict[Signature, tuple[Score, ...]] = {}
        """Empty for a signature that is not short. They are forgotten as the models learn."""
        self._after: dict[Job, TaskJob] = {}
        """For a task that was not ready when it joined a batch, the one that makes it ready."""

    def hold(self, job: TaskJob, queued: int) -> bool:
        """Take a ready task if it is short, and comes after all the `queued` tasks of the policy.
        Otherwise the policy must get all that are `held`, and then this one."""
        is_last = not queued or (job.id > self._newest_queued and not job.critical_seconds)
        if is_last and not self.is_paused(job.ready) and self._score(job):
            self.held.append(job)
            return True
        newest = math.inf if job.priority < 0 else max([job.id, *[x.id for x in self.held]])
        self._newest_queued = max(newest, self._newest_queued) if queued else newest
        self._scores.clear()
        return False

    def is_paused(self, now: float) -> bool:
        """Whether batching has paused. The policy must then get all the tasks that are `held`."""
        return now < self._paused_until

    def may_start(self, now: float) -> bool:
        """Whether a batch is due. Two at once would spend their time passing the GIL to and fro."""
        return bool(self.held) and all(now > x.began + OVERDUE_SECONDS for x in self.running)

    def start(self, worker: Worker, now: float) -> tuple[Batch, float]:
        """A batch of tasks that are held and of their successors, and its predicted seconds."""
        batch, seconds, held = Batch(worker, now), 0.0, self.held
        jobs, after = batch.waiting, self._after
        following: deque[TaskJob] = deque()
        unmet: dict[Job, int] = {}
        """How many blockers a successor has outside the batch."""
        while (following or held) and seconds < BATCH_SECONDS / 2 and len(jobs) < _MOST_TASKS:
            job = held.popleft() if held else following.popleft()
            job.state, job.worker, job.option = PLACED, worker, job.signature.options[0]
            job.reason, seconds = "only option", seconds + job.scores[0][0]  # type: ignore[operator]
            job.blockers += 1  # So the graph does not make it ready again.
            jobs.append(job)
            for successor in job.successors or ():
                if successor.blockers > 1:
                    unmet[successor] = left = unmet.get(successor, successor.blockers) - 1
                    if left:
                        continue
                if type(successor) is TaskJob and self._score(successor):
                    following.append(successor)
                    after[successor] = job
        for job in following:
            job.scores = ()
            del after[job]
        self.running.append(batch)
        return batch, seconds

    def collect(self, now: float, held_bytes: int) -> Iterator[tuple[list[TaskJob], Worker | None]]:
        """For each batch that is over or overdue: the tasks that have ended, and its worker if that
        is free. The tasks that have not started go back to the graph."""
        for batch in [*self.running]:
            if (is_over := batch.ended <= now) or now > batch.began + OVERDUE_SECONDS:
                self._take_back(batch, is_cancelled=False)
                if is_over:
                    self.running.remove(batch)
                jobs, seconds = self._finished(batch, now, held_bytes)
                if not is_over or seconds > SHORT_SECONDS * len(jobs):
                    wasted = min(seconds, OVERDUE_SECONDS) if is_over else OVERDUE_SECONDS
                    self._paused_until = now + _PAUSE * wasted
                yield jobs, batch.worker if is_over else None

    def cancel(self) -> None:
        for batch in self.running:
            self._take_back(batch, is_cancelled=True)

    def _score(self, job: TaskJob) -> bool:
        """Whether a task may join a batch. If so, it gets the scores that the policy would give."""
        if job.priority or job.group or job.turns or job.awaited or job.failure:
            return False
        if (scores := self._scores.get(job.signature)) is None:
            scores = self._scores[job.signature] = self._scores_if_short(job.signature)
        job.scores = scores
        return bool(scores) and not self._graph.ever_spoiled

    def _scores_if_short(self, signature: Signature) -> tuple[Score, ...]:
        option, *others = signature.options
        seconds, source = option.predict()
        is_known = option.history.calibrated and option.function is not None
        if (
            others
            or signature.pinned is not None
            or not is_known
            or seconds is None
            or seconds >= SHORT_SECONDS
        ):
            return ()
        joules, policy = option.joules(seconds), self._policy
        fitness = policy.time * seconds + policy.energy * (joules or 0.0)
        return ((seconds, source, 0.0, 0.0, 0.0, joules, fitness),)

    def _take_back(self, batch: Batch, is_cancelled: bool) -> None:
        jobs = []
        while batch.waiting:
            try:
                jobs.append(batch.waiting.pop())
            except IndexError:  # The worker has just taken the last.
                break
        failure = self._graph.failures.cancellation() if is_cancelled and jobs else None
        for job in reversed(jobs):
            job.state, job.scores, job.failure = WAITING, (), failure
            job.worker = job.option = job.reason = None
            self._after.pop(job, None)
            self._graph.unblock(job)

    def _finished(self, batch: Batch, now: float, held_bytes: int) -> tuple[list[TaskJob], float]:
        """The tasks that had ended by `now`, and the seconds that they took in all. The core would
        date the successors of a later one too early."""
        jobs, after = [], self._after
        samples: dict[Any, list[float]] = defaultdict(list)
        finished = batch.finished
        while finished and finished[0][0].end <= now:
            job, error = finished.popleft()
            jobs.append(job)
            job.held_bytes = held_bytes
            if job in after:
                job.ready = after.pop(job).end
            if error is not None:
                self._graph.failures.add(job, f"raised {describe(error)}", error)
            elif job.details is NO_DETAILS or job.details.is_sample:
                samples[job.option].append(job.end - job.start)
        for option, durations in samples.items():
            option.history.learn(option.size, median_low(durations), len(durations))
            self._models.unsaved.add(option.history)
        self._scores.clear()
        return jobs, sum(map(sum, samples.values()))
