"""Which numbers of a call may change without recording its graph again.

In a step of decoding one query sees all the keys, or the last few in a window, and only their place
and number change. Plans cut all the numbers in a band alike (`band_of`), so one graph serves the
band.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from startile._ops.graph_cache import Settings, spec_of
from startile.codelets.tiling.query_blocks import band_of
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.parameters import Parameters, Values

_SEQLEN_CACHE, _CACHE_SEQLENS, _FIRST_SEEN, _SEEN = range(4)
"""The parameters: the length of the cache, how many of its keys are valid, the first that the query
sees, and how many it sees. Two more follow for each split of those keys."""
_KNOWN_ARGS = {
    "queries", "keys", "scale", "real0", "precision", "dropout", "batch", "head", "key",
    "q_offset",
}  # fmt: skip
"""A softcap is "real0". A staged call has "first", and its temporaries would have to grow too."""
_STEADY = frozenset({
    "causal", "scale", "q_offset", "window", "mask", "bias", "kv_lens", "softcap", "sinks",
    "dropout", "seed", "layout", "fuse", "on", "precision", "tolerance", "runtime", "alibi",
})  # fmt: skip
"""The options with which only the range of a task's keys depends on their number."""


class Lengths(NamedTuple):
    key: Hashable
    """Equal for calls that differ only in their `values`. If one of them is valid, all are."""
    values: Values
    key_axes: Mapping[int, int]
    """By slot, the axis of its array that runs along the keys."""
    is_last: bool
    """Whether `q_offset` puts the query at the last key."""

    @classmethod
    def of(
        cls, arrays: Mapping[str, np.ndarray], options: Mapping[str, Any], settings: Settings
    ) -> "Lengths | None":
        """Of a call that has not been checked. None unless it is a step of decoding."""
        q, k = arrays["q"], arrays["k"]
        tokens = -2 if settings.get("layout", (str, "bhld")) == (str, "bhld") else -3
        if min(q.ndim, k.ndim) < -tokens or q.shape[tokens] != 1 or not _is_steady(options):
            return None
        seqlen_cache = k.shape[tokens]
        keys, sequences = _valid_keys(options.get("kv_lens"), seqlen_cache)
        seen = min(keys, _reach(options.get("window"), seqlen_cache))
        is_last = _is_at(options.get("q_offset"), keys - 1)
        if seen < 2 or keys > seqlen_cache or (not is_last and _needs_positions(options)):
            return None
        specs, key_axes = [], {}
        for slot, (name, array) in enumerate(arrays.items()):
            shape, axis = [*array.shape], array.ndim + (tokens if name in ("k", "v") else -1)
            if name not in ("q", "sinks") and axis >= 0 and shape[axis] == seqlen_cache:
                shape[axis], key_axes[slot] = -1, axis
            specs.append((name, (*shape,), *spec_of(array)[1:]))
        settings = {**settings, "kv_lens": sequences}
        if is_last:
            settings["q_offset"] = "last"
        # A task has no arg for its first key while that is 0.
        key = band_of(seen), seen < keys, *settings.items(), *specs
        return cls(key, (seqlen_cache, keys, keys - seen, seen), key_axes, is_last)

    def parameters(self, graph: TaskGraph) -> Parameters | None:
        """For this call's graph. None unless its tasks take even splits of the keys that the query
        sees, and have nothing else that depends on their number."""
        tags = {n: json.loads(task.tag or "") for n, task in enumerate(graph.tasks) if task.args}
        of_heads: dict[Hashable, list[int]] = defaultdict(list)
        for index, where in tags.items():
            of_heads[*where["batch"], *where["heads"]].append(index)
        counts = sorted({*map(len, of_heads.values())})
        # n even splits of over n² keys leave none empty. No step of the band has fewer than these.
        fewest_keys = self.values[_SEEN] // 2 - 64
        if counts and counts[-1] > 1 and counts[-1] ** 2 > fewest_keys:
            return None
        recorded = _with_splits(counts, self.values)

        starts, lengths, args, firsts = {}, {}, {}, {}
        for splits in of_heads.values():
            earlier = sum(counts[: counts.index(len(splits))])
            for n, index in enumerate(splits, earlier):
                first = firsts[index] = len(self.values) + 2 * n
                start, length = recorded[first : first + 2]
                own = graph.tasks[index].args or {}
                if tags[index]["keys"] != [start, start + length] or own.keys() - _KNOWN_ARGS:
                    return None
                followed = {"key": first, "keys": first + 1}
                if self.is_last:
                    followed["q_offset"] = _CACHE_SEQLENS
                for name in followed.keys() & own:
                    args[index, name] = followed[name]
                for slot, axis in self.key_axes.items():
                    starts[index, slot, axis], lengths[index, slot, axis] = first, first + 1
        shapes = dict.fromkeys(self.key_axes.items(), _SEQLEN_CACHE)
        tag, work = partial(_tag, firsts), partial(_work, {*firsts}, self.values[_SEEN])
        derive = partial(_with_splits, counts)
        return Parameters(recorded, shapes, starts, lengths, args, tag, work, derive)


def _with_splits(counts: Sequence[int], values: Values) -> Values:
    """The values, and then the first key and length of each split, for each count of splits."""
    splits: list[int] = []
    for count in counts:
        length, stop = -(-values[_SEEN] // count), values[_CACHE_SEQLENS]
        for n in range(count):
            start = values[_FIRST_SEEN] + n * length
            splits += start, min(length, stop - start)
    return *values, *splits


def _work(tasks_with_keys: set[int], recorded_keys: int, task: int, values: Values) -> float:
    return values[_SEEN] / recorded_keys if task in tasks_with_keys else 1.0


def _tag(firsts: Mapping[int, int], task: int, recorded: str, values: Values) -> str:
    where = json.loads(recorded)
    where["grid"][3] = values[_SEQLEN_CACHE]
    if task in firsts:
        start, length = values[firsts[task] : firsts[task] + 2]
        where["keys"] = start, start + length
    return json.dumps(where)


def _is_steady(options: Mapping[str, Any]) -> bool:
    return not any(options[name] is not None for name in options.keys() - _STEADY)


def _is_at(q_offset: Any, last_key: int) -> bool:
    if type(q_offset) is str:
        return q_offset == "bottom_right"
    return type(q_offset) is int and q_offset == last_key


def _needs_positions(options: Mapping[str, Any]) -> bool:
    is_causal = options.get("causal", False) is not False
    return is_causal or options.get("window") is not None or options.get("alibi") is not None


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
