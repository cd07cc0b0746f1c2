"""The thread engine: a thread for each worker and for each lane of a link, on the wall clock.

The core is stepped by a worker that has finished a task, by a user's thread about to wait, or by
the dispatcher, which is woken in case neither comes.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import get_ident
from time import perf_counter, sleep
from typing import Any

from startile.runtime.devices import Device, Worker
from startile.runtime.engines.binding import Binding
from startile.runtime.engines.blas import BlasLimit
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.execution import execute, execute_detached, move
from startile.runtime.engines.interrupts import DeferredCtrlC, uninterrupted
from startile.runtime.engines.native import NativeRun
from startile.runtime.memory.disk import SpillFile
from startile.runtime.memory.nodes import Lane
from startile.runtime.memory.transfer import Transfer
from startile.runtime.scheduler.batches import BATCH_SECONDS, OVERDUE_SECONDS, Batch
from startile.runtime.scheduler.core import Action, Core
from startile.runtime.tasks.job import HostJob, TaskJob

_MOST_UNREPORTED = 256
"""Compiled runs are reported this many at a time, which is quicker than one by one."""
_MOST_YIELDED_SECONDS = 5 * BATCH_SECONDS
"""The longest that a submitter waits for running batches, each time that the inbox is full."""

_Mail = TaskJob | Callable[[], None] | None
"""For a worker: a task to run, a function to call, or None to end."""


class ThreadEngine(Engine):
    def __init__(
        self,
        core: Core,
        cache: Path | None,
        spill: SpillFile | None,
        blas: BlasLimit,
        binding: Binding | None = None,
    ) -> None:
        super().__init__(core, cache, spill)
        self.now, self.blas, self.binding = perf_counter, blas, binding
        self.wakeup.acquire()
        self._mailboxes: dict[Worker, SimpleQueue[_Mail]] = {
            worker: SimpleQueue() for worker in reversed(core.view.idle)
        }
        self.parked: dict[Worker, Callable[[], object]] = {}
        """The workers that wait in native code, each with the function that makes it return."""
        self._lanes: dict[Lane, SimpleQueue[Transfer | None]] = {}
        """A lane's thread starts with its first transfer."""
        self._is_timing = False
        """Whether the dispatcher wakes by itself, to see if a batch is overdue."""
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
        taken: list[TaskJob] = []

        def take(actions: list[Action]) -> None:
            if job in actions:
                actions.remove(job)
                taken.append(job)

        def finish(error: BaseException | None) -> None:
            self.in_codelets.discard(caller)
            if taken:
                self.step(None, taken.pop(), error)

        job.awaited, caller = True, get_ident()
        try:
            with DeferredCtrlC():
                uninterrupted(partial(self.step, partial(self.core.submit, job), intercept=take))
                if taken:
                    self.in_codelets.add(caller)
                    uninterrupted(partial(finish, execute_detached(job, self.cache, self.blas)))
        except BaseException as interruption:
            uninterrupted(partial(finish, interruption))
            if isinstance(interruption, KeyboardInterrupt):
                self.cancel()
            raise
        self.wait([job])

    def begin_run(self, run: NativeRun, device: Device, threads: int, needs_no_turn: bool) -> bool:
        """Give the run up to `threads` of a device's workers to stand for. Returns False if its
        tasks must be submitted instead, since other work is unfinished or no worker is idle.

        A run `needs_no_turn` if it has borrowed its data from the core, or only launches kernels.
        Whatever happens here, even Ctrl-C, `end_run` undoes.
        """
        if self.inbox:
            uninterrupted(self.step)
        self.in_codelets.add(run.thread)  # A signal's handler could not wait for this run.
        with self.lock:
            try:
                self.stepper, self.runs[run] = run.thread, None
                if needs_no_turn:
                    run.workers = dict.fromkeys(self.core.view.workers[device][:threads])
                    return True
                if not (self.inbox or self.stopped) and self.core.reserve(run, device, threads):
                    return True
            finally:
                self.stepper = None
        self.end_run(run)
        return False

    def end_run(self, run: NativeRun, log: Any = None, can_wait: bool = True) -> None:
        """Give the workers back, and queue the run's `log` for `report`, which comes at once unless
        it `can_wait`. It does nothing a second time."""
        self.in_codelets.discard(run.thread)
        with self.lock:
            try:
                self.stepper = run.thread
                if run in self.runs:
                    del self.runs[run]
                    if log is not None:
                        self.unreported.append(log)
                if is_alone := not self.core.graph.unfinished:
                    self.core.end_reservation(run)
            finally:
                self.stepper = None
        if not is_alone and run in self.core.reservations:
            self.atomically(partial(self.core.end_reservation, run))
        elif len(self.unreported) >= _MOST_UNREPORTED or self.stopped or not can_wait:
            uninterrupted(self.step)

    def send(self, worker: Worker, mail: _Mail) -> None:
        """Give a worker's thread its next mail, and unpark the worker if it is parked."""
        self._mailboxes[worker].put(mail)
        if (unpark := self.parked.get(worker)) is not None:
            unpark()

    def park(
        self, worker: Worker, wait: Callable[[], object], unpark: Callable[[], object]
    ) -> None:
        """On the worker's own thread, `wait` until it has mail. Either it sees the mail here, or
        `send` sees it parked."""
        self.parked[worker] = unpark
        while self._mailboxes[worker].empty():
            wait()
        del self.parked[worker]

    def stop(self) -> None:
        uninterrupted(self._stop_threads)

    def _stop_threads(self) -> None:
        super().stop()
        for worker in self._mailboxes:
            self.send(worker, None)
        for lane in self._lanes.values():
            lane.put(None)
        self.wake_dispatcher()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()
        self.in_codelets.clear()  # Thread identities are reused.
        self.blas.lift()
        super().join()

    def carry_out(self, actions: list[Action]) -> None:
        if self.blas.imposed and not self.core.running:
            self.blas.lift()
        for action in actions:
            if type(action) is TaskJob and action.worker is not None:
                self.send(action.worker, action)
            elif type(action) is Batch:
                self.batches.add(action)
                self.send(action.worker, partial(self._run_batch, action))
                if not self._is_timing:
                    self._is_timing = True
                    self.wake_dispatcher()
            elif isinstance(action, Transfer):
                self._send_transfer(action)
            elif type(action) is HostJob:
                action.signal.put(action)

    def _send_transfer(self, transfer: Transfer) -> None:
        lane = transfer.route.lanes[0]
        if not self.stopped:
            if lane not in self._lanes:
                self._lanes[lane] = SimpleQueue()
                self.in_codelets.add(self._start(" ".join(lane), self._carry, lane).ident)
            self._lanes[lane].put(transfer)

    def drain_inbox(self) -> None:
        """Hand out what is ready, and let go of the GIL until the workers have taken it. Batches
        are waited for briefly, since their worker needs the GIL again after each task."""
        super().drain_inbox()
        deadline = perf_counter() + _MOST_YIELDED_SECONDS
        while unseen := [batch for batch in [*self.batches] if not batch.was_awaited]:
            if (seconds := deadline - perf_counter()) <= 0:
                break
            unseen[0].was_awaited = True
            with suppress(Empty):
                unseen[0].collected.get(timeout=seconds)
        mailboxes, deadline = self._mailboxes.values(), perf_counter() + BATCH_SECONDS
        # A worker that is in a long task may have mail too.
        while not all(map(SimpleQueue.empty, mailboxes)) and perf_counter() < deadline:
            sleep(0)

    # The engine's own threads

    def _start(self, name: str, target: Callable[..., None], *args: Any) -> threading.Thread:
        thread = threading.Thread(target=target, args=args, name=f"startile {name}", daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _work(self, worker: Worker) -> None:
        mailbox, cache, blas = self._mailboxes[worker], self.cache, self.blas
        if self.binding is not None:
            self.binding.bind(worker)
        while (job := mailbox.get()) is not None:
            if isinstance(job, TaskJob):
                self.step(None, job, execute(job, cache, blas))
            else:
                job()
                del job  # It would keep its data alive.

    def _run_batch(self, batch: Batch) -> None:
        waiting, finished, cache, blas = batch.waiting, batch.finished, self.cache, self.blas
        deadline = perf_counter() + BATCH_SECONDS
        with suppress(IndexError):  # No task is left.
            while True:
                finished.append((job := waiting.popleft(), error := execute(job, cache, blas)))
                if error is not None or job.end > deadline:
                    break
        batch.ended = perf_counter()
        self.step()
        self.batches.remove(batch)
        batch.collected.put(None)

    def _carry(self, lane: Lane) -> None:
        while (transfer := self._lanes[lane].get()) is not None:
            self.step(partial(self.core.arrive, transfer, move(transfer, self.spill)))
            del transfer

    def _dispatch(self) -> None:
        while not self.stopped:
            if not self.wakeup.acquire(timeout=OVERDUE_SECONDS / 2 if self._is_timing else -1):
                self._is_timing = False  # First, or a batch that starts now could be missed.
                if self.batches:
                    self._is_timing = True
            if not self.stopped:
                self.step()
