"""Jobs: the nodes of the graph. As in StarPU, a job is the runtime's side of a user's task.

    NEW -> WAITING -> QUEUED -> STAGING -> RUNNING -> DONE
              |          |         |                    ^
              +----------+---------+-- has a failure ---+

A job is STAGING while its data is on the way to it. A `HostJob` stands for a user's thread that
waits, and is never QUEUED. A bare `Job` joins others' dependencies, and ends once it is ready. A
task that its implementation declines goes from RUNNING back to WAITING.

A job is made for every task, so it holds as few containers as it can: each costs an allocation,
and then the garbage collector's time.
"""

import threading
from collections.abc import Hashable, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from startile.runtime.base.failure import Failure
from startile.runtime.base.modes import Mode
from startile.runtime.data.root import Root, View
from startile.runtime.data.usage import Turn
from startile.runtime.devices import Worker
from startile.runtime.memory.needs import Needs
from startile.runtime.memory.request import DataRequest
from startile.runtime.tasks.codelet import Codelet
from startile.runtime.tasks.option import Option
from startile.runtime.tasks.signature import Signature

if TYPE_CHECKING:
    from startile.runtime.base.report import Report
    from startile.runtime.cluster.atlas import Use

NEW: Final = "new"
WAITING: Final = "waiting"
QUEUED: Final = "queued"
STAGING: Final = "staging"
RUNNING: Final = "running"
DONE: Final = "done"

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
    size: int = 0
    home: Worker | None = None
    """The worker that they prefer. The policy sets it."""

    def add(self, signature: Signature) -> None:
        self.unfinished[signature] = self.unfinished.get(signature, 0) + 1
        self.size += 1

    def remove(self, signature: Signature) -> int:
        """Returns how many tasks are left."""
        self.unfinished[signature] -= 1
        if not self.unfinished[signature]:
            del self.unfinished[signature]
        self.size -= 1
        return self.size


@dataclass(slots=True, eq=False)
class Job:
    id: int
    views: Sequence[View]
    modes: Sequence[Mode]
    label: str | None
    submitted: float
    ready: float = field(default=0.0, init=False)
    start: float = field(default=0.0, init=False)
    end: float = field(default=0.0, init=False)
    state: str = field(default=NEW, init=False)
    failure: Failure | None = field(default=None, init=False)
    dependencies: tuple[int, ...] = field(default=(), init=False)
    """May repeat an id."""
    successors: list["Job"] | None = field(default=None, init=False)
    blockers: int = field(default=0, init=False)
    """Unfinished dependencies, plus one while its memory is not admitted."""
    owned: tuple[Root, ...] = field(default=(), init=False)
    """The runtime-owned roots that it needs in memory."""
    signal: Any = field(default=None, init=False)
    """For the engine: how to reach the user's thread that waits to take this job up, if any."""
    turns: tuple[Turn, ...] = field(default=(), init=False)
    needs: Needs | None = field(default=None, init=False)
    data_request: DataRequest | None = field(default=None, init=False)
    """Those two are for a runtime that has more than one memory node."""
    uses: "Sequence[Use | None]" = field(default=(), init=False)
    """On a cluster, one for each view. None for scratch, and for a view of no elements."""


@dataclass(slots=True, eq=False)
class TaskJob(Job):
    signature: Signature
    args: dict[str, Any] | None
    priority: int
    group_key: Hashable
    tag: str | None
    group: Group | None = field(default=None, init=False)
    scores: tuple[Score, ...] = field(default=(), init=False)
    """One for each of the signature's options."""
    reason: str | None = field(default=None, init=False)
    worker: Worker | None = field(default=None, init=False)
    option: Option | None = field(default=None, init=False)
    compiled: bool = field(default=False, init=False)
    """Whether running it included compiling, which makes its duration no sample."""
    metered_joules: float | None = field(default=None, init=False)
    report: "Report | None" = field(default=None, init=False)
    wasted_joules: float = field(default=0.0, init=False)
    declined_seconds: float = field(default=0.0, init=False)
    """Those two are of the implementations that declined it."""
    awaited: bool = field(default=False, init=False)
    """Whether its submitter waits for it to end."""
    compile_seconds: float = field(default=0.0, init=False)
    waited_for_memory: bool = field(default=False, init=False)
    waited_for_room: bool = field(default=False, init=False)
    held_bytes: int | None = field(default=None, init=False)
    """Those four are as in its `TaskRecord`."""
    context: Context | None = field(default=None, init=False)
    """The context variables that its implementation sees. None if it is native code."""
    critical_seconds: float = field(default=0.0, init=False)
    cargo: Any = field(default=None, init=False)
    """On a cluster, its implementations, its args and its context as they travel."""

    @property
    def codelet(self) -> Codelet:
        return self.signature.codelet

    @property
    def options(self) -> tuple[Option, ...]:
        return self.signature.options

    def raise_failure(self) -> None:
        if (failure := self.failure) is not None:
            raise failure.exception("" if failure.task == self.id else f"{self} did not run: ")

    def __str__(self) -> str:
        label = "" if self.label is None else f" in {self.label!r}"
        return f"task {self.id} ({self.signature.codelet.name}{label})"


@dataclass(slots=True, eq=False)
class HostJob(Job):
    """A thread that waits for its turn at `views`, and then perhaps holds them."""

    borrows: bool = False
    must_finish: bool = False
    """Whether what it borrows has no earlier values to keep, and so is spoiled if it gives up."""
    replays: bool = False
    """Whether it borrows in order to run a compiled graph."""
    is_throttled: bool = False
    """Whether it waits for room in the window."""
    takes_all_back: bool = False
    """Whether it also waits for every registered array to be brought up to date."""
    loan: Any = field(default=None, init=False)
    """On a cluster, the array that it borrows."""
    thread: int = field(default_factory=threading.get_ident)
