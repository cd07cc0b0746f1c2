"""Where a task's inputs are now, and so what it would cost to bring them to each node."""

from collections import Counter

from startile.runtime.memory.needs import Needs
from startile.runtime.memory.nodes import Node, Topology


class Locality:
    """Where a task's inputs are. Data counts as on a node if it is on its way there, or if a task
    that is placed there will bring it."""

    def __init__(self, needs: Needs, topology: Topology) -> None:
        self._topology = topology
        self._pieces: list[tuple[int, frozenset[Node], dict[Node, Node], Node]] = []
        nbytes: Counter[frozenset[Node]] = Counter()
        for directory, box in {(n.directory, n.box): None for n in needs.all if n.reads}:
            nbytes.update(directory.bytes_by_holders(box))
        for present, count in nbytes.items():
            # One source at each site keeps this linear in the nodes: its host, where that has it.
            ordered = sorted(present, key=lambda node: (node.site is node, node.name))
            by_site = {node.site: node for node in ordered}
            self._pieces.append((count, present, by_site, ordered[-1]))

    def missing(self, node: Node) -> tuple[int, float]:
        """The bytes of input that `node` lacks, and the seconds that bringing them would take."""
        nbytes, seconds = 0, 0.0
        for count, present, by_site, anywhere in self._pieces:
            if node not in present:
                source = by_site.get(node.site, anywhere)
                nbytes += count
                seconds += self._topology.route(source, node).link.seconds(count)
        return nbytes, seconds
