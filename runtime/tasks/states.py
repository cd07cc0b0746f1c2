"""The states of a job, and the table of the transitions between them.

    on one machine   NEW -> WAITING -> QUEUED -> STAGING -> RUNNING  -> DONE
    in a batch       NEW -> WAITING -> PLACED -> DONE
    on a cluster     NEW -> WAITING -> QUEUED -> PLACED  -> REPORTED -> DONE

The runtime changes a state by assigning to `job.state`. After `validate`, which the tests call,
each such assignment goes through `transition`. So the check cannot be forgotten at any of them,
and costs nothing while it is off.
"""

from typing import Any, Final, Literal

State = Literal["new", "waiting", "queued", "staging", "running", "placed", "reported", "done"]

NEW: Final = "new"
"""Made, and not yet in the graph."""
WAITING: Final = "waiting"
"""In the graph, waiting for dependencies, for memory, or for its turn among `commute` tasks."""
QUEUED: Final = "queued"
"""Held by the policy."""
STAGING: Final = "staging"
"""Waiting for its data to reach its worker, or the host."""
RUNNING: Final = "running"
"""A worker is executing the task, or a user's thread holds the data that it has borrowed."""
PLACED: Final = "placed"
"""In a batch for a worker, which may not have started it."""
REPORTED: Final = "reported"
"""Its cluster worker has reported it, and it ends as soon as its dependencies have."""
DONE: Final = "done"
"""Out of the graph. It succeeded unless it has a `failure`."""

TRANSITIONS: Final[dict[tuple[State, State], str]] = {
    (NEW, WAITING): "it is submitted",
    (WAITING, QUEUED): "a task is ready, and is pushed to the policy",
    (WAITING, STAGING): "a thread or a write-back needs data brought to the host",
    (WAITING, RUNNING): "a thread borrows data that is on the host",
    (WAITING, PLACED): "a short task joins a batch on this machine",
    (WAITING, DONE): "it has nothing to run, is cancelled, or would read spoiled data",
    (QUEUED, STAGING): "a worker takes it, on a machine with several memory nodes",
    (QUEUED, RUNNING): "a worker takes it, and no data has to move",
    (QUEUED, PLACED): "a cluster's planner adds it to a batch",
    (QUEUED, WAITING): "a cluster takes it back from the policy, to place or cancel it",
    (QUEUED, DONE): "it was cancelled while the policy held it",
    (STAGING, RUNNING): "its data has arrived",
    (STAGING, DONE): "it waited only for the data, is cancelled, or the data could not be moved",
    (RUNNING, WAITING): "its implementation declines it, and it has another",
    (RUNNING, DONE): "it returns or raises, or the thread gives its data back",
    (PLACED, WAITING): "its batch on this machine stops before it",
    (PLACED, DONE): "it has run in a batch on this machine",
    (PLACED, REPORTED): "its batch's result arrives",
    (REPORTED, DONE): "all its dependencies have ended",
}
"""Each legal change of state, with what causes it."""

STARTED: Final = frozenset({RUNNING, PLACED, REPORTED})
"""The states in which it is too late for the core to cancel a job."""


class InvalidTransitionError(AssertionError):
    """The runtime has a bug: it changed a job's state in a way that the table lacks."""


def transition(job: Any, finish: State) -> State:
    """Return `finish` if the job may go to that state from its present one, and raise otherwise."""
    start = getattr(job, "state", None)  # A job that is being made has none.
    if (start, finish) not in TRANSITIONS and (start, finish) != (None, NEW):
        raise InvalidTransitionError(f"job {job.id} cannot go from {start} to {finish}")
    return finish


def validate(job_type: type[Any]) -> None:
    """From now on, check every assignment to the `state` of a `job_type` with `transition`."""
    slot = vars(job_type)["state"]
    if not isinstance(slot, property):
        job_type.state = property(
            slot.__get__, lambda job, finish: slot.__set__(job, transition(job, finish))
        )
