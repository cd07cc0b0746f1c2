"""What a job asks of whichever memory node it runs on. This is worked out at submission."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from startile.runtime.base import forks
from startile.runtime.base.modes import SCRATCH, Mode
from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.root import View
from startile.runtime.memory.directory import Directory
from startile.runtime.memory.nodes import Node, Topology

_first_use = forks.lock()


@dataclass(slots=True, eq=False)
class Need:
    directory: Directory
    box: Box
    reads: bool
    writes: bool
    span: Box
    """The box that the copy must contain. It is larger than `box` if the view overlaps another of
    the job's views and one is written, since those must share a copy."""


@dataclass(slots=True)
class Needs:
    of_views: Sequence[Need | None]
    """The need of each of the job's views. None for scratch, and for a view of no elements."""
    all: Sequence[Need]
    scratch: Sequence[int] = ()
    """The bytes of each scratch view."""

    @classmethod
    def of(
        cls, views: Sequence[View], modes: Sequence[Mode], topology: Topology | None
    ) -> "Needs | None":
        if topology is None:
            return None
        of_views, scratch = [], []
        for view, mode in zip(views, modes, strict=True):
            size = view.layout.size
            if mode is SCRATCH:
                scratch.append(size * view.root.dtype.itemsize)
            of_views.append(_need(view, mode, topology) if size and mode is not SCRATCH else None)
        needs = [need for need in of_views if need]
        _share_spans(needs)
        return cls(of_views, needs, scratch)

    def scratch_bytes(self, node: Node) -> int:
        return sum(map(node.rounded_bytes, self.scratch))

    def least_bytes(self, node: Node) -> int:
        """The bytes that the job takes on `node` when nothing else is there."""
        spans = {(n.directory, n.span) for n in self.all if n.directory.home.node is not node}
        sizes = [directory.nbytes(span) for directory, span in spans]
        return sum(map(node.rounded_bytes, (*self.scratch, *sizes)))

    def misfit(self, node: Node) -> str | None:
        """The reason why the job's data can never be on `node`, or None if it fits."""
        if node.device is not None and self._has_objects():
            return "takes Python objects, which cannot leave the host"
        if (nbytes := self.least_bytes(node)) <= node.capacity_bytes:
            return None
        limit = "memory_limit is" if node.device is None else f"{node.name} holds"
        needed = f"needs {nbytes:,} bytes for the boxes around its views"
        return f"{needed}, and {limit} {node.capacity_bytes:,}"

    def misfits(self, topology: Topology) -> tuple[tuple[str, str], ...]:
        """The names of the nodes that are too small, each with the reason."""
        sizes = [*self.scratch, *[need.directory.nbytes(need.span) for need in self.all]]
        most_bytes = sum(sizes) + len(sizes) * (topology.largest_granule_bytes - 1)
        if most_bytes <= topology.smallest_bytes and not self._has_objects():
            return ()
        reasons = ((name, self.misfit(node)) for name, node in topology.nodes.items())
        return tuple((name, f"it {reason}") for name, reason in reasons if reason)

    def _has_objects(self) -> bool:
        return any(need.directory.root.dtype.hasobject for need in self.all)


def _need(view: View, mode: Mode, topology: Topology) -> Need:
    root = view.root
    if (directory := topology.directories.get(root)) is None:
        spills = root.owned and topology.host.capacity_bytes < math.inf
        home = topology.disk if spills else topology.host
        home = home if root.residence is None else topology.nodes[root.residence.node]
        with _first_use:
            directory = topology.directories.get(root) or Directory(root, view.layout, home)
            topology.directories[root] = directory
    box, reads, writes = directory.access(view.layout, mode)
    return Need(directory, box, reads, writes, span=box)


def _share_spans(needs: list[Need]) -> None:
    by_root: dict[Directory, list[Need]] = {}
    for need in needs:
        by_root.setdefault(need.directory, []).append(need)
    for siblings in by_root.values():
        if len(siblings) > 1:
            given = [need.box for need in siblings], [need.writes for need in siblings]
            for hull, members in boxes.entangled(*given):
                for i in members:
                    siblings[i].span = hull
