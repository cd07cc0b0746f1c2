"""Which numbers of a call may change without recording its graph again.

In a step of decoding one query sees all the keys, and only their number changes. Plans cut all the
numbers in a band alike (`band_of`), so one graph serves the band, with two parameters: the length
of the cache, and how many of its keys are valid.
"""

import json
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from startile._ops.graph_cache import Settings, spec_of
from startile.codelets.tiling.query_blocks import band_of
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.parameters import Parameters, Values

_SEQLEN_CACHE, _CACHE_SEQLENS = range(2)
"""The parameters."""
_ARGS_THAT_STAY = {"queries", "keys", "scale", "softcap", "precision"}
"""Not "first", which marks a staged call: its temporaries would have to grow too."""
_STEADY = frozenset({
    "causal", "scale", "q_offset", "window", "mask", "bias", "kv_lens", "softcap", "sinks",
    "dropout", "seed", "layout", "fuse", "on", "precision", "tolerance", "runtime",
})  # fmt: skip
"""The options with which only the length of a task's keys depends on their number."""


class Lengths(NamedTuple):
    key: Hashable
    """Equal for calls that differ only in their `values`. If one of them is valid, all are."""
    values: Values
    key_axes: Mapping[int, int]
    """By slot, the axis of its array that runs along the keys."""

    @classmethod
    def of(
        cls, arrays: Mapping[str, np.ndarray], options: Mapping[str, Any], settings: Settings
    ) -> "Lengths | None":
        """Of a call that has not been checked. None unless it is a step of decoding."""
        q, k = arrays["q"], arrays["k"]
        tokens = -2 if settings.get("layout", (str, "bhld")) == (str, "bhld") else -3
        if min(q.ndim, k.ndim) < -tokens or q.shape[tokens] != 1 or not _is_last_query(options):
            return None
        seqlen_cache = k.shape[tokens]
        keys, sequences = _valid_keys(options.get("kv_lens"), seqlen_cache)
        if not 1 < keys <= min(seqlen_cache, _reach(options.get("window"), seqlen_cache)):
            return None
        specs, key_axes = [], {}
        for slot, (name, array) in enumerate(arrays.items()):
            shape, axis = [*array.shape], array.ndim + (tokens if name in ("k", "v") else -1)
            if name not in ("q", "sinks") and axis >= 0 and shape[axis] == seqlen_cache:
                shape[axis], key_axes[slot] = -1, axis
            specs.append((name, (*shape,), *spec_of(array)[1:]))
        key = band_of(keys), *{**settings, "kv_lens": sequences}.items(), *specs
        return cls(key, (seqlen_cache, keys), key_axes)

    def parameters(self, graph: TaskGraph) -> Parameters | None:
        """For this call's graph. None unless each of its tasks that takes keys takes them all, and
        has nothing else that depends on their number."""
        lengths, args = {}, {}
        for index, task in enumerate(graph.tasks):
            if task.args:
                has_all_keys = task.args["keys"] == self.values[_CACHE_SEQLENS]
                if not has_all_keys or not _ARGS_THAT_STAY.issuperset(task.args):
                    return None
                args[index, "keys"] = _CACHE_SEQLENS
                for slot, axis in self.key_axes.items():
                    lengths[index, slot, axis] = _CACHE_SEQLENS
        shapes = dict.fromkeys(self.key_axes.items(), _SEQLEN_CACHE)
        work = partial(_work, {index for index, _ in args}, self.values[_CACHE_SEQLENS])
        return Parameters(self.values, shapes, {}, lengths, args, _tag, work)


def _work(tasks_with_keys: set[int], recorded_keys: int, task: int, values: Values) -> float:
    return values[_CACHE_SEQLENS] / recorded_keys if task in tasks_with_keys else 1.0


def _tag(task: int, recorded: str, values: Values) -> str:
    where = json.loads(recorded)
    where["grid"][3] = values[_SEQLEN_CACHE]
    if "keys" in where:
        where["keys"][1] = values[_CACHE_SEQLENS]
    return json.dumps(where)


def _is_last_query(options: Mapping[str, Any]) -> bool:
    """Whether the query stands at the last key, or nothing asks where it stands."""
    if any(options[name] is not None for name in options.keys() - _STEADY):
        return False
    offset = options.get("q_offset")
    if isinstance(offset, str) and offset == "bottom_right":
        return True
    return options.get("causal", False) is False and options.get("window") is None


def _valid_keys(kv_lens: Any, seqlen_cache: int) -> tuple[int, int | None]:
    """The number that all sequences have, or 0, and how many of them `kv_lens` lists."""
    if kv_lens is None:
        return seqlen_cache, None
    lengths = kv_lens.tolist() if hasattr(kv_lens, "tolist") else kv_lens
    if type(lengths) not in (list, tuple) or {*map(type, lengths)} != {int} or len({*lengths}) > 1:
        return 0, None
    return lengths[0], len(lengths)


def _reach(window: Any, seqlen_cache: int) -> int:
    """How many keys the last query may see."""
    left = window[0] if type(window) in (list, tuple) and window else None
    return seqlen_cache if left is None else left + 1 if type(left) is int else 0
