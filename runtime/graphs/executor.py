"""The executor: a generated loop that runs a compiled graph's tasks, with no Python between them.

A task is ready when its count of unfinished dependencies is zero. A thread claims the head of a
list by advancing that list's cursor: its own list if it can, then one on its NUMA node, and then
any other. All the lists follow one topological order, so some head is always ready or running.

A thread with nothing to do spins briefly and then sleeps. A thread that claims a task and sees
another that is ready wakes one sleeper. The caller is thread 0, and runs Python's signal handlers
between tasks. It invites two parked workers to the run, and each of them two more.
`tables.py` names the words that are used here.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from startile.kernels.cache import version_of
from startile.kernels.codegen import atomics, cpython, ir, jit, ndarrays, target
from startile.kernels.codegen.control import Function, leave, loop, when, while_
from startile.kernels.codegen.ir import Value, Variable, Words, where
from startile.runtime.graphs import run_state, tables
from startile.runtime.graphs.run_state import (
    FOR_EVER,
    NONE_LEFT,
    NONE_READY,
    SIGNALS_NANOSECONDS,
    SPIN_NANOSECONDS,
    RunState,
    free_held_lock,
    new_held_lock,
    sleep_on,
    wake_from,
)
from startile.runtime.graphs.tables import (
    ACCEPTED,
    FIRST_PARAMETER,
    OUT_OF_BOUNDS,
    STOPPED,
    Bound,
    Log,
    Mailbox,
    Repeat,
    State,
    Sum,
    Thread,
)

_FILL_BYTES = 32 << 10


class Executor:
    """The loaded functions. `lead` takes the tuple (state, log, values of the parameters,
    *arrays), `repeat` and `add_up` their own tuples, `serve` and `unpark` a mailbox, and `stop` the
    state."""

    def __init__(self, cache: Path | None) -> None:
        cpython.link()
        key = (
            version_of(*map(Path, (__file__, run_state.__file__, tables.__file__))),
            cpython.VERSION,
        )
        self._library = jit.Library(_FUNCTIONS, key, target.host(), cache)
        self.lead, self.stop, self.add_up = map(self._function, (_lead, _stop, _add_up))
        self.serve, self.unpark, self.repeat = map(self._function, (_serve, _unpark, _repeat))
        self.fill_address = self._library.address(_fill.__name__)

    @classmethod
    def load(cls, cache: Path | None) -> "Executor":
        return jit.load_once(__name__, partial(cls, cache))

    def _function(self, generator: Any) -> Callable[..., int]:
        """It is called with the GIL held."""
        address = self._library.address(generator.__name__)
        function: Callable[..., int] = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.py_object)(address)
        return function


# The functions that Python calls


def _lead(objects: Value) -> None:
    """Bind, work as thread 0, and wait until no task is running. Returns 0 if all succeeded."""
    status, state = ir.call(_bind.__name__, ir.I32, objects), cpython.item(objects, 0)
    with when(status > 0):
        leave(status)
    run = RunState.of(state)
    run.state[State.CALLER], parallel = cpython.thread_ident(), run.state[State.PARALLEL]
    run.make_locks()
    run.state[State.CALLER_STATE] = cpython.release_gil()
    first_invited = run.state[State.NEXT_INVITED]
    run.invite()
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
    run.join(first_invited)
    cpython.take_gil(run.state[State.CALLER_STATE])
    run.free_locks()
    leave(ir.cast("trunc", run.load(State.STOP), ir.I32))


def _repeat(objects: Value) -> None:
    """`lead` again and again, given the tuple (its tuple, the state to start from, the words of
    `Repeat`, a mask). The mask has the bits of `UNTIL`'s element that make it true."""
    each_run, fresh, words, mask = (cpython.item(objects, n) for n in range(4))
    state, control = RunState.of(cpython.item(each_run, 0)).state, Words(ndarrays.address(words))
    for run in loop(0, control[Repeat.TIMES]):
        kept = State.STOP + 1  # Another thread may have set it.
        nbytes = 8 * (ndarrays.length(fresh, 0) - kept)
        ir.copy_bytes(state.pointer(kept), Words(ndarrays.address(fresh)).pointer(kept), nbytes)
        control[Repeat.CURRENT], state[State.LOG_OFFSET] = run, run * control[Repeat.LOG_BYTES]
        status = ir.call(_lead.__name__, ir.I32, each_run)
        with when(~status.equals(0)):
            leave(status)
        with when(cpython.run_signal_handlers()):
            leave(STOPPED)
        for n in loop(0, ndarrays.length(mask, 0)):
            addresses = control[Repeat.UNTIL] + n, ndarrays.address(mask) + n
            byte, bits = (ir.load(ir.to_pointer(x), ir.INTEGERS[1]) for x in addresses)
            with when(~(byte & bits).equals(0)):
                leave(0)


def _serve(ndarray: Value) -> None:
    """As a parked worker, work in each run that it is invited to, until it must return."""
    mailbox = Words(ndarrays.address(ndarray))
    invitation = mailbox.pointer(Mailbox.INVITATION)

    def may_stay() -> Value:
        return atomics.load(mailbox.pointer(Mailbox.MUST_RETURN)).equals(0)

    def is_idle() -> Value:
        return may_stay() & atomics.load(invitation).equals(0)

    lock = new_held_lock()
    thread_state = cpython.release_gil()
    for _ in while_(may_stay):
        thread = atomics.load(invitation)
        with when(thread.equals(0)):
            sleep_on(lock, mailbox.pointer(Mailbox.LOCK), is_idle, FOR_EVER)
        with when(~thread.equals(0)), when(atomics.replace(invitation, thread, thread + ACCEPTED)):
            run = RunState(Words(Words(thread)[Thread.STATE]))
            run.invite()
            ir.call(_work.__name__, ir.I32, run.state.pointer(0), run.number_of(thread))
            atomics.exchange(invitation, 0)  # The run's state may be freed from here on.
    atomics.exchange(mailbox.pointer(Mailbox.MUST_RETURN), 0)
    cpython.take_gil(thread_state)
    free_held_lock(lock)


def _unpark(ndarray: Value) -> None:
    mailbox = Words(ndarrays.address(ndarray))
    atomics.exchange(mailbox.pointer(Mailbox.MUST_RETURN), 1)
    wake_from(mailbox.pointer(Mailbox.LOCK))


def _stop(state: Value) -> None:
    """Let no more tasks start."""
    RunState.of(state).stop()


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


def _bind(objects: Value) -> None:
    """Note the parameters in the state, and where the log and the arrays lie. Returns
    `OUT_OF_BOUNDS` or 0."""
    run = RunState.of(cpython.item(objects, 0))
    run.state[State.LOG] = ndarrays.address(cpython.item(objects, 1)) + run.state[State.LOG_OFFSET]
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


def _work(words: Value, me: Value) -> None:
    """Run tasks until none is left to start."""
    run = RunState(Words(words))
    atomics.add(run.state.pointer(State.WORKING), 1)
    now = Variable(cpython.nanoseconds())
    idle_since, signals_checked = Variable(now), Variable(now)
    row = Variable(ir.constant(NONE_READY))
    for _ in while_(lambda: row > NONE_LEFT):
        row.set(run.claim(me))
        with when(row >= 0):
            with when(run.load(State.SLEEPERS) > 0), when(run.ready_list(me) >= 0):
                run.wake(1)
            now.set(run.execute(row, me))
            idle_since.set(now)
        with when(row.equals(NONE_READY)):
            now.set(cpython.nanoseconds())
            with when(now > idle_since + SPIN_NANOSECONDS):
                run.sleep(me, lambda: run.ready_list(me).equals(NONE_READY))
                now.set(cpython.nanoseconds())
                idle_since.set(now)
        is_due = (row > NONE_LEFT) & (now > signals_checked + SIGNALS_NANOSECONDS)
        with when(me.equals(0) & is_due):
            run.check_signals()
            signals_checked.set(now)
    atomics.add(run.state.pointer(State.WORKING), -1)
    run.wake(run.threads)


def _work_in_team(state: Value) -> None:
    run, me = RunState.of(state), Variable(ir.constant(0))
    with when(~cpython.thread_ident().equals(run.state[State.CALLER])):
        me.set(atomics.add(run.state.pointer(State.TEAM_JOINED), 1) + 1)
    with when(me < run.state[State.TEAM_WORKERS]):
        with when((me > 0) & ~run.state[State.CURRENT_CPU].equals(0)):
            me.set(run.take_nearest_thread())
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
        (_work, 1), (_work_in_team, 0), (_bind, 0), (_lead, 0), (_serve, 0), (_unpark, 0),
        (_stop, 0), (_fill, 0), (_add_up, 0), (_repeat, 0),
    )
]  # fmt: skip
