"""The layout of the int64 arrays that `executor.py` reads and `compiled.py` writes.

A compiled graph has one array of *tables*, which never changes. Each run has a *state* and a *log*.
An offset counts words from the start of the array that it points into.
"""

from enum import IntEnum

LINE = 16
"""The words that a processor may fetch together. Words that different threads write lie apart."""


class Row(IntEnum):
    """A task in the tables, which start with these rows. Each thread's planned rows are adjacent.
    The `END` of a list is the offset after its last word."""

    FUNCTION = 0
    FRAME = 1
    FRAME_END = 2
    RELOCATIONS = 3
    RELOCATIONS_END = 4
    SUCCESSORS = 5
    SUCCESSORS_END = 6


class Relocation(IntEnum):
    """As in a linker: frame[POSITION] += FACTOR * values[LEFT] * values[RIGHT]."""

    POSITION = 0
    FACTOR = 1
    LEFT = 2
    RIGHT = 3


class Bound(IntEnum):
    """A view that must lie inside an axis of an array. Each of its numbers has a value added."""

    ARRAY = 0
    AXIS = 1
    START = 2
    START_VALUE = 3
    LENGTH = 4
    LENGTH_VALUE = 5


ZERO, ONE, SCRATCH, FIRST_PARAMETER = range(4)
"""Indices into a run's *values*. `SCRATCH` is the address of the running thread's scratch memory.
After the parameters come a GPU's stream and addresses, if there are any. Then each array that the
run binds has its address and its strides."""


STOPPED, OUT_OF_BOUNDS = 1, 2
"""Why a run is incomplete. In the second case its parameters put a view outside its array, and no
task has started."""


class State(IntEnum):
    """The first lines of a run's state. Only the first changes while tasks run."""

    STOP = 0
    SLEEPERS = 1
    WORKING = 2
    """How many threads are in the loop."""
    TEAM_JOINED = 3
    """How many of the caller's team, besides the caller, have come to work."""
    NEXT_INVITED = 4
    """The next thread whose parked worker is to be invited."""

    TABLES = LINE
    """Their address."""
    RANKS = LINE + 1
    """The offset in the tables of the number of axes of each array to bind."""
    BOUNDS = LINE + 2
    """The offset after that list, where the bounds start."""
    BOUNDS_END = LINE + 3
    THREADS = LINE + 4
    """How many threads the plan has lists for."""
    PENDING = LINE + 5
    """The offset of each row's count of unfinished dependencies."""
    VALUES = LINE + 6
    ARRAY_VALUES = LINE + 7
    LOG = LINE + 8
    """Its address."""
    CALLER = LINE + 9
    CALLER_STATE = LINE + 10
    """CPython's state of the calling thread, with which that takes the GIL again."""
    PARALLEL = LINE + 11
    """The address of a function like `GOMP_parallel` that starts the caller's team, or 0."""
    TEAM_SIZE = LINE + 12
    TEAM_WORKERS = LINE + 13
    """How many threads come from the team, with the caller. The others are parked workers."""
    INVITED_END = LINE + 14
    """The thread after the last that has a worker."""
    CURRENT_CPU = LINE + 15
    """The address of `sched_getcpu` if workers are bound to NUMA nodes, and otherwise 0."""
    THREAD_OF_CPU = LINE + 16
    """The address of a table with the thread that each CPU is best for."""
    CPUS = LINE + 17
    """Its length."""
    LOG_OFFSET = LINE + 18
    """Where in the log's array this run's rows start, in bytes."""


FIRST_THREAD, THREAD_WORDS = 3 * LINE, 2 * LINE


class Thread(IntEnum):
    """Two lines of the state for each thread, after the run's own."""

    CURSOR = 0
    """The next row of its list. Any thread may advance it."""
    END = 1
    LOCK = LINE
    """The lock that it sleeps on, or 0."""
    FRAME = LINE + 1
    """The offset in the state of the buffer in which it relocates frames."""
    SCRATCH = LINE + 2
    NODE_START = LINE + 3
    """The first of the threads on its NUMA node."""
    NODE_END = LINE + 4
    IS_TAKEN = LINE + 5
    """Whether a member of the team has become this thread."""
    MAILBOX = LINE + 6
    """The address of its worker's, if it does not come from the team."""
    STATE = LINE + 7
    """The address of the whole state, once its worker has been invited."""
    OWN_LOCK = LINE + 8
    """The lock that it publishes in `LOCK` when it sleeps."""


ACCEPTED = 1


class Mailbox(IntEnum):
    """A line for each worker, which lasts as long as its engine."""

    INVITATION = 0
    """0, or the address of the `Thread` that it is asked to be, plus `ACCEPTED` once it is."""
    MUST_RETURN = 1
    """Whether it has other mail, in Python."""
    LOCK = 2
    """The lock that it sleeps on, or 0."""


class Repeat(IntEnum):
    """The words that control a run which repeats."""

    TIMES = 0
    LOG_BYTES = 1
    """Those of one run."""
    UNTIL = 2
    """The address of the element that ends the repeats once it is true."""
    CURRENT = 3
    """The number of the run that was the last to start."""


class Log(IntEnum):
    """What a run writes for each row. A time is in nanoseconds, or 0 until it has come."""

    THREAD = 0
    START = 1
    END = 2
    STATUS = 3


class Sum(IntEnum):
    """What the rows of a log add up to, for one kind of task on one thread. In nanoseconds."""

    TASKS = 0
    BUSY = 1
    START = 2
    END = 3
