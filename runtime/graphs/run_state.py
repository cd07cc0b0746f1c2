"""The steps of the executor's threads: claiming and running tasks, sleeping, waking and inviting.

Everything here emits code. `executor.py` puts the steps together.
"""

from collections.abc import Callable
from functools import partial

from startile.kernels.codegen import atomics, cpython, ir, ndarrays
from startile.kernels.codegen.control import loop, when, while_
from startile.kernels.codegen.ir import Index, Value, Variable, Words, where
from startile.runtime.graphs import tables
from startile.runtime.graphs.tables import (
    ACCEPTED,
    FIRST_THREAD,
    STOPPED,
    THREAD_WORDS,
    Log,
    Mailbox,
    Relocation,
    Row,
    State,
    Thread,
)

SIGNALS_NANOSECONDS = 50_000_000
"""How often the caller runs signal handlers, which is when Ctrl-C is noticed."""
SPIN_NANOSECONDS = 100_000
_OWN_LIST_TRIES = 64
"""How often a thread looks at its own list before it steals. Moving a short task costs more."""
_INVITED_BY_EACH = 2
_LEAVING_MICROSECONDS = 50

FOR_EVER = -1
NONE_READY, NONE_LEFT = -1, -2


def new_held_lock() -> Value:
    """A lock to sleep on, or 0 if there is no memory. Hold the GIL for this and `free_held_lock`:
    CPython crashes if a thread allocates without it while another stops `tracemalloc`."""
    lock = cpython.new_lock()
    with when(~lock.equals(0)):
        cpython.acquire(lock)
    return lock


def free_held_lock(lock: Value) -> None:
    with when(~lock.equals(0)):
        cpython.release(lock)
        cpython.free_lock(lock)


def sleep_on(
    lock: Value, published: Value, must_wait: Callable[[], Value], microseconds: int
) -> None:
    """Publish the lock in a word, look once more, and only then wait: so no `wake_from` is missed.
    With no lock it returns at once."""
    with when(~lock.equals(0)):
        atomics.exchange(published, lock)
        is_woken = Variable(ir.FALSE)
        with when(must_wait()):
            is_woken.set(cpython.acquire(lock, microseconds))
        with when(~is_woken), when(atomics.exchange(published, 0).equals(0)):
            cpython.acquire(lock)  # Another thread is just about to release it.


def wake_from(published: Value) -> Value:
    """Wake the thread that sleeps on this word. Returns whether there was one."""
    lock = Variable(atomics.load(published))
    with when(~lock.equals(0)):
        lock.set(atomics.exchange(published, 0))
        with when(~lock.equals(0)):
            cpython.release(lock)
    return ~lock.equals(0)


class RunState:
    """A run's state in generated code. Each method emits code."""

    def __init__(self, state: Words) -> None:
        self.state, self.tables = state, Words(state[State.TABLES])
        self.threads = state[State.THREADS]
        self.values = state.after(state[State.VALUES])
        self._pending = state.after(state[State.PENDING])

    @classmethod
    def of(cls, ndarray: Value) -> "RunState":
        return cls(Words(ndarrays.address(ndarray)))

    def load(self, word: State) -> Value:
        return atomics.load(self.state.pointer(word))

    def ready_list(self, first: Value) -> Value:
        """A thread whose list has a ready head, or else `NONE_READY` or `NONE_LEFT`."""
        found, tried = Variable(ir.constant(NONE_LEFT)), Variable(ir.constant(0))
        lists = where(self.load(State.STOP).equals(0), self.threads, 0)
        for _ in while_(lambda: (tried < lists) & (found < 0)):
            owner = self._in_order_from(first, tried)
            head = self._ready_head(owner)
            found.set(where(head >= 0, owner, ir.maximum(found, head)))
            tried.set(tried + 1)
        return found

    def claim(self, me: Value) -> Value:
        """A row that this thread must now run, or else `NONE_READY` or `NONE_LEFT`."""
        tries = Variable(ir.constant(0))
        for _ in while_(
            lambda: (tries < _OWN_LIST_TRIES) & self._ready_head(me).equals(NONE_READY)
        ):
            tries.set(tries + 1)
        row, is_settled = Variable(ir.constant(0)), Variable(ir.FALSE)
        for _ in while_(lambda: ~is_settled):
            owner = self.ready_list(me)
            row.set(owner)
            is_settled.set(owner < 0)
            with when(owner >= 0):
                row.set(self._ready_head(owner))
                with when(row >= 0):
                    cursor = self._thread(owner).pointer(Thread.CURSOR)
                    is_settled.set(atomics.replace(cursor, row, row + 1))
        return row

    def execute(self, index: Value, me: Value) -> Value:
        """Call a row's function, log it and release its successors. Returns when it ended."""
        row = self.tables.after(len(Row) * index)
        log = Words(self.state[State.LOG]).after(len(Log) * index)
        frame = self._frame(row, self._thread(me))
        log[Log.THREAD], log[Log.START] = me, cpython.nanoseconds()
        status = ir.cast("sext", ir.call_address(row[Row.FUNCTION], ir.I32, frame), ir.I64)
        log[Log.STATUS], log[Log.END] = status, (end := cpython.nanoseconds())
        with when(status.equals(0)):
            for offset in loop(row[Row.SUCCESSORS], row[Row.SUCCESSORS_END]):
                atomics.add(self._pending.pointer(self.tables[offset]), -1)
        with when(~status.equals(0)):
            self.stop()
        return end

    def check_signals(self) -> None:
        """If a handler raises, stop. ctypes raises the exception when `lead` returns."""
        cpython.take_gil(self.state[State.CALLER_STATE])
        with when(cpython.run_signal_handlers()):
            self.stop()
        cpython.release_gil()

    def stop(self) -> None:
        atomics.exchange(self.state.pointer(State.STOP), STOPPED)
        self.wake(self.threads)

    def make_locks(self) -> None:
        """A lone thread never waits, so it needs none."""
        for thread in loop(0, where(self.threads > 1, self.threads, 0)):
            self._thread(thread)[Thread.OWN_LOCK] = new_held_lock()

    def free_locks(self) -> None:
        for thread in loop(0, self.threads):
            free_held_lock(self._thread(thread)[Thread.OWN_LOCK])

    def sleep(
        self,
        me: Index,
        must_wait: Callable[[], Value],
        microseconds: int = SIGNALS_NANOSECONDS // 1000,
    ) -> None:
        atomics.add(self.state.pointer(State.SLEEPERS), 1)
        thread = self._thread(me)
        sleep_on(thread[Thread.OWN_LOCK], thread.pointer(Thread.LOCK), must_wait, microseconds)
        atomics.add(self.state.pointer(State.SLEEPERS), -1)

    def wake(self, most: Index) -> None:
        left = Variable(ir.value(most))
        for thread in loop(0, where(self.load(State.SLEEPERS) > 0, self.threads, 0)):
            with when(left > 0), when(wake_from(self._thread(thread).pointer(Thread.LOCK))):
                left.set(left - 1)

    def invite(self) -> None:
        """Invite the next workers, until some have been woken. One that is busy may come later."""
        left, end = Variable(ir.constant(_INVITED_BY_EACH)), self.state[State.INVITED_END]
        for _ in while_(lambda: (left > 0) & (self.load(State.NEXT_INVITED) < end)):
            number = atomics.add(self.state.pointer(State.NEXT_INVITED), 1)
            with when(number < end):
                thread = self._thread(number)
                thread[Thread.STATE] = ir.to_address(self.state.pointer(0))
                mailbox, address = Words(thread[Thread.MAILBOX]), ir.to_address(thread.pointer(0))
                with (
                    when(atomics.replace(mailbox.pointer(Mailbox.INVITATION), 0, address)),
                    when(wake_from(mailbox.pointer(Mailbox.LOCK))),
                ):
                    left.set(left - 1)

    def join(self, first_invited: Value) -> None:
        """As thread 0, wait until no other thread uses the state. No task may be left to start.

        An invitation that has not been accepted is withdrawn. A worker invites only later threads,
        so one pass in order finds them all.
        """
        self._wait_while(lambda: self.load(State.WORKING) > 0, SIGNALS_NANOSECONDS // 1000)
        for number in loop(first_invited, self.state[State.INVITED_END]):
            thread = self._thread(number)
            invitation = Words(thread[Thread.MAILBOX]).pointer(Mailbox.INVITATION)
            address = ir.to_address(thread.pointer(0))
            with when(atomics.load(invitation).equals(address)):
                atomics.replace(invitation, address, 0)
            self._wait_while(partial(_holds, invitation, address + ACCEPTED), _LEAVING_MICROSECONDS)

    def number_of(self, thread_address: Value) -> Value:
        number: Value = (thread_address - ir.to_address(self._thread(0).pointer(0))) // (
            8 * THREAD_WORDS
        )
        return number

    def take_nearest_thread(self) -> Value:
        """For a member of the team: become the free thread that is nearest to its CPU."""
        cpu = ir.cast("sext", ir.call_address(self.state[State.CURRENT_CPU], ir.I32), ir.I64)
        is_known = (cpu >= 0) & (cpu < self.state[State.CPUS])
        count = self.state[State.TEAM_WORKERS]
        nearest = Words(self.state[State.THREAD_OF_CPU])[where(is_known, cpu, 0)] % count
        me, tried = Variable(ir.constant(0)), Variable(ir.constant(0))
        for _ in while_(lambda: me.equals(0)):
            other = self._in_order_from(nearest, tried)
            taken = self._thread(other).pointer(Thread.IS_TAKEN)
            with when((other > 0) & (other < count)), when(atomics.exchange(taken, 1).equals(0)):
                me.set(other)
            tried.set(tried + 1)
        return me

    def _in_order_from(self, first: Value, steps: Value) -> Value:
        """Going round the threads of a NUMA node from `first`, and then round all the others."""
        start, end = (self._thread(first)[word] for word in (Thread.NODE_START, Thread.NODE_END))
        near, far = first + steps, start + steps
        near = where(near < end, near, near - (end - start))
        return where(far < end, near, where(far < self.threads, far, far - self.threads))

    def _wait_while(self, condition: Callable[[], Value], microseconds: int) -> None:
        """As thread 0, spin briefly, and then sleep for so long at a time."""
        with when(condition()):
            since = cpython.nanoseconds()
            for _ in while_(condition):
                with when(cpython.nanoseconds() > since + SPIN_NANOSECONDS):
                    self.sleep(0, condition, microseconds)

    def _thread(self, thread: Index) -> Words:
        return self.state.after(FIRST_THREAD + THREAD_WORDS * thread)

    def _ready_head(self, owner: Value) -> Value:
        """The first row of a thread's list if it is ready, else `NONE_READY` or `NONE_LEFT`."""
        thread, found = self._thread(owner), Variable(ir.constant(NONE_LEFT))
        row = atomics.load(thread.pointer(Thread.CURSOR))
        with when(row < thread[Thread.END]):
            found.set(where(atomics.load(self._pending.pointer(row)).equals(0), row, NONE_READY))
        return found

    def _frame(self, row: Words, thread: Words) -> Value:
        """The row's own frame if nothing in it changes, and otherwise a relocated copy."""
        frame = Variable(self.tables.pointer(row[Row.FRAME]))
        with when(row[Row.RELOCATIONS] < row[Row.RELOCATIONS_END]):
            copy = self.state.after(thread[Thread.FRAME])
            ir.copy_bytes(copy.pointer(0), frame, 8 * (row[Row.FRAME_END] - row[Row.FRAME]))
            for offset in loop(row[Row.RELOCATIONS], row[Row.RELOCATIONS_END], len(Relocation)):
                position, factor, left, right = (self.tables[offset + n] for n in Relocation)
                value = where(
                    left.equals(tables.SCRATCH), thread[Thread.SCRATCH], self.values[left]
                )
                copy[position] += factor * value * self.values[right]
            frame.set(copy.pointer(0))
        return frame


def _holds(word: Value, expected: Value) -> Value:
    return atomics.load(word).equals(expected)
