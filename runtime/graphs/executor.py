"""The executor: a generated loop that runs a compiled graph's tasks, with no Python between them.

A task is ready when its count of unfinished dependencies is zero. A thread claims the head of a
list by advancing that list's cursor: its own list if it can, and otherwise any other. All the lists
follow one topological order, so some head is always ready or running.

A thread with nothing to do spins briefly and then sleeps. A thread that claims a task and sees
another that is ready wakes one sleeper. The caller is thread 0, and runs Python's signal handlers
between tasks. `tables.py` names the words that are used here.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from startile.kernels.cache import version_of
from startile.kernels.codegen import atomics, cpython, ir, jit, ndarrays, target
from startile.kernels.codegen.control import Function, leave, loop, when, while_
from startile.kernels.codegen.ir import Index, Value, Variable, Words, where
from startile.runtime.graphs import tables
from startile.runtime.graphs.tables import (
    FIRST_PARAMETER,
    LINE,
    Bound,
    Log,
    Relocation,
    Row,
    State,
    Sum,
    Thread,
)

_SIGNALS_NANOSECONDS = 50_000_000
"""How often the caller runs signal handlers, which is when Ctrl-C is noticed."""
_SPIN_NANOSECONDS = 100_000
_OWN_LIST_TRIES = 64
"""How often a thread looks at its own list before it steals. Moving a short task costs more."""
_FILL_BYTES = 32 << 10

_NONE_READY, _NONE_LEFT = -1, -2

STOPPED, OUT_OF_BOUNDS = 1, 2
"""Why a run is incomplete. In the second case its parameters put a view outside its array, and no
task has started."""


class Executor:
    """The loaded functions. `bind` and `lead` take the tuple (state, log, values of the
    parameters, *arrays), `add_up` its own tuple, and the others the state."""

    def __init__(self, cache: Path | None) -> None:
        cpython.link()
        key = version_of(Path(__file__), Path(tables.__file__)), cpython.VERSION
        self._library = jit.Library(_FUNCTIONS, key, target.host(), cache)
        holding_gil, releasing_gil, word = ctypes.PYFUNCTYPE, ctypes.CFUNCTYPE, ctypes.c_int64
        self.bind = self._function(_bind, holding_gil)
        self.lead = self._function(_lead, holding_gil)
        self.help = self._function(_help, releasing_gil, word)
        self.stop = self._function(_stop, holding_gil)
        self.join = self._function(_join, releasing_gil)
        self.add_up = self._function(_add_up, holding_gil)
        self.fill_address = self._library.address(_fill.__name__)

    @classmethod
    def load(cls, cache: Path | None) -> "Executor":
        return jit.load_once(__name__, partial(cls, cache))

    def _function(self, generator: Any, prototype: Any, *more: Any) -> Callable[..., int]:
        address = self._library.address(generator.__name__)
        function: Callable[..., int] = prototype(ctypes.c_int32, ctypes.py_object, *more)(address)
        return function


# The functions that Python calls


def _bind(objects: Value) -> None:
    """Note the parameters in the state, and where the log and the arrays lie. Returns
    `OUT_OF_BOUNDS` or 0."""
    run = _Run.of(cpython.item(objects, 0))
    run.state[State.LOG] = ndarrays.address(cpython.item(objects, 1))
    values = cpython.item(objects, 2)
    for n in loop(0, cpython.length(values)):
        run.values[n + FIRST_PARAMETER] = cpython.integer(cpython.item(values, n))
    first, position = run.state[State.RANKS], Variable(run.state[State.ARRAY_VALUES])
    for offset in loop(first, run.state[State.BOUNDS]):
        array, rank = cpython.item(objects, offset - first + 3), run.tables[offset]
        run.state[position] = ndarrays.address(array)
        for axis in loop(0, rank):
            run.state[position + 1 + axis] = ndarrays.stride(array, axis)
        position.set(position + 1 + rank)

    for offset in loop(run.state[State.BOUNDS], run.state[State.BOUNDS_END], len(Bound)):
        bound = run.tables.after(offset)
        whole = ndarrays.length(cpython.item(objects, bound[Bound.ARRAY] + 3), bound[Bound.AXIS])
        start = bound[Bound.START] + run.values[bound[Bound.START_VALUE]]
        length = bound[Bound.LENGTH] + run.values[bound[Bound.LENGTH_VALUE]]
        with when((start < 0) | (length < 0) | (length > whole - start)):
            leave(OUT_OF_BOUNDS)


def _lead(objects: Value) -> None:
    """Bind, work as thread 0, and wait until no task is running. Returns 0 if all succeeded."""
    status, state = ir.call(_bind.__name__, ir.I32, objects), cpython.item(objects, 0)
    with when(status > 0):
        leave(status)
    run = _Run.of(state)
    run.state[State.CALLER], parallel = cpython.thread_ident(), run.state[State.PARALLEL]
    run.state[State.CALLER_STATE] = cpython.release_gil()
    with when(parallel.equals(0)):
        ir.call(_work.__name__, ir.I32, run.state.pointer(0), ir.constant(0))
    with when(~parallel.equals(0)):
        size, no_flags = (
            ir.cast("trunc", run.state[State.TEAM_SIZE], ir.I32),
            ir.constant(0, ir.I32),
        )
        ir.call_address(
            parallel, ir.VOID, ir.function(_work_in_team.__name__), state, size, no_flags
        )
    ir.call(_join.__name__, ir.I32, state)
    cpython.take_gil(run.state[State.CALLER_STATE])
    leave(ir.cast("trunc", run.load(State.STOP), ir.I32))


def _help(state: Value, me: Value) -> None:
    """Work as another thread. One that comes after the run has ended reads only the state."""
    ir.call(_work.__name__, ir.I32, ir.to_pointer(ndarrays.address(state)), me)


def _stop(state: Value) -> None:
    """Let no more tasks start."""
    _Run.of(state).stop()


def _join(state: Value) -> None:
    """As thread 0, wait for the tasks that are running. No more may be left to start."""
    run, since = _Run.of(state), cpython.nanoseconds()

    def is_busy() -> Value:
        return run.load(State.WORKING) > 0

    for _ in while_(is_busy):
        with when(cpython.nanoseconds() > since + _SPIN_NANOSECONDS):
            run.sleep(0, is_busy)


def _add_up(objects: Value) -> None:
    """Add the tasks that succeeded to `sums`, given the tuple (log, row_kinds, sums). That has the
    shape (kinds, threads, len(Sum)), and the log may be that of several runs."""
    arrays = [cpython.item(objects, n) for n in range(3)]
    log, row_kinds, sums = (Words(ndarrays.address(array)) for array in arrays)
    rows, threads = ndarrays.length(arrays[1], 0), ndarrays.length(arrays[2], 1)
    for first in loop(0, ndarrays.length(arrays[0], 0), rows):
        for row in loop(0, rows):
            task = log.after(len(Log) * (first + row))
            start, end = task[Log.START], task[Log.END]
            with when(~end.equals(0) & task[Log.STATUS].equals(0)):
                total = sums.after(len(Sum) * (row_kinds[row] * threads + task[Log.THREAD]))
                earliest = where(total[Sum.TASKS].equals(0), start, total[Sum.START])
                total[Sum.START] = ir.minimum(earliest, start)
                total[Sum.END] = ir.maximum(total[Sum.END], end)
                total[Sum.BUSY] += end - start
                total[Sum.TASKS] += 1


# The functions that only generated code calls


def _work(words: Value, me: Value) -> None:
    """Run tasks until none is left to start."""
    run = _Run(Words(words))
    atomics.add(run.state.pointer(State.WORKING), 1)
    now = Variable(cpython.nanoseconds())
    idle_since, signals_checked = Variable(now), Variable(now)
    row = Variable(ir.constant(_NONE_READY))
    for _ in while_(lambda: row > _NONE_LEFT):
        row.set(run.claim(me))
        with when(row >= 0):
            with when(run.load(State.SLEEPERS) > 0), when(run.ready_list(me) >= 0):
                run.wake(1)
            now.set(run.execute(row, me))
            idle_since.set(now)
        with when(row.equals(_NONE_READY)):
            now.set(cpython.nanoseconds())
            with when(now > idle_since + _SPIN_NANOSECONDS):
                run.sleep(me, lambda: run.ready_list(me).equals(_NONE_READY))
                now.set(cpython.nanoseconds())
                idle_since.set(now)
        is_due = (row > _NONE_LEFT) & (now > signals_checked + _SIGNALS_NANOSECONDS)
        with when(me.equals(0) & is_due):
            run.check_signals()
            signals_checked.set(now)
    atomics.add(run.state.pointer(State.WORKING), -1)
    run.wake(run.threads)


def _work_in_team(state: Value) -> None:
    run, me = _Run.of(state), Variable(ir.constant(0))
    with when(~cpython.thread_ident().equals(run.state[State.CALLER])):
        me.set(atomics.add(run.state.pointer(State.TEAM_JOINED), 1) + 1)
    with when(me < run.state[State.TEAM_WORKERS]):
        ir.call(_work.__name__, ir.I32, run.state.pointer(0), me)


def _fill(frame: Value) -> None:
    """The built-in codelet. Its frame has an address, a size and an element's size in bytes, and
    then the element. What has been filled is copied onwards, in parts that stay in the cache."""
    words = Words(frame)
    start, nbytes = ir.to_pointer(words[0]), words[1]
    done = Variable(ir.minimum(words[2], nbytes))
    part = Variable(done)
    ir.copy_bytes(start, words.pointer(3), done)
    for _ in while_(lambda: done < nbytes):
        ir.copy_bytes(ir.advance(start, done), start, ir.minimum(part, nbytes - done))
        done.set(done + part)
        part.set(where(part < _FILL_BYTES, done, part))


_FUNCTIONS = [
    Function(generator.__name__, [ir.POINTER, *[ir.I64] * integers], generator)
    for generator, integers in (
        (_work, 1), (_work_in_team, 0), (_join, 0), (_bind, 0), (_lead, 0), (_help, 1), (_stop, 0),
        (_fill, 0), (_add_up, 0),
    )
]  # fmt: skip


class _Run:
    """A run's state in generated code. Each method emits code."""

    def __init__(self, state: Words) -> None:
        self.state, self.tables = state, Words(state[State.TABLES])
        self.threads = state[State.THREADS]
        self.values = state.after(state[State.VALUES])
        self._pending = state.after(state[State.PENDING])

    @classmethod
    def of(cls, ndarray: Value) -> "_Run":
        return cls(Words(ndarrays.address(ndarray)))

    def load(self, word: State) -> Value:
        return atomics.load(self.state.pointer(word))

    def ready_list(self, first: Value) -> Value:
        """A thread whose list has a ready head, or else `_NONE_READY` or `_NONE_LEFT`."""
        found, tried = Variable(ir.constant(_NONE_LEFT)), Variable(ir.constant(0))
        lists = where(self.load(State.STOP).equals(0), self.threads, 0)
        for _ in while_(lambda: (tried < lists) & (found < 0)):
            owner = first + tried
            owner = where(owner < lists, owner, owner - lists)
            head = self._ready_head(owner)
            found.set(where(head >= 0, owner, ir.maximum(found, head)))
            tried.set(tried + 1)
        return found

    def claim(self, me: Value) -> Value:
        """A row that this thread must now run, or else `_NONE_READY` or `_NONE_LEFT`."""
        tries = Variable(ir.constant(0))
        for _ in while_(
            lambda: (tries < _OWN_LIST_TRIES) & self._ready_head(me).equals(_NONE_READY)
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

    def sleep(self, me: Index, must_wait: Callable[[], Value]) -> None:
        """Announce it, look once more, and only then wait: so no call to `wake` is missed."""
        lock, published = cpython.new_lock(), self._thread(me).pointer(Thread.LOCK)
        with when(~lock.equals(0)):
            cpython.acquire(lock)
            atomics.exchange(published, lock)
            atomics.add(self.state.pointer(State.SLEEPERS), 1)
            is_woken = Variable(ir.FALSE)
            with when(must_wait()):
                is_woken.set(cpython.acquire(lock, _SIGNALS_NANOSECONDS // 1000))
            with when(~is_woken), when(atomics.exchange(published, 0).equals(0)):
                cpython.acquire(lock)  # Another thread is just about to release it.
            atomics.add(self.state.pointer(State.SLEEPERS), -1)
            cpython.release(lock)
            cpython.free_lock(lock)

    def wake(self, most: Index) -> None:
        left = Variable(ir.value(most))
        for thread in loop(0, where(self.load(State.SLEEPERS) > 0, self.threads, 0)):
            published = self._thread(thread).pointer(Thread.LOCK)
            with when((left > 0) & ~atomics.load(published).equals(0)):
                lock = atomics.exchange(published, 0)
                with when(~lock.equals(0)):
                    cpython.release(lock)
                    left.set(left - 1)

    def _thread(self, thread: Index) -> Words:
        return self.state.after(2 * LINE * (thread + 1))

    def _ready_head(self, owner: Value) -> Value:
        """The first row of a thread's list if it is ready, else `_NONE_READY` or `_NONE_LEFT`."""
        thread, found = self._thread(owner), Variable(ir.constant(_NONE_LEFT))
        row = atomics.load(thread.pointer(Thread.CURSOR))
        with when(row < thread[Thread.END]):
            found.set(where(atomics.load(self._pending.pointer(row)).equals(0), row, _NONE_READY))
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
