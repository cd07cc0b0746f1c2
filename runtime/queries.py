"""What the packages above the runtime may ask of it, beyond the methods that users see."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from startile.runtime import reads
from startile.runtime.base.modes import READ
from startile.runtime.handle import Handle, lease_of, use, view_of
from startile.runtime.recording import Recording
from startile.runtime.runtime import Runtime, state_of
from startile.runtime.scheduler.policies import Policy


def check_usable(runtime: Runtime) -> None:
    """Raise if it is closed, or if this thread is running one of its tasks."""
    state_of(runtime).engine.check_usable()


def kernel_cache_of(runtime: Runtime) -> Path | None:
    """The folder for its compiled kernels."""
    return state_of(runtime).engine.cache


def label_of(runtime: Runtime) -> str | None:
    """The text of this thread's innermost `runtime.label` block."""
    return state_of(runtime).label()


def is_capturing(runtime: Runtime) -> bool:
    """Whether this thread is inside `runtime.capture()`."""
    return state_of(runtime).recording() is not None


def recording_of(runtime: Runtime) -> Recording | None:
    """What this thread's `runtime.capture()` block has recorded so far, if it is in one."""
    return state_of(runtime).recording()


def check_readable(
    handle: Handle, reader: str, parts: Callable[[Handle], Iterable[Handle]] | None = None
) -> None:
    """Raise unless tasks may read the handle, or the `parts` of it that this function gives.
    Inside `capture()`, whether they have been written is checked when the graph runs."""
    state = lease_of(handle).state
    if use(handle, state, READ).root.unwritten is not None:
        read = [handle] if parts is None else parts(handle)
        accesses = [reads.Access(view_of(part), reader, writes=False) for part in read]
        if (recording := state.recording()) is None:
            reads.check(accesses)
        else:
            recording.accesses += accesses


def incomplete_rows(handle: Handle, rows: np.ndarray) -> np.ndarray:
    """Those of these indices into its first axis at which some element has not been written."""
    view = view_of(handle)
    unwritten = view.root.unwritten
    return rows[:0] if unwritten is None else unwritten.incomplete_rows(view.layout, rows)


def settle(runtime: Runtime) -> None:
    """Wait for every task submitted so far, and leave their failures for `wait` to raise."""
    check_usable(runtime)
    state_of(runtime).engine.wait_for_all()


def spent(runtime: Runtime) -> tuple[float, float | None]:
    """The seconds on its clock, and the joules so far with those of links and idle workers."""
    recorder = state_of(runtime).engine.recorder
    seconds = state_of(runtime).engine.now() - recorder.epoch
    return seconds, recorder.joules_by(seconds)


def policy_of(runtime: Runtime) -> Policy:
    return state_of(runtime).settings.policy


def weights_of(runtime: Runtime) -> tuple[float, float]:
    """What its policy makes of a second and of a joule. One that does not say minds only time."""
    policy = state_of(runtime).settings.policy
    return getattr(policy, "time", 1.0), getattr(policy, "energy", 0.0)


def is_owned(handle: Handle) -> bool:
    """Whether its memory is the runtime's, and so counts against `memory_limit`."""
    return view_of(handle).root.owned


def is_on_gpu(handle: Handle) -> bool:
    """Whether it is of an array that was registered where it lay, in a GPU's memory."""
    return view_of(handle).root.residence is not None


def moves_data(runtime: Runtime) -> bool:
    """Whether it has more than one memory node."""
    return state_of(runtime).moves_data
