"""The records of a trace. Times are in seconds since the runtime started, energy in joules.

They are also the stored form, so a field may be added, with a default, but never changed. The
limits in their types are checked when a file is read.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Time = Annotated[float, Meta(ge=-1e100, le=1e100)]
Amount = Annotated[float, Meta(ge=0.0, le=1e100)]
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Id = Annotated[int, Meta(ge=-(1 << 62), le=1 << 62)]

ZERO = 0.0
"""A field is left out of a file if it is its very default, and not merely equal to it."""


class _Record(Struct, frozen=True, gc=False, omit_defaults=True):
    """It can be in no cycle, so the garbage collector need not visit a million of them."""


class RegionRecord(_Record, frozen=True, array_like=True):
    """A view that a task used. Offset and strides count elements of the root, in C order."""

    root: Id
    root_shape: tuple[Count, ...]
    offset: Id
    shape: tuple[Count, ...]
    strides: tuple[Id, ...]
    mode: str
    bytes: Count
    owned: bool = False
    """By the runtime, rather than registered."""


class Candidate(_Record, frozen=True):
    """An implementation on a device, as the policy saw it. All its terms are modelled."""

    implementation: str
    kind: str
    device: str | None
    """The device's model."""
    node: str | None
    chosen: bool = False
    ruled_out: str | None = None
    """Why it could not run the task. It then has no terms."""
    duration: Amount | None = None
    source: str | None = None
    """Of the duration: "prior", "regression" or "history"."""
    wait: Time | None = None
    transfer: Time | None = None
    group: Time | None = None
    """What the rest of the task's group would add there."""
    energy: Time | None = None
    fitness: float | None = None
    """Lowest wins. None if the duration is unknown, or the policy computes none."""


class TaskRecord(_Record, frozen=True):
    id: Id
    codelet: str
    footprint: str
    footprint_text: str
    submitted: Time
    ready: Time
    start: Time
    end: Time
    candidates: tuple[Candidate, ...]
    regions: tuple[RegionRecord, ...]
    implementation: str | None = None
    worker: str | None = None
    kind: str | None = None
    """The kind of device. Like `implementation` and `worker`, None if the task never ran."""
    label: str | None = None
    predicted: Amount | None = None
    energy: Amount | None = None
    reason: str | None = None
    """Why the chosen candidate won."""
    dependencies: tuple[Id, ...] = ()
    """Ids of tasks, and negative ids of acquires."""
    priority: int = 0
    group: int | str | None = None
    cost: dict[Literal["flops", "bytes", "seconds"], Amount] = {}
    """What the codelet declared."""
    tag: str | None = None
    status: Literal["done", "failed", "skipped"] = "done"
    error: str | None = None
    on: str | None = None
    critical_seconds: Amount = ZERO
    """In a captured graph, the predicted length of the longest chain that starts with it."""
    compiled: bool = False
    """Whether its time includes compiling a Numba function."""
    compile_seconds: Amount = ZERO
    """Before its start, what its worker spent on loading or compiling the implementation."""
    declined_seconds: Amount = ZERO
    """Before its start, what the implementations that declined it took."""
    waited_for_memory: bool = False
    """Whether the budget for temporaries was the last thing to hold it back."""
    waited_for_room: bool = False
    """Whether its worker had it, and its memory node had no room for its data."""
    commutes: bool = False
    awaited: bool = False
    """Whether the program's own thread ran it."""
    held_bytes: Count | None = None
    """What its memory node held at its end."""
    energy_measured: bool = False
    """Whether `energy` comes from the device's meter. Otherwise it is modelled."""
    candidates_omitted: Count = 0
    """On a large machine, those that were neither near the best nor the best of their model."""
    notes: dict[str, int | float | bool | str | None] = {}
    """From the implementation's `Report`."""

    @property
    def is_replayed(self) -> bool:
        """From a compiled graph."""
        return self.reason is not None and self.reason.startswith("replayed")


class AcquireRecord(_Record, frozen=True):
    """A time when the program itself held data, through `acquire`, `read` or `write`.

    One with no regions took no time: it stands for its dependencies, around a `commute` round.
    """

    id: Id
    label: str | None
    submitted: Time
    start: Time
    end: Time
    dependencies: tuple[Id, ...]
    regions: tuple[RegionRecord, ...]
    borrowed: bool = True
    """False if the program only waited for the data to be written."""


class WaitRecord(_Record, frozen=True):
    """A time when the program was blocked, other than by an acquire."""

    reason: Literal["tasks", "results", "window", "replay"]
    """Until its `dependencies` had ended; that, and the registered arrays were up to date; the
    window of unfinished tasks had room; or a compiled graph had run."""
    start: Time
    end: Time
    dependencies: tuple[Id, ...] = ()


class ReleaseRecord(_Record, frozen=True):
    """The program let go of some roots. A simulation frees them when it did."""

    roots: tuple[Id, ...]
    end: Time

    @property
    def start(self) -> float:
        return self.end


class TransferRecord(_Record, frozen=True):
    root: Id
    source: str | None
    """A memory node. None if the destination was filled with a new handle's initial value."""
    destination: str
    bytes: Count
    reason: str
    """"fetch", "prefetch", "evict", "write back" or, on a cluster, "checkpoint"."""
    task: Id | None
    """The task, or with a negative id the thread, for whose sake it was started."""
    start: Time
    end: Time
    predicted: Amount
    energy: Amount = 0.0
    """Modelled."""
    held_bytes: Count | None = None
    """What the destination held at its end, if that has a limit."""

    @property
    def link(self) -> str:
        return link_name(self.source, self.destination)


def link_name(source: str | None, destination: str) -> str:
    return f"{source or 'new'} to {destination}"


class RecoveryRecord(_Record, frozen=True):
    """Something that a cluster did about a fault."""

    action: str
    """"lost": a worker was given up, at `end`. "redone": tasks ran again."""
    node: str
    cause: str
    tasks: tuple[Id, ...]
    start: Time
    end: Time


Record = TaskRecord | AcquireRecord | WaitRecord | ReleaseRecord | TransferRecord | RecoveryRecord
