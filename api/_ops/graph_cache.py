"""The recorded graphs of a runtime's attention calls, and the keys that find them.

Whether a call is valid, and what tasks it makes, follows from its options and from the shapes and
dtypes of its arrays. Those are the key. So a call whose key is found needs no checking or planning.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from startile._io.arrays import on_host
from startile._ops.memo import Memos
from startile.codelets.options.late import LATE_OPERANDS
from startile.kernels.abi import has_aligned_rows
from startile.runtime.data.resident import GpuArray
from startile.runtime.graphs.parameters import Values
from startile.runtime.recorded_call import RecordedCall

OPTIONAL_OPERANDS = ("mask", "bias", "sinks", *LATE_OPERANDS.values())

_CACHE_BYTES = 16 << 20
_KEY_BYTES = 2000
"""About what an entry and its key take, besides the numbers that options list."""
_BYTES_PER_NUMBER = 48
_MOST_NUMBERS = 4096
"""In one option. A call that lists more has no key, and is checked each time."""
_SCALARS = frozenset({type(None), bool, int, float, str})

Settings = dict[str, Any]
"""For each option that is no operand, a key. "team" is there if `Resources.has_team` may be, and
"gpu" has the `gpu_key` of a call on a GPU."""


class Entry(NamedTuple):
    call: RecordedCall
    values: Values
    """Those of the graph's parameters, for the calls that have this entry's key."""
    tables: Mapping[str, np.ndarray]
    """What `Call.tables` would be, but for a new seed."""
    results: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]
    """The shape and dtype of each."""
    key_bytes: int
    shares_graph: bool = False
    """Whether its graph came from another entry, which has been charged for it."""
    phantoms: tuple[np.ndarray, ...] = ()
    """For a key from `Library.identify`: the shapes and strides of the inputs and the results."""

    @property
    def nbytes(self) -> int:
        own = self.key_bytes + sum([x.nbytes for x in self.tables.values()])
        return own if self.shares_graph else own + self.call.nbytes


graphs: Memos[Entry] = Memos(_CACHE_BYTES)


def key_of(settings: Settings, arrays: Mapping[str, np.ndarray]) -> Hashable:
    key: list[Hashable] = [*settings.items(), *arrays]
    for array in arrays.values():
        key += spec_of(array)
    return (*key,)


def gpu_key(arrays: Iterable[GpuArray]) -> Hashable:
    """All else that a graph on a GPU depends on: which GPU, and which arrays have aligned rows."""
    key: list[Hashable] = []
    for array in arrays:
        view = array.phantom
        layout = array.address, view.shape, view.strides, view.dtype
        key += array.library, view.flags.aligned, view.ndim and has_aligned_rows(*layout)
    return (*key,)


def key_bytes(settings: Settings) -> int:
    """About how much memory a key with these settings takes."""
    return _KEY_BYTES + _BYTES_PER_NUMBER * _numbers_in((*settings.values(),))


def spec_of(array: np.ndarray) -> tuple[Hashable, ...]:
    """All that a graph depends on: the shape, the dtype, and which axes repeat."""
    strides = array.strides
    return array.shape, array.dtype, 0 in strides and tuple(map(bool, strides))


def settings_of(options: Mapping[str, Any], has_team: bool) -> Settings | None:
    """None if no key can stand for some option. A key has the types too, since 1 equals True and
    1.0, and an option may refuse one of them. Any integer will do as a seed, so it is left out."""
    settings: Settings = {"team": True} if has_team else {}
    for name, value in options.items():
        if (kind := type(value)) in _SCALARS:
            settings[name] = kind if kind is int and name == "seed" else (kind, value)
        elif name not in OPTIONAL_OPERANDS and name != "runtime":
            if (key := _key_of_value(value, 2, _MOST_NUMBERS)) is None:
                return None
            settings[name] = key
    return settings


def _key_of_value(value: Any, depth: int, most_numbers: int) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if kind in (tuple, list):
        if not depth or len(value) > most_numbers:
            return None
        if _SCALARS.issuperset(types := (*map(type, value),)):
            return kind, types, *value
        keys = [_key_of_value(item, depth - 1, most_numbers // len(value)) for item in value]
        return (kind, None, *keys) if all(keys) else None
    array = np.asarray(value) if isinstance(value, np.generic) else on_host(value)
    if array is None or array.dtype.kind not in "biuf" or array.size > most_numbers:
        return None
    return kind, array.dtype, array.shape, array.tobytes()


def _numbers_in(key: Any) -> int:
    if type(key) is tuple:
        return sum(map(_numbers_in, key))
    return 1 + len(key) // _BYTES_PER_NUMBER if type(key) in (bytes, str) else 1
