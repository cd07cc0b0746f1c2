"""A worker's side of an unrolled call: a runtime of its own, and the *pieces* of data that it has.

A task may be submitted on the stand-ins for the client's handles. Each is then replaced by a view
of the piece that holds it: one of the share's own, or one from the worker that is being *visited*.
"""

import itertools
import pickle
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np

from startile.runtime.base.errors import TaskError
from startile.runtime.cluster.part_run import PartRun
from startile.runtime.cluster.program import PartFailed, blank, compact, view_in, within
from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.root import Root, View
from startile.runtime.handle import Handle, lease_of, view_of
from startile.runtime.runtime import Runtime, state_of
from startile.runtime.task import Task
from startile.runtime.tasks.codelet import Codelet
from startile.runtime.trace.totals import Total, TotalKey
from startile.runtime.unrolling import pickling

T = TypeVar("T")

_REQUESTS, _REPLIES, _SUMS = "requests", "replies", "sums"
"""The channels. A worker sends None on the last once it needs no more of another."""
_MOST_TRACED_PEERS = 16

Place = tuple[int, Box]
"""The id of one of the client's roots, and a box of it."""


class Visit(NamedTuple):
    """The use of some data that belongs to the worker with this rank, which may be this one."""

    rank: int
    reads: Sequence[Handle]
    sums: Sequence[Handle]
    """What tasks add to. They get zeros, and what they leave is added to the owner's piece."""


class SiteSettings(NamedTuple):
    args: Any
    label: str | None
    first_root_id: int
    trace_limit: int


class SiteAnswer(NamedTuple):
    """Its times count from `epoch`, on the worker's clock."""

    epoch: float
    tasks: int
    totals: dict[TotalKey, Total]
    records: bytes
    """The latest `TaskRecord`s, pickled."""
    received: Counter[tuple[int | None, int]]
    """Bytes, by the rank that sent them and the id of their root. None stands for many ranks."""


class _Piece(NamedTuple):
    box: Box
    elements: np.ndarray
    handle: Handle


class Unroller(NamedTuple):
    """The function of a collective's part. It calls `function(site, args)`."""

    function: bytes

    def __call__(self, run: PartRun) -> tuple[list[list[np.ndarray]], SiteAnswer]:
        settings, cache, (cpu, *others) = run.program.args, run.engine.cache, run.devices
        home: Any = False if cache is None else cache.parent
        limits: dict[str, Any] = {"trace_limit": settings.trace_limit, "watchdog": None}
        with Runtime(cpu.workers, others, home=home, **limits) as runtime:
            engine, label = state_of(runtime).engine, settings.label
            engine.root_ids = itertools.count(settings.first_root_id)
            run.exchange.on_failure = engine.cancel
            function, framings = pickling.loads(self.function, runtime)
            site = Site(runtime, run, framings)
            with nullcontext() if label is None else runtime.label(label):
                try:
                    function(site, settings.args)
                    runtime.wait()
                except TaskError as error:
                    run.exchange.check()
                    runtime.cancel()
                    raise PartFailed(str(error), None) from None
        recorder, records = engine.recorder, runtime.trace.tasks
        tasks = next(engine.ids)
        answer = SiteAnswer(
            recorder.epoch, tasks, recorder.totals, pickle.dumps(records), _few(site.received)
        )
        return [[site.buffers[n] for n, *_ in bundle] for bundle in run.program.bundles], answer


class Site:
    def __init__(
        self, runtime: Runtime, run: PartRun, framings: dict[Root, pickling.Framing]
    ) -> None:
        self.runtime, self.rank, self._exchange = runtime, run.exchange.rank, run.exchange
        self._framings, self._dtypes = framings, {x.identity[0]: x.dtype for x in framings.values()}
        self._own: dict[int, list[_Piece]] = {}
        self._visited: dict[int, list[_Piece]] = {}
        self._submitted: list[Task] = []
        self.received: Counter[tuple[int, int]] = Counter()
        self.buffers: list[np.ndarray] = []
        for buffer, inputs in zip(run.program.buffers, run.inputs, strict=True):
            self.buffers.append(buffer.assemble([(box, value) for box, _, value in inputs]))
            self._dtypes[buffer.root] = buffer.dtype
            self._add(self._own, (buffer.root, buffer.box), self.buffers[-1])
        self._exchange.serve(_REQUESTS, self._reply)

    def submit(self, codelet: Codelet, *handles: Any, **how: Any) -> Task:
        here = [[*map(self._here, x)] if type(x) is list else self._here(x) for x in handles]
        self._submitted.append(task := self.runtime.submit(codelet, *here, **how))
        return task

    def visit(
        self, visits: Sequence[tuple[Visit, T]], owners: Iterable[int], visitors: Iterable[int]
    ) -> Iterator[T]:
        """Yield the item of each visit while its data is here, for the caller to submit its tasks.

        The next one's data is fetched meanwhile. `owners` are the other ranks that may be visited.
        `visitors` are those that may visit this one, in the order in which their sums are added.
        That begins after this rank's visits to itself, which must come first.
        """
        expected, last = deque(visitors), {visit.rank: n for n, (visit, _) in enumerate(visits)}
        for rank in {*owners} - last.keys():
            self._exchange.send(rank, None, _SUMS)
        previous: tuple[list[Task], dict[int, list[_Piece]]] | None = None
        for n in range(len(visits) + 1):
            for visit, _ in visits[n + bool(n) : n + 2]:
                if visit.rank != self.rank:
                    self._exchange.send(visit.rank, [*map(self._place, visit.reads)], _REQUESTS)
            if n < len(visits):
                self._arrive(visits[n][0])
                yield visits[n][1]
            if previous is not None:
                self._leave(visit := visits[n - 1][0], *previous)
                if visit.rank != self.rank and last[visit.rank] == n - 1:
                    self._exchange.send(visit.rank, None, _SUMS)
            previous, self._submitted, self._visited = (self._submitted, self._visited), [], {}
            if n > last.get(self.rank, -1):
                self._add_sums(expected, waits=n == len(visits))

    def _arrive(self, visit: Visit) -> None:
        if visit.rank != self.rank:
            arrays = self._exchange.receive(visit.rank, _REPLIES)
            for place, elements in zip(map(self._place, visit.reads), arrays, strict=True):
                self._add(self._visited, place, elements)
                self.received[visit.rank, place[0]] += elements.nbytes
            for id, box in map(self._place, visit.sums):
                dtype = self._dtypes[id]
                self._add(self._visited, (id, box), blank(box, dtype, np.zeros((), dtype)))

    def _leave(self, visit: Visit, tasks: list[Task], pieces: dict[int, list[_Piece]]) -> None:
        for task in reversed(tasks):
            task.wait()
        self._exchange.check()
        if visit.rank != self.rank and visit.sums:
            sums = [(id, _holder(pieces[id], box)) for id, box in map(self._place, visit.sums)]
            for _, piece in sums:
                piece.handle.wait()
            self._exchange.send(visit.rank, [(id, x.box, x.elements) for id, x in sums], _SUMS)

    def _add_sums(self, expected: deque[int], waits: bool) -> None:
        while expected and (waits or self._exchange.has_message(expected[0], _SUMS)):
            if (sums := self._exchange.receive(expected[0], _SUMS)) is None:
                expected.popleft()
            for id, box, addend in sums or ():
                piece = _holder(self._own[id], box)
                with piece.handle[within(box, piece.box)].acquire("rw") as total:
                    total += addend.view(total.dtype)
                self.received[expected[0], id] += addend.nbytes

    def _reply(self, rank: int, places: list[Place]) -> None:
        pieces = [(_holder(self._own[id], box), box) for id, box in places]
        arrays = [compact(piece.elements[within(box, piece.box)]) for piece, box in pieces]
        self._exchange.send(rank, arrays, _REPLIES)

    def _add(self, pieces: dict[int, list[_Piece]], place: Place, elements: np.ndarray) -> None:
        handle = self.runtime.register(elements.view(self._dtypes[place[0]]))
        pieces.setdefault(place[0], []).append(_Piece(place[1], elements, handle))

    def _place(self, handle: Handle) -> Place:
        view = view_of(handle)
        return view.root.identity[0], self._framings[view.root].box_of(view.layout)

    def _here(self, handle: Handle) -> Handle:
        view = view_of(handle)
        if (framing := self._framings.get(view.root)) is None:
            return handle
        if not view.layout.size:
            return self.runtime.empty(*view.spec)
        id, box = self._place(handle)
        piece = _holder([*self._visited.get(id, ()), *self._own.get(id, ())], box)
        layout, elements = view_in(piece.elements, piece.box, framing.frame, view.layout)
        local = View(view_of(piece.handle).root, layout, elements.view(framing.dtype))
        local.region = view.region  # The trace names the client's data.
        return Handle(lease_of(piece.handle), local)


def _few(received: Counter[tuple[int, int]]) -> Counter[tuple[int | None, int]]:
    is_many = len({rank for rank, _ in received}) > _MOST_TRACED_PEERS
    nbytes: Counter[tuple[int | None, int]] = Counter()
    for (rank, root), count in received.items():
        nbytes[None if is_many else rank, root] += count
    return nbytes


def _holder(pieces: Sequence[_Piece], box: Box) -> _Piece:
    for piece in pieces:
        if boxes.contains(piece.box, box):
            return piece
    raise LookupError(f"a share uses the box {box}, which it has not declared")
