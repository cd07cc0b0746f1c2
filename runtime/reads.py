"""Refusing to read runtime-owned data that nothing has written, which would be leftover memory.

`data/unwritten.py` keeps track of the elements. This module applies it to tasks, to `acquire` and
to captured graphs. A root that is written throughout is no longer tracked, and costs nothing here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from startile.runtime.base.errors import ArgumentError
from startile.runtime.base.modes import Mode
from startile.runtime.data.root import Root, View
from startile.runtime.data.unwritten import Unwritten
from startile.runtime.tasks.job import TaskJob


class Access(NamedTuple):
    """A use of a root that has unwritten elements."""

    view: View
    reader: str | None
    """Who reads it, for a message. None if it is not read."""
    writes: bool


def accesses_of(job: TaskJob) -> Sequence[Access]:
    """Those of a task. Its reads come first, since it cannot read what it writes itself."""
    for view in job.views:
        if view.root.unwritten is not None:
            break
    else:
        return ()
    codelet = job.signature.codelet
    pairs = zip(job.views, job.modes, strict=True)
    tracked = [(view, mode) for view, mode in pairs if view.root.unwritten is not None]
    read = () if codelet.skips_unwritten else [view for view, mode in tracked if mode.reads]
    return [
        *[Access(view, f"the codelet {codelet.name}", False) for view in read],
        *[Access(view, None, True) for view, mode in tracked if mode.writes],
    ]


def check(accesses: Sequence[Access]) -> None:
    for access in accesses:
        _check(access, access.view.root.unwritten)


def check_in_order(accesses: Sequence[Access]) -> None:
    """Like `check`, where each read also sees the writes that are listed before it."""
    trials: dict[Root, Unwritten] = {}
    for access in accesses:
        if (unwritten := (root := access.view.root).unwritten) is not None:
            trial = trials[root] = trials.get(root) or unwritten.copy()
            _check(access, trial)
            if access.writes:
                trial.write(access.view.layout)


def note_writes(accesses: Sequence[Access]) -> None:
    for view, _, writes in accesses:
        if writes and (unwritten := view.root.unwritten) is not None:
            if view.layout.size == view.root.size:
                view.root.unwritten = None
            else:
                unwritten.write(view.layout)


@contextmanager
def acquiring(view: View, mode: Mode) -> Iterator[bool]:
    """For a thread's `acquire` block. Tasks submitted inside may read what it is to write, but if
    it raises, what had no value still has none. Yields whether it is to give any their first."""
    if (unwritten := view.root.unwritten) is None or mode.reads:
        yield False
        return
    is_first = unwritten.lacks_any_of(view.layout)
    unwritten.acquired.append(view.layout)
    try:
        yield is_first
        note_writes([Access(view, None, True)])
    finally:
        unwritten.acquired.remove(view.layout)


def _check(access: Access, unwritten: Unwritten | None) -> None:
    view, reader, _ = access
    if reader is None or unwritten is None:
        return
    if unwritten.lacks_any_of(view.layout):
        raise ArgumentError(
            f"{reader} would read elements of a {view.root.dtype}{list(view.root.shape)} that "
            "nothing has written: write them first, or make it with zeros() and not empty()"
        )
    if unwritten is view.root.unwritten and unwritten.is_complete:
        view.root.unwritten = None
