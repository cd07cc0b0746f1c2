"""Which task's output each task of a graph reads, box by box, in runs that follow each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from startile.runtime.cluster.replica_map import ReplicaMap, Use
from startile.runtime.cluster.worker_state import WorkerState
from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.boxmap import BoxMap


class Read(NamedTuple):
    """Part of a use, all of which one task has written."""

    use: Use
    box: Box
    writer: int | None
    """None if no task of the graph writes it."""
    is_carried: bool
    """Whether it comes from before the run: from the previous one, if it has a writer."""

    @property
    def nbytes(self) -> int:
        return self.use.replica_map.nbytes(self.box)


@dataclass(slots=True)
class _Cell:
    writer: int | None
    readers: list[int]
    """Since the writer."""

    def copy(self) -> "_Cell":
        return _Cell(self.writer, [*self.readers])


class Dataflow:
    def __init__(self, uses: Sequence[Sequence[Use]], temporaries: set[ReplicaMap]) -> None:
        """`uses` are those of each task. Nothing is carried in `temporaries`."""
        self.uses = uses
        self.reads: list[list[Read]] = []
        self.predecessors: list[set[int]] = []
        """The tasks that each must follow within a run."""
        self._cells: dict[ReplicaMap, BoxMap[_Cell]] = {}
        for task, its_uses in enumerate(uses):
            self._add(task, its_uses)
        self.outputs = [
            (replica_map, box, writer)
            for replica_map in self._cells
            for box, writer in self.last_writers(replica_map, replica_map.whole)
            if writer is not None and replica_map not in temporaries
        ]
        """The boxes that a run leaves changed, each with its last writer."""
        for reads in self.reads:
            carried = [x for x in reads if x.is_carried and x.use.replica_map not in temporaries]
            reads[:] = [read for read in reads if not read.is_carried]
            for use, box, *_ in carried:
                reads += [Read(use, *x, True) for x in self.last_writers(use.replica_map, box)]

    def held_inputs(self) -> Iterator[tuple[WorkerState, int, int]]:
        """Where the inputs are, as (worker, task, bytes). No other thread may be in the core."""
        for task, reads in enumerate(self.reads):
            for (replica_map, *_), box, _, is_carried in reads:
                for part, state in replica_map.states.items(box) if is_carried else ():
                    holders = {x.ws for x in state.replicas} | {state.holding and state.holding.ws}
                    yield from ((ws, task, replica_map.nbytes(part)) for ws in holders if ws)

    def last_writers(self, replica_map: ReplicaMap, box: Box) -> list[tuple[Box, int | None]]:
        """The parts of a box, each with the last task of a run to write it."""
        return [(part, cell.writer) for part, cell in self._cells[replica_map].items(box)]

    def _add(self, task: int, uses: Sequence[Use]) -> None:
        reads, earlier = list[Read](), set[int]()
        for use in uses:
            if (cells := self._cells.get(use.replica_map)) is None:
                frame = boxes.lengths(use.replica_map.whole)
                cells = self._cells[use.replica_map] = BoxMap(frame, _Cell(None, []))
            if use.reads:
                cells.cut(use.box, _Cell.copy, float("inf"))
                for part, cell in cells.items(use.box):
                    reads.append(Read(use, part, cell.writer, cell.writer is None))
                    cell.readers.append(task)
        for use in uses:
            if use.writes:
                for _, cell in (cells := self._cells[use.replica_map]).items(use.box):
                    earlier.update(cell.readers, () if cell.writer is None else (cell.writer,))
                cells.update(use.box, lambda _: _Cell(task, []))
        earlier.update([read.writer for read in reads if read.writer is not None])
        self.reads.append(reads)
        self.predecessors.append(earlier - {task})
