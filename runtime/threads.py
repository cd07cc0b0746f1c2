"""The thread engine: a thread for each worker, driving the core on the wall clock.

Submitting only appends to an inbox, so it is quick, and Ctrl-C cannot catch it halfway. Whichever
thread next *steps* the core takes the inbox in: a worker that has finished a task, a user's thread
about to wait, or the dispatcher, which is rung in case neither comes.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import get_ident
from time import perf_counter, sleep
from typing import Any

from startile.runtime.codelet import READ, Mode
from startile.runtime.core import Core
from startile.runtime.data.root import Root, View
from startile.runtime.devices import Worker
from startile.runtime.errors import StateError
from startile.runtime.execution import execute, execute_detached
from startile.runtime.failure import Failure
from startile.runtime.interrupts import DeferredInterrupts
from startile.runtime.job import DONE, HostJob, Job, TaskJob

_BATCH = 192
"""Short tasks go to the workers this many at a time: few enough to still be in the cache."""


class ThreadEngine:
    def __init__(self, core: Core, cache: Path | None) -> None:
        self.ids = itertools.count()
        self.refusal: Failure | None = None
        """Why no more work is accepted."""
        self._core, self._cache = core, cache
        self._host_ids = itertools.count(-1, -1)
        self._inbox: deque[TaskJob | Root] = deque()
        self._lock = threading.Lock()
        self._bell = threading.Lock()
        self._bell.acquire()
        self._stopped = self._broken = False
        self._in_codelets: set[int | None] = set()
        self._mailboxes: dict[Worker, SimpleQueue[TaskJob | None]] = {
            worker: SimpleQueue() for worker in core.view.idle[::-1]
        }
        self._threads: list[threading.Thread] = []
        try:
            self._start("dispatcher", self._dispatch)
            for worker in self._mailboxes:
                self._in_codelets.add(self._start(worker.name, self._work, worker).ident)
        except BaseException:
            self.stop()
            raise

    # For users' threads

    def check_usable(self) -> None:
        if self.refusal is not None:
            raise self.refusal.exception()
        if get_ident() in self._in_codelets:
            self.check_outside_codelet()

    def check_outside_codelet(self) -> None:
        if get_ident() in self._in_codelets:
            raise StateError("a codelet cannot submit to, or wait for, the runtime that runs it")

    def submit(self, job: TaskJob) -> None:
        core, inbox = self._core, self._inbox
        waiting = len(inbox)
        if waiting + len(core.graph.unfinished) >= core.window:
            waiter = self._host_job()
            self._sleep(waiter, partial(core.throttle, waiter))
        inbox.append(job)
        if waiting >= _BATCH:
            self._make_way()
        elif self._bell.locked():
            self._ring()
        if self._stopped and job.state is not DONE:  # Another thread closed the runtime just now.
            self.check_usable()

    def release(self, root: Root) -> None:
        """No task will be submitted on `root` again. Takes no lock, so a finalizer may call it."""
        self._inbox.append(root)
        if self._bell.locked():
            self._ring()

    def run(self, job: TaskJob) -> None:
        """Submit and wait. If a worker is free, this thread runs the task in its place."""
        mine: SimpleQueue[TaskJob] = SimpleQueue()
        job.signal = mine
        try:
            with DeferredInterrupts():
                self._inbox.append(job)
                self._step()
                if mine.empty():  # Not its turn yet: leave it to the workers.
                    self._step(partial(setattr, job, "signal", None))
                if not mine.empty():
                    self._in_codelets.add(get_ident())
                    error = execute_detached(mine.get(), self._cache)
                    self._in_codelets.remove(get_ident())
                    self._step(None, job, error)
        except KeyboardInterrupt:
            self.cancel()
            raise
        self.wait(job)

    def wait(self, job: Job) -> None:
        if job.state is not DONE:
            waiter = self._host_job()
            self._sleep(waiter, partial(self._core.wait, waiter, [job.id]))

    def wait_for_all(self) -> None:
        """Wait for the tasks submitted so far. Other threads may go on submitting."""

        waiter = self._host_job()
        self._sleep(waiter, partial(self._core.wait_for_all, waiter))

    def wait_for_data(self, view: View, label: str | None) -> None:
        waiter = self._host_job([view], [READ], label)
        self._sleep(waiter, partial(self._core.wait, waiter))

    @contextmanager
    def borrow(self, view: View, mode: Mode, label: str | None) -> Iterator[None]:
        job, completed = self._host_job([view], [mode], label), False
        job.borrows = True
        try:
            self._sleep(job, partial(self._core.wait, job))
            yield
            completed = True
        finally:
            with DeferredInterrupts():
                job.end = perf_counter()
                self._step(partial(self._core.give_back, job, completed))

    def cancel(self) -> None:
        with DeferredInterrupts():
            self._step(self._core.cancel)

    def stop(self) -> None:
        """Cancel whatever has not started, and end the threads once their tasks return."""
        with DeferredInterrupts():
            self.refusal = self.refusal or Failure("the runtime is closed", error_type=StateError)
            self._stopped = True
            self._step(self._core.cancel)
            for mailbox in self._mailboxes.values():
                mailbox.put(None)
            self._ring()

    def disown(self) -> None:
        """In a forked child, where none of the threads exist."""
        message = "this runtime belongs to the parent process: start a new one after a fork"
        self._lock = threading.Lock()
        self._break(Failure(message, error_type=StateError))

    def join(self) -> None:
        for thread in self._threads:
            thread.join()
        self._in_codelets.clear()  # Thread identities are reused.

    def _make_way(self) -> None:
        """Hand out what is ready, and let go of the GIL until the workers have taken it."""
        with DeferredInterrupts():
            self._step()
        while not all(map(SimpleQueue.empty, self._mailboxes.values())) and not self._stopped:
            sleep(0)

    def _sleep(self, job: HostJob, event: Callable[[], None]) -> None:
        self.check_outside_codelet()
        try:
            with DeferredInterrupts():
                self._step(event)
            while not self._broken:
                try:  # A signal that another thread catches does not end this wait: look up often.
                    job.signal.get(timeout=0.1)
                    break
                except Empty:
                    pass
            else:
                self.check_usable()
        except BaseException as interruption:
            with DeferredInterrupts():
                self._step(partial(self._core.give_back, job, completed=False))
                if isinstance(interruption, KeyboardInterrupt):
                    self._step(self._core.cancel)
            raise
        if job.failure is not None:
            spoiled = job.failure.task is not None
            raise job.failure.exception("this data was never written: " if spoiled else "")

    def _host_job(
        self, views: Sequence[View] = (), modes: Sequence[Mode] = (), label: str | None = None
    ) -> HostJob:
        job = HostJob(next(self._host_ids), views, modes, label, perf_counter())
        job.signal = SimpleQueue()
        return job

    # The engine's own threads

    def _start(self, name: str, target: Callable[..., None], *args: Any) -> threading.Thread:
        thread = threading.Thread(target=target, args=args, name=f"startile {name}", daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _work(self, worker: Worker) -> None:
        mailbox = self._mailboxes[worker]
        while (job := mailbox.get()) is not None:
            self._step(None, job, execute(job, self._cache))

    def _dispatch(self) -> None:
        while self._bell.acquire() and not self._stopped:
            self._step()

    def _ring(self) -> None:
        with suppress(RuntimeError):  # Someone else has just rung.
            self._bell.release()

    def _step(
        self,
        event: Callable[[], None] | None = None,
        finished: TaskJob | None = None,
        error: BaseException | None = None,
    ) -> None:
        """Tell the core of the inbox, an event or a finished task, and do what it decides."""
        # A thread that blocks on a lock is handed it while it lacks the GIL, so the next thread
        # blocks too, and from then on every task costs a context switch. Yielding avoids that.
        while not self._lock.acquire(False):
            sleep(0)
        try:
            core, inbox = self._core, self._inbox
            while inbox:
                item = inbox.popleft()
                if isinstance(item, TaskJob):
                    core.submit(item)
                else:
                    core.release(item)
            if finished is not None:
                core.finish(finished, error)
            elif event is not None:
                event()
            if self._stopped:
                core.cancel()
            for job in core.dispatch(perf_counter()):
                if job.signal is not None:
                    job.signal.put(job)
                elif isinstance(job, TaskJob) and job.worker is not None:
                    self._mailboxes[job.worker].put(job)
        except BaseException as bug:  # The core may be half changed. Nobody may be left waiting.
            self._break(Failure(f"the scheduler broke: {bug!r}", bug, error_type=StateError))
            if not isinstance(bug, Exception):
                raise
        finally:
            self._lock.release()

    def _break(self, failure: Failure) -> None:
        if not self._broken:
            self.refusal = failure
            self._core.failures.append(failure)
        self._broken = self._stopped = True
