"""The steps of decoding: calls in which one query sees all the keys, and only their number changes.

Plans cut all the numbers in a band alike (`pieces.band_of`), and a footprint spans a power of two.
Within both, a step's routine is that of an earlier step, with its views of the keys stretched.
"""

import functools
import json
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from startile._ops.call import spec_of
from startile.codelets.tiling.query_blocks import band_of
from startile.kernels.tile import power_of_two
from startile.runtime import Routine
from startile.runtime.routines.routine import Step

_KEY_AXES = {"k": 2, "v": 2, "mask": 3, "bias": 3}
"""In the views that tasks take."""
_ARGS_THAT_STAY = {"queries", "keys", "scale", "softcap", "precision"}
"""Not "first", so no staged call leads: its temporaries would have to grow too."""
_STEADY = frozenset({
    "causal", "scale", "q_offset", "window", "mask", "bias", "kv_lens", "softcap", "sinks",
    "dropout", "seed", "layout", "fuse", "on", "precision", "tolerance", "runtime",
})  # fmt: skip
"""The options with which only the length of a task's keys depends on their number."""


class DecodingStep(NamedTuple):
    kind: Hashable
    """Equal for steps that differ only in their keys, whose numbers lie in one band. So if one
    of them is a valid call, all are."""
    arrays: Mapping[str, np.ndarray]
    keys: int
    room: int
    """The keys in `k`, of which `kv_lens` may leave some out."""

    @classmethod
    def of(
        cls,
        arrays: Mapping[str, np.ndarray],
        options: Mapping[str, Any],
        settings: Mapping[str, Hashable],
    ) -> "DecodingStep | None":
        """Of a call that has not been checked. `settings` has a key for each of the `options`."""
        q, k = arrays["q"], arrays["k"]
        axis = -2 if settings.get("layout", (str, "bhld")) == (str, "bhld") else -3
        if min(q.ndim, k.ndim) < -axis or q.shape[axis] != 1 or not _is_last_query(options):
            return None
        room = k.shape[axis]
        keys, sequences = _valid_keys(options.get("kv_lens"), room)
        if not 1 < keys <= min(room, _reach(options.get("window"), room)):
            return None
        specs = []
        for name, array in arrays.items():
            shape, at = [*array.shape], axis if name in ("k", "v") else -1
            if name in _KEY_AXES and len(shape) >= -at and shape[at] == room:
                shape[at] = -1
            specs.append(((*shape,), *spec_of(array)[1:]))
        kind = band_of(keys), *{**settings, "kv_lens": sequences}.items(), *specs
        return cls(kind, arrays, keys, room)

    def can_lead(self, routine: Routine) -> bool:
        """Whether its own routine gives each task all the keys, and nothing else that depends on
        their number."""
        all_args = [step.args for step in routine.steps if step.args]
        return all(a["keys"] == self.keys and _ARGS_THAT_STAY.issuperset(a) for a in all_args)

    def follow(self, earlier: Routine) -> Routine | None:
        """Its routine, from that of a step of its kind. None if a footprint would change."""
        arrays, steps = [*self.arrays.values()], []
        axes = {
            slot: _KEY_AXES[name]
            for slot, (name, array) in enumerate(self.arrays.items())
            if name in ("k", "v") or (name in _KEY_AXES and array.shape[-1:] == (self.room,))
        }
        for step in earlier.steps:
            signature, parts, args, tag, *links = step
            old_room, blank_tag = _read_tag(tag)
            if args:
                rows = math.prod(parts[0].where[1][:2])
                if power_of_two(rows * args["keys"]) != power_of_two(rows * self.keys):
                    return None
                signature, parts = step.stretched(arrays, axes, self.keys, old_room, self.room)
                args = args | {"keys": self.keys}
            tag = blank_tag % {"room": self.room, "keys": self.keys}
            steps.append(Step(signature, parts, args, tag, *links))  # type: ignore[arg-type]
        return earlier.with_steps(steps, arrays)


@functools.lru_cache(maxsize=256)
def _read_tag(tag: str) -> tuple[int, str]:
    """The room that it tells of, and the tag with blanks for what a later step changes."""
    where = json.loads(tag)
    room, where["grid"][3] = where["grid"][3], "room?"
    if "keys" in where:
        where["keys"][1] = "keys?"
    return room, json.dumps(where).replace('"room?"', "%(room)d").replace('"keys?"', "%(keys)d")


def _is_last_query(options: Mapping[str, Any]) -> bool:
    """Whether the query stands at the last key, or nothing asks where it stands."""
    if any(options[name] is not None for name in options.keys() - _STEADY):
        return False
    offset = options.get("q_offset")
    if isinstance(offset, str) and offset == "bottom_right":
        return True
    return options.get("causal", False) is False and options.get("window") is None


def _valid_keys(kv_lens: Any, room: int) -> tuple[int, int | None]:
    """The number that all sequences have, or 0, and how many of them `kv_lens` lists."""
    if kv_lens is None:
        return room, None
    lengths = kv_lens.tolist() if hasattr(kv_lens, "tolist") else kv_lens
    if type(lengths) not in (list, tuple) or {*map(type, lengths)} != {int} or len({*lengths}) > 1:
        return 0, None
    return lengths[0], len(lengths)


def _reach(window: Any, room: int) -> int:
    """How many keys the last query may see."""
    left = window[0] if type(window) in (list, tuple) and window else None
    return room if left is None else left + 1 if type(left) is int else 0
