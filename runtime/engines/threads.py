"""The thread engine: a thread for each worker and for each lane of a link, on the wall clock.

The core is stepped by a worker that has finished a task, by a user's thread about to wait, or by
the dispatcher, which is rung in case neither comes.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import get_ident
from time import perf_counter, sleep
from typing import Any

from startile.runtime.data.root import Root
from startile.runtime.devices import Device, Worker
from startile.runtime.engines.blas import BlasLimit
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.execution import execute, execute_detached, move
from startile.runtime.engines.guests import Guest, Team
from startile.runtime.engines.interrupts import DeferredCtrlC, is_interrupted, uninterrupted
from startile.runtime.memory.disk import SpillFile
from startile.runtime.memory.nodes import Lane
from startile.runtime.memory.transfer import Transfer
from startile.runtime.scheduler.core import Action, Core
from startile.runtime.tasks.job import HostJob, TaskJob

Errand = Callable[[], None]


class ThreadEngine(Engine):
    def __init__(
        self, core: Core, cache: Path | None, spill: SpillFile | None, blas: BlasLimit
    ) -> None:
        super().__init__(core, cache, spill)
        self.now, self.blas = perf_counter, blas
        self.wakeup.acquire()
        self._mailboxes: dict[Worker, SimpleQueue[TaskJob | Errand | None]] = {
            worker: SimpleQueue() for worker in reversed(core.view.idle)
        }
        self._lanes: dict[Lane, SimpleQueue[Transfer | None]] = {}
        """A lane's thread starts with its first transfer."""
        self._threads: list[threading.Thread] = []
        try:
            self._start("dispatcher", self._dispatch)
            for worker in self._mailboxes:
                self.in_codelets.add(self._start(worker.name, self._work, worker).ident)
            blas.workers |= self.in_codelets
        except BaseException:
            self.stop()
            raise

    def run(self, job: TaskJob) -> None:
        """Submit and wait. If a CPU worker is free, this thread runs the task in its place."""
        if job.needs is not None or any(type(o.device) is not Device for o in job.options):
            return super().run(job)
        job.awaited = True
        self._take_part(partial(self.core.submit, job), Guest((job,), []))
        self.wait([job])

    def is_undisturbed(self) -> bool:
        """Whether nothing that was submitted before now can still use any registered data."""
        if self.inbox or self.stepper is not None:  # In this order, which is how jobs move.
            self.atomically(lambda: None)
        unfinished = self.core.graph.unfinished
        return not unfinished or not any(job.views for job in list(unfinished.values()))

    def run_bound(
        self, jobs: list[TaskJob], temporaries: Sequence[Root], team: Team | None
    ) -> None:
        """Like `run`, for jobs that have their `dependencies` already, and `bind` for views."""
        if len(jobs) == 1 and self._run_alone(jobs[0]):
            return
        event = partial(self.core.submit_bound, jobs, temporaries)
        self._take_part(event, Guest({*jobs}, [], team.size if team else 1), team)
        last = {job.id for job in jobs}.difference(*(job.dependencies for job in jobs))
        waiter = self.host_job()  # Even if they have ended: the trace is to show the wait.
        self.block(waiter, partial(self.core.wait, waiter, [*last]))

    def send(self, worker: Worker, errand: Errand) -> None:
        """Have a worker's thread call `errand` between tasks. The core does not know of it."""
        self._mailboxes[worker].put(errand)

    def stop(self) -> None:
        uninterrupted(self._stop_threads)

    def _stop_threads(self) -> None:
        super().stop()
        for mailbox in self._mailboxes.values():
            mailbox.put(None)
        for lane in self._lanes.values():
            lane.put(None)
        self.wake_dispatcher()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()
        self.in_codelets.clear()  # Thread identities are reused.
        self.blas.lift()
        super().join()

    def _run_alone(self, job: TaskJob) -> bool:
        """On this thread, if the runtime has nothing else to do."""
        with DeferredCtrlC():
            if self.inbox or not self.lock.acquire(False):
                return False
            try:
                if self.stopped or not self.core.start_alone(job):
                    return False
            finally:
                self.lock.release()
            job.awaited = True
            self.step(None, job, execute_detached(job, self.cache, None))
        return True

    def _take_part(
        self, submit: Callable[[], None], guest: Guest, team: Team | None = None
    ) -> None:
        """Run the guest's tasks for as long as one is ready, and no signal has come."""
        try:
            with DeferredCtrlC():
                self.step(submit, guest=guest)
                if team is not None and len(guest.hand) > 1:
                    team.share(partial(self._help, guest))
                guest.room = 1
                self._stand_in(guest)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def _help(self, host: Guest) -> None:
        """On a thread of a team, starting with one of the tasks that its host was dealt."""
        with suppress(IndexError):
            self._stand_in(Guest(host.own, [host.hand.pop()]))

    def _stand_in(self, guest: Guest) -> None:
        me = get_ident()
        while guest.hand:
            try:
                self.in_codelets.add(me)
                error = execute_detached(job := guest.hand.pop(), self.cache, self.blas)
            finally:
                self.in_codelets.discard(me)
            self.step(None, job, error, None if is_interrupted() else guest)

    def carry_out(self, actions: list[Action]) -> None:
        if not self.core.running and self.blas.imposed:
            self.blas.lift()
        for action in actions:
            if type(action) is TaskJob and action.worker is not None:
                self._mailboxes[action.worker].put(action)
            elif isinstance(action, Transfer):
                self._send_transfer(action)
            else:
                action.signal.put(action)

    def _send_transfer(self, transfer: Transfer) -> None:
        lane = transfer.route.lanes[0]
        if not self.stopped:
            if lane not in self._lanes:
                self._lanes[lane] = SimpleQueue()
                self.in_codelets.add(self._start(" ".join(lane), self._carry, lane).ident)
            self._lanes[lane].put(transfer)

    def pass_time(self, job: HostJob) -> bool:
        try:  # A signal that another thread catches does not end this wait: look up often.
            job.signal.get(timeout=0.1)
        except Empty:
            return False
        return True

    def drain_inbox(self) -> None:
        """Hand out what is ready, and let go of the GIL until the workers have taken it."""
        super().drain_inbox()
        while not all(map(SimpleQueue.empty, self._mailboxes.values())) and not self.stopped:
            sleep(0)

    # The engine's own threads

    def _start(self, name: str, target: Callable[..., None], *args: Any) -> threading.Thread:
        thread = threading.Thread(target=target, args=args, name=f"startile {name}", daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _work(self, worker: Worker) -> None:
        mailbox, cache, blas = self._mailboxes[worker], self.cache, self.blas
        while (job := mailbox.get()) is not None:
            if isinstance(job, TaskJob):
                self.step(None, job, execute(job, cache, blas))
            else:
                job()
                del job  # It would keep its data alive.

    def _carry(self, lane: Lane) -> None:
        while (transfer := self._lanes[lane].get()) is not None:
            self.step(partial(self.core.arrive, transfer, move(transfer, self.spill)))
            del transfer

    def _dispatch(self) -> None:
        while self.wakeup.acquire() and not self.stopped:
            self.step()
