"""Jobs: the nodes of the graph. As in StarPU, a job is the runtime's side of a user's task.

Each field is listed under the part of the runtime that sets it. `states.py` has a job's life.

A job is made for every task, so it holds as few containers as it can: each costs an allocation,
and then the garbage collector's time. What few tasks need is kept in `RunDetails`.
"""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import Context
from dataclasses import dataclass, field, replace
from typing import Any, Final, NamedTuple

from startile.runtime.base.failure import Failure
from startile.runtime.base.modes import Mode
from startile.runtime.base.report import Report
from startile.runtime.data.cells import Turn
from startile.runtime.data.root import Root, View
from startile.runtime.devices import Worker
from startile.runtime.memory.needs import Needs
from startile.runtime.memory.request import DataRequest
from startile.runtime.tasks.codelet import Codelet
from startile.runtime.tasks.option import Option
from startile.runtime.tasks.signature import Signature
from startile.runtime.tasks.states import NEW, State

Score = tuple[float | None, str | None, float, float, float, float | None, float | None]
"""A policy's terms for one option, in seconds and joules: (duration, its source, wait, transfer,
the rest of the group, energy, fitness)."""


class Near(NamedTuple):
    """A `group=` whose first home is a worker on this memory node of a cluster."""

    node: str
    name: str

    def __str__(self) -> str:
        return f"{self.name}, near {self.node}"


class Released(NamedTuple):
    """For the trace: the ids of roots on which no more tasks will be submitted."""

    roots: tuple[int, ...]
    time: float


@dataclass(slots=True, eq=False)
class Group:
    """The unfinished tasks that were submitted with one `group=`."""

    unfinished: dict[Signature, int] = field(default_factory=dict)
    """How many of them have each signature."""
    size: int = 0
    home: Worker | None = None
    """The worker that they prefer. The policy sets it."""

    def add(self, signature: Signature) -> None:
        self.unfinished[signature] = self.unfinished.get(signature, 0) + 1
        self.size += 1

    def remove(self, signature: Signature) -> int:
        """Remove one task, and return how many are left."""
        self.unfinished[signature] -= 1
        if not self.unfinished[signature]:
            del self.unfinished[signature]
        self.size -= 1
        return self.size


@dataclass(frozen=True, slots=True)
class RunDetails:
    """What only some tasks have to record of their run. All the others share `NO_DETAILS`."""

    compiled: bool = False
    """Whether its measured duration includes compiling, and so is no sample for a model."""
    compile_seconds: float = 0.0
    """Time spent preparing its implementation before it started."""
    metered_joules: float | None = None
    """Energy that its device's meter counted while it ran."""
    report: Report | None = None
    """What its implementation returned about its own cost."""
    declined_joules: float = 0.0
    """Energy spent by implementations that declined this task."""
    declined_seconds: float = 0.0
    """Time spent by implementations that declined this task."""
    waited_for_memory: bool = False
    """Whether the memory budget was the last thing that it waited for."""
    waited_for_room: bool = False
    """Whether it waited for space on its memory node."""
    value: Any = None
    """What it returned, if its codelet `returns`."""
    jit_seconds: float = 0.0
    """The part of its measured duration that it spent in Numba's compiler."""

    @property
    def is_sample(self) -> bool:
        """Whether the run's duration is one that the task's model may learn from."""
        return not (self.compiled or (self.report and self.report.more))


NO_DETAILS: Final = RunDetails()


@dataclass(slots=True, eq=False)
class Job:
    """A node of the graph. A bare `Job` stands for all its dependencies, and ends when they do."""

    # Set by the submitter
    id: int
    """Counts up from 0 for tasks, and down from -1 for other jobs."""
    views: Sequence[View]
    """The data that it uses, with lists laid flat. Emptied when it ends."""
    modes: Sequence[Mode]
    """How it uses each view."""
    label: str | None
    """The name of the `rt.label` block that it was submitted in."""
    submitted: float
    """When it was submitted. All its times are in seconds, on the engine's clock."""

    # Set by the graph
    dependencies: tuple[int, ...] = field(default=(), init=False)
    """Ids of the jobs that it comes after, including those that had already ended."""
    successors: list["Job"] | None = field(default=None, init=False)
    """The jobs that wait for this one. None stands for an empty list."""
    blockers: int = field(default=0, init=False)
    """The number of unfinished dependencies, plus one until the budget admits its memory."""
    owned: tuple[Root, ...] = field(default=(), init=False)
    """The runtime-owned roots that it needs in memory."""
    turns: tuple[Turn, ...] = field(default=(), init=False)
    """The `commute` rounds in which it must be the only task running."""

    # Set by the core and its placement
    state: State = field(default=NEW, init=False)
    """See `states.py`."""
    failure: Failure | None = field(default=None, init=False)
    """Why it failed, or will not run."""
    ready: float = field(default=0.0, init=False)
    """When it had nothing left to wait for."""

    # Set by the engine, or by the core if no worker runs it
    start: float = field(default=0.0, init=False)
    """When it started."""
    end: float = field(default=0.0, init=False)
    """When it ended."""

    # Set by the submitter and by `scheduler/staging.py`, if there are several memory nodes
    needs: Needs | None = field(default=None, init=False)
    """The boxes of data that must be on whichever node it runs on."""
    data_request: DataRequest | None = field(default=None, init=False)
    """The copies of those boxes that it holds on one node."""


@dataclass(slots=True, eq=False)
class TaskJob(Job):
    """One call of a codelet."""

    # Set by the submitter
    signature: Signature
    """Its codelet, and the options for running it."""
    args: dict[str, Any] | None
    """Keyword arguments for its implementation. Dropped when it ends."""
    priority: int
    """Policies that sort their queues run the highest first."""
    group_key: Hashable
    """What was passed as `group=`."""
    tag: str | None
    """The user's text for the trace."""
    context: Context | None = field(default=None, init=False)
    """The context variables that its implementation sees. None if that is native code."""
    critical_seconds: float = field(default=0.0, init=False)
    """In a captured graph, the length of the longest chain that starts with this task."""
    awaited: bool = field(default=False, init=False)
    """Whether its submitter waits for it to end."""
    after: Sequence[Job] = field(default=(), init=False)
    """The tasks that it must follow whatever its data, and fails with. Emptied when it ends."""

    # Set by the policy
    scores: tuple[Score, ...] = field(default=(), init=False)
    """One for each of the signature's options."""
    reason: str | None = field(default=None, init=False)
    """For the trace: why it went where it did."""

    # Set by the core and its placement
    group: Group | None = field(default=None, init=False)
    """The unfinished tasks that have its `group_key`."""
    worker: Worker | None = field(default=None, init=False)
    """The worker that it was given to. None if it ended without running."""
    option: Option | None = field(default=None, init=False)
    """The option that its worker runs."""
    held_bytes: int | None = field(default=None, init=False)
    """The memory in use on its node when it ended, if that is known."""

    # Set through `note`, by the engine and the scheduler
    details: RunDetails = field(default=NO_DETAILS, init=False)
    """What was unusual about its run."""

    # Set by `cluster/`
    run_spec: Any = field(default=None, init=False)
    """Its `RunSpec`: its implementations, args and context, pickled for the workers."""

    @property
    def codelet(self) -> Codelet:
        return self.signature.codelet

    @property
    def options(self) -> tuple[Option, ...]:
        return self.signature.options

    def note(self, **details: Any) -> None:
        """Change these fields of its `details`."""
        self.details = replace(self.details, **details)

    def switch_signature(self, signature: Signature) -> None:
        """Give the task other options, and keep its group's counts in step."""
        if self.group is not None:
            self.group.add(signature)
            self.group.remove(self.signature)
        self.signature = signature

    def raise_failure(self) -> None:
        if (failure := self.failure) is not None:
            raise failure.exception("" if failure.task == self.id else f"{self} did not run: ")

    def __str__(self) -> str:
        label = "" if self.label is None else f" in {self.label!r}"
        return f"task {self.id} ({self.signature.codelet.name}{label})"


@dataclass(slots=True, eq=False)
class HostJob(Job):
    """A user's thread that waits for its turn at `views`, and then perhaps holds them."""

    # Set by the engine, for the thread
    borrows: bool = False
    """Whether the thread holds the views once it is woken, until it gives them back."""
    must_finish: bool = False
    """Whether what it borrows has no earlier values to keep, and so is spoiled if it gives up."""
    replays: bool = False
    """Whether it borrows in order to run a compiled graph."""
    leaves_data: bool = False
    """Whether it borrows only for its turn, so that a cluster's data stays where it is."""
    is_throttled: bool = False
    """Whether it waits for the window of unfinished tasks to half empty."""
    takes_all_back: bool = False
    """Whether it also waits for every registered array to be brought up to date."""
    thread: int = field(default_factory=threading.get_ident)
    """The thread's identifier."""
    deadline: float = math.inf
    """When it stops waiting, by `perf_counter`."""
    signal: Any = field(default=None, init=False)
    """The queue that the thread sleeps on. The engine wakes it by putting the job there."""

    # Set by `cluster/`
    array: Any = field(default=None, init=False)
    """The client's copy of the runtime-owned data that it borrows."""


@dataclass(slots=True, eq=False)
class Callback(Job):
    """A user's function, to be called once the job's dependencies have ended."""

    function: Callable[[], object] | None
    """None once the engine has passed it on."""

    def __str__(self) -> str:
        return "a callback"


@dataclass(slots=True, eq=False)
class WriteBack(Job):
    """Brings a registered array up to date from a cluster. It counts as a writer, so no user of any
    registration of that memory runs meanwhile. It cannot be cancelled."""

    def __str__(self) -> str:
        shape, dtype = self.views[0].spec
        return f"the write-back of {dtype}{list(shape)}"
