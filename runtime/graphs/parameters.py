"""Integer parameters of a graph: lengths and offsets that change from run to run.

A number that follows a parameter changes by as much as the parameter does. Whoever declares the
parameters vouches that, for all the values that they will pass, every task stays valid and the
recorded dependencies still keep conflicting tasks apart. The executor checks only that each view
lies inside its array.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from startile.runtime.data.layout import Layout
from startile.runtime.graphs.graph import GraphTask, Operand, Slot, TaskGraph
from startile.runtime.tasks.signature import Signatures, SpecList, nest

Values = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Parameters:
    """Each mapping gives the index of the parameter that a number follows.

    A task is named by its index, and an axis is one of the slot's array. Views take every element
    along an axis that has a parameter, and are of slots that each run binds.
    """

    recorded: Values = ()
    """The values that the parameters had when the graph was recorded."""
    shapes: Mapping[tuple[int, int], int] = field(default_factory=dict)
    """By (slot, axis): the length of the array itself."""
    starts: Mapping[tuple[int, int, int], int] = field(default_factory=dict)
    """By (task, slot, axis): where the task's view starts."""
    lengths: Mapping[tuple[int, int, int], int] = field(default_factory=dict)
    """By (task, slot, axis): the length of the task's view."""
    args: Mapping[tuple[int, str], int] = field(default_factory=dict)
    """By (task, name): an integer among the task's args."""
    tag: Callable[[int, str, Values], str] | None = None
    """Gives a task's tag from its index, its recorded tag and the values."""
    work: Callable[[int, Values], float] | None = None
    """Gives a task's work from its index and the values, as a multiple of its recorded work. The
    cost models learn from that. Without it, the work is taken to stay about the same."""
    derive: Callable[[Values], Values] = tuple
    """Gives all the values from the first few, if the others follow from those."""

    def substitute(self, graph: TaskGraph, values: Values, signatures: Signatures) -> TaskGraph:
        """The graph as it would have been recorded with these values."""
        changes = [new - old for new, old in zip(values, self.recorded, strict=True)]
        slots = [*graph.slots]
        for (n, axis), parameter in self.shapes.items():
            shape = [*slots[n].shape]
            shape[axis] += changes[parameter]
            slots[n] = Slot((*shape,), *slots[n][1:])

        operands: list[Operand] = []
        tasks = []
        for index, task in enumerate(graph.tasks):
            own = [self._operand(index, graph.operands[n], slots, changes) for n in task.operands]
            args = task.args and {
                name: x if (p := self.args.get((index, name))) is None else x + changes[p]
                for name, x in task.args.items()
            }
            specs: list[Any] = [(one.layout.shape, slots[one.slot].dtype) for one in own]
            if lengths := task.signature.list_lengths:
                specs = [SpecList(x) if type(x) is list else x for x in nest(specs, lengths)]
            signature = signatures.get(task.signature.codelet, specs, args, task.signature.on)
            tag = self.tag(index, task.tag, values) if self.tag and task.tag else task.tag
            used = range(len(operands), len(operands) + len(own))
            hints = task.label, task.priority, task.group, tag
            tasks.append(GraphTask(signature, used, args, *hints, task.dependencies))
            operands += own
        return TaskGraph(slots, operands, tasks)

    def _operand(
        self, task: int, operand: Operand, slots: Sequence[Slot], changes: Sequence[int]
    ) -> Operand:
        slot, (_, shape, _), broadcast, starts, axes = operand
        if not axes:
            return operand
        units, offset, lengths = Layout.whole(slots[slot].shape).strides, 0, [*shape]
        for axis, start in enumerate(starts):
            parameter = self.starts.get((task, slot, axis))
            offset += units[axis] * (start if parameter is None else start + changes[parameter])
        for n, (axis, step) in enumerate(axes):
            if step and (parameter := self.lengths.get((task, slot, axis))) is not None:
                lengths[n] += changes[parameter]
        strides = tuple([units[axis] * step for axis, step in axes])
        return Operand(slot, Layout(offset, (*lengths,), strides), broadcast)
