"""The parameters of a ragged call's graph, with which new lengths and pages need no new recording.

Each task of such a graph serves one range of sequences (see `codelets/tiling/ragged.py`). Where its
views start and stop are parameters, and the lengths themselves are in tables that each run binds.
The ranges never overlap, so the recorded dependencies hold for all of them.
"""

import json
from collections.abc import Hashable, Mapping
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from startile._ops.graph_cache import spec_of
from startile.codelets.options.attention import Options
from startile.codelets.options.mods import CAPTURED
from startile.codelets.tiling.ragged import RaggedCut
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.parameters import Parameters, Values

_LIKE_KEYS = ("k", "v", "dk", "dv")
_LIKE_SCORES = ("mask", "bias", "dbias")
_FIXED = ("sinks", "dsinks", "seed")


class _Own(IntEnum):
    """The parameters of one range. Those of the first range come first, and then of the next."""

    FIRST_SEQUENCE = 0
    SEQUENCES = 1
    """Without the one that stands for the queries after the last packed sequence."""
    ROWS = 2
    """Of the table of sequences."""
    FIRST_QUERY = 3
    QUERIES = 4
    FIRST_KEY = 5
    KEYS = 6
    PAIRS = 7


_Axes = Mapping[int, tuple[_Own, _Own] | None]
"""For each axis of an array whose length may change, the parameters for the start and the length of
a task's view. None if every task takes the whole axis."""

_BY_SEQUENCE = _Own.FIRST_SEQUENCE, _Own.SEQUENCES
_BY_QUERY = _Own.FIRST_QUERY, _Own.QUERIES
_BY_KEY = _Own.FIRST_KEY, _Own.KEYS


class RaggedLengths(NamedTuple):
    key: Hashable
    """Equal for checked calls whose graphs differ only in their `values`."""
    values: Values
    """Those of each range, then the length of each of `axes`, and last the call's grid."""
    axes: list[_Axes]
    """For each slot."""
    cut: RaggedCut

    @classmethod
    def of(
        cls, name: Hashable, options: Options, cut: RaggedCut, arrays: Mapping[str, np.ndarray]
    ) -> "RaggedLengths | None":
        """`name` tells passes apart. None if some task's place in the graph follows the lengths."""
        # Tasks that add to a pool of pages wait for each other where their pages overlap.
        if cut.left_out or ("table" in arrays and "dk" in arrays):
            return None
        values: list[int] = []
        batch = options.grid[0]
        for start, stop, query, query_stop, key, key_stop, pairs in cut.ranges:
            values += start, min(stop, batch) - start, stop - start
            values += query, query_stop - query, key, key_stop - key, pairs
        specs, all_axes = [], []
        for operand, array in arrays.items():
            all_axes.append(axes := _axes_of(operand, array, options))
            shape = [*array.shape]
            for axis in axes:
                values.append(shape[axis])
                shape[axis] = -1
            specs.append((operand, *shape, *spec_of(array)[1:]))
        args = options.scoring, options.mods, options.precision, options.needs_origin
        kinds = name, options.layout, args, cut.kinds, *specs
        return cls(kinds, (*values, *options.grid), all_axes, cut)

    def parameters(self, graph: TaskGraph) -> Parameters | None:
        """For this call's graph. None if it has other tasks, whose temporaries would have to change
        size, or a view that is empty, and so does not tell where it starts."""
        head_parts, ranges = len(self.cut.heads), len(self.cut.ranges)
        if len(graph.tasks) != ranges * head_parts or len(graph.slots) != len(self.axes):
            return None
        if not all(operand.layout.size for operand in graph.operands):
            return None
        changing = [(slot, axis) for slot, axes in enumerate(self.axes) for axis in axes]
        shapes = {place: ranges * len(_Own) + n for n, place in enumerate(changing)}
        starts, lengths, args = {}, {}, {}
        for task in range(len(graph.tasks)):
            first = task // head_parts * len(_Own)
            for slot, axis in changing:
                if (own := self.axes[slot][axis]) is None:
                    lengths[task, slot, axis] = shapes[slot, axis]
                else:
                    starts[task, slot, axis], lengths[task, slot, axis] = (first + n for n in own)
            given = {
                "pairs": _Own.PAIRS,
                "batch": _Own.FIRST_SEQUENCE,
                "first_page": _Own.FIRST_KEY,
            }
            for name in given.keys() & (graph.tasks[task].args or {}):
                args[task, name] = first + given[name]
        tag, work = partial(_tag, head_parts), partial(_work, head_parts, self.values)
        return Parameters(self.values, shapes, starts, lengths, args, tag, work)


def _axes_of(operand: str, array: np.ndarray, options: Options) -> _Axes:
    if operand == "sequences":
        return {0: (_Own.FIRST_SEQUENCE, _Own.ROWS)}
    if operand == "table":
        return {0: _BY_SEQUENCE, 1: None}
    if operand == "blocks" or CAPTURED in operand:
        return dict.fromkeys(range(array.ndim))
    if operand in _FIXED:
        return {}
    if operand in _LIKE_SCORES:
        return {0: _BY_SEQUENCE} if array.ndim == 4 and len(array) > 1 else {}
    is_like_keys = operand in _LIKE_KEYS
    if options.layout == "thd" or (is_like_keys and options.sequences.page_table is not None):
        return {0: _BY_KEY if is_like_keys else _BY_QUERY}
    batch = {0: _BY_SEQUENCE} if options.grid[0] > 1 else {}
    tokens = array.ndim - (2 if options.layout == "bhld" else 3)
    return batch | {tokens: _BY_KEY} if is_like_keys else batch


def _work(head_parts: int, recorded: Values, task: int, values: Values) -> float:
    pairs = task // head_parts * len(_Own) + _Own.PAIRS
    return max(1, values[pairs]) / max(1, recorded[pairs])


def _tag(head_parts: int, task: int, recorded: str, values: Values) -> str:
    first, grid = task // head_parts * len(_Own), values[-4:]
    start, count = (values[first + n] for n in _BY_SEQUENCE)
    where = {"grid": grid, "batch": (start, start + count)}
    return json.dumps(
        json.loads(recorded) | where | {"queries": (0, grid[2]), "keys": (0, grid[3])}
    )
