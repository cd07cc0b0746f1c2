"""The compiled worker loop. It takes no lock, and runs no Python.

Tasks are numbered so that each worker's list is a run of rows. A row is ready when its count of
pending dependencies is zero. A worker claims the head of a list by advancing that list's cursor:
its own if it can, and otherwise anyone's. All the lists follow one topological order, so some head
is always ready or running.

A worker with nothing to do spins briefly and then sleeps. Whoever claims a task and sees another
that is ready wakes one sleeper.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from startile.runtime.graphs.primitives import (
    acquire_lock,
    add,
    advance,
    call,
    clock,
    exchange,
    load,
    release_lock,
)

# `Shared.words` has a line for the run and then two for each worker, so that none shares a line.
LINE = 16
SLEEPERS, STOP = 0, 1
CURSOR, END = 0, 1
ASLEEP, LOCK, SCRATCH, CURRENT = LINE, LINE + 1, LINE + 2, LINE + 3

TASKS, BUSY, JOULES, FIRST_START, LAST_END = range(5)
"""The columns of `Log.totals`."""

SLICE_SECONDS = 0.05
"""How often the loop returns to Python, which is when Ctrl-C is noticed."""
_PATIENCE = 64
"""Looks at its own list before a worker tries others'. Moving a short task costs more than that."""
_SPIN_SECONDS = 50e-6

_NONE, _OVER = -1, -2


class Rows(NamedTuple):
    thunks: np.ndarray
    frames: np.ndarray
    successors: np.ndarray
    edges: np.ndarray
    """Row i's successors are successors[edges[i] : edges[i + 1]]."""
    totals: np.ndarray
    """Which of the worker's totals the row adds to."""
    joules: np.ndarray


class Shared(NamedTuple):
    words: np.ndarray
    pending: np.ndarray
    workers: int


class Log(NamedTuple):
    workers: np.ndarray
    times: np.ndarray
    totals: np.ndarray


def _jit(function: Any) -> Any:
    return numba.njit(function, nogil=True, _nrt=False)  # No reference counts to contend for.


@_jit
def line(worker: int) -> int:
    return LINE + 2 * LINE * worker


@_jit
def _ready_head(shared: Shared, owner: int) -> int:
    row = load(shared.words, line(owner) + CURSOR)
    if row == shared.words[line(owner) + END]:
        return _OVER
    return row if load(shared.pending, row) == 0 else _NONE


@_jit
def _any_ready(shared: Shared, first: int) -> int:
    """A worker whose list has a ready head. Or none, or that the run is over."""
    found = _OVER
    for i in range(shared.workers if load(shared.words, STOP) == 0 else 0):
        owner = (first + i) % shared.workers
        row = _ready_head(shared, owner)
        if row >= 0:
            return owner
        found = max(found, row)
    return found


@_jit
def _claim(shared: Shared, me: int) -> int:
    for _ in range(_PATIENCE):
        if _ready_head(shared, me) != _NONE:
            break
    while True:
        owner: int = _any_ready(shared, me)
        if owner < 0:
            return owner
        row: int = _ready_head(shared, owner)
        if row >= 0 and advance(shared.words, line(owner) + CURSOR, row):
            return row


@_jit
def wake(shared: Shared, most: int) -> None:
    words = shared.words
    for worker in range(shared.workers):
        if (
            most
            and load(words, line(worker) + ASLEEP)
            and exchange(words, line(worker) + ASLEEP, 0)
        ):
            release_lock(words[line(worker) + LOCK])
            most -= 1


@_jit
def stop(shared: Shared) -> None:
    exchange(shared.words, STOP, 1)
    wake(shared, shared.workers)


@_jit
def _sleep(shared: Shared, me: int) -> None:
    """Announce it, look once more, and only then wait: so no call to wake is missed."""
    words, lock = shared.words, shared.words[line(me) + LOCK]
    exchange(words, line(me) + ASLEEP, 1)
    add(words, SLEEPERS, 1)
    woken = _any_ready(shared, me) == _NONE and acquire_lock(lock, int(SLICE_SECONDS * 1e6), 0) == 1
    if not woken and exchange(words, line(me) + ASLEEP, 0) == 0:  # A call is on its way.
        acquire_lock(lock, -1, 0)
    add(words, SLEEPERS, -1)


@_jit
def work(rows: Rows, shared: Shared, log: Log, me: int, until: float) -> bool:
    """True when there is nothing left to start. False if it returns only because of the time."""
    words, now = shared.words, clock()
    idle_since = now
    while now < until:
        row = _claim(shared, me)
        if row == _OVER:
            wake(shared, shared.workers)
            return True
        if row == _NONE:
            now = clock()
            if now > idle_since + _SPIN_SECONDS:
                _sleep(shared, me)
                idle_since = now = clock()
            continue
        if load(words, SLEEPERS) and _any_ready(shared, me) >= 0:
            wake(shared, 1)

        words[line(me) + CURRENT] = row
        start = clock()
        call(rows.thunks[row], rows.frames[row], words[line(me) + SCRATCH])
        idle_since = now = clock()
        for edge in range(rows.edges[row], rows.edges[row + 1]):
            add(shared.pending, rows.successors[edge], -1)

        log.workers[row], log.times[row, 0], log.times[row, 1] = me, start, now
        total = log.totals[me, rows.totals[row]]
        if not total[TASKS]:
            total[FIRST_START] = start
        total[TASKS] += 1
        total[BUSY] += now - start
        total[JOULES] += rows.joules[row]
        total[LAST_END] = now
    return False
