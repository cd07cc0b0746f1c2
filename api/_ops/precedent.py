"""Forward calls that are like an earlier one, and so need no checking or planning.

Whether a call is valid, and what tasks it makes, follows from its options and from the shapes and
dtypes of its arrays. Those are the key to a precedent. Anything else is a `Call` like any other.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from startile._io.arrays import on_host, team_for
from startile._ops.call import MEMO_KIB, OPTIONAL_OPERANDS, Call, spec_of
from startile._ops.decoding import DecodingStep
from startile._ops.memo import Memo, Memos
from startile._ops.sites import Site
from startile.runtime import Routine, Runtime, get_runtime
from startile.runtime.base import heap

_SCALARS = frozenset({type(None), bool, int, float, str})
_MOST_NUMBERS = 4096
"""In an option that is a list or an array."""


class Precedent(NamedTuple):
    routine: Routine
    tables: tuple[np.ndarray, ...]
    out: tuple[tuple[int, ...], np.dtype[Any]]
    stats: tuple[tuple[int, ...], np.dtype[Any]]
    """Each is a shape and a dtype."""
    weight: int


_precedents: Memos[Precedent] = Memos(MEMO_KIB)


def forward(
    q: Any, k: Any, v: Any, options: dict[str, Any], label: str | None = None
) -> tuple[Any, Any]:
    """What `Call(q, k, v, **options).forward()` gives. `label` is for its tasks."""
    if (parts := _take_apart(q, k, v, options)) is None:
        return _anew(Call(q, k, v, **options), label)[0]
    arrays, settings, runtime = parts
    known, key = _precedents[runtime], (*settings.items(), *map(spec_of, arrays.values()))
    precedent, step = known.get(key), None
    if precedent is None and (step := DecodingStep.of(arrays, options, settings)):
        precedent = _following(step, known, key)
    if precedent is not None:
        routine, tables, out, stats, _ = precedent
        results = heap.empty(*out), np.empty(*stats)
        if routine.run(runtime, [*arrays.values(), *tables, *results], label, team_for(q)):
            return results

    call = Call(q, k, v, **options)
    results, recorded = _anew(call, label)
    # Dropout has a new seed each time, and an array of the other byte order has to be copied.
    is_as_given = all(array.dtype.isnative for array in arrays.values())
    if precedent is None and recorded and is_as_given and "seed" not in call.tables:
        out, stats = ((x.shape, x.dtype) for x in results)
        weight = call.weight_of(recorded)
        precedent = Precedent(recorded, (*call.tables.values(),), out, stats, weight)
        known.keep(key, precedent, weight)
        if step is not None and step.can_lead(recorded):
            known.keep(step.kind, precedent, weight)
    return results


def _anew(call: Call, label: str | None) -> tuple[tuple[Any, Any], Routine | None]:
    with Site(call.runtime, label).labelling():
        return call.forward_and_routine()


def _following(step: DecodingStep, known: Memo[Precedent], key: Hashable) -> Precedent | None:
    """From an earlier step of the same decoding. The model's other layers will want it too."""
    if (earlier := known.get(step.kind)) and (routine := step.follow(earlier.routine)):
        return known.keep(key, Precedent(routine, *earlier[1:]), earlier.weight)
    return None


def _take_apart(
    q: Any, k: Any, v: Any, options: dict[str, Any]
) -> tuple[dict[str, np.ndarray], dict[str, Hashable], Runtime] | None:
    """The operands in the order of `Call.inputs`, and a key for each option. A key has the types
    too, since 1 equals True and 1.0, and an option may refuse one of them. None if no key can stand
    for some argument."""
    arrays: dict[str, Any] = {"q": on_host(q), "k": on_host(k), "v": on_host(v)}
    settings: dict[str, Any] = {}
    runtime = None
    if options:
        for name, value in options.items():
            if (kind := type(value)) in _SCALARS:
                settings[name] = kind, value
            elif name == "runtime" and kind is Runtime:
                runtime = value
            elif key := name if name in OPTIONAL_OPERANDS else _key_of(value, depth=2):
                settings[name] = key
            else:
                return None
        for name in OPTIONAL_OPERANDS:
            if options.get(name) is not None:
                arrays[name] = on_host(options[name])
    for array in arrays.values():
        if array is None:
            return None
    return arrays, settings, runtime or get_runtime()


def _key_of(value: Any, depth: int) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if kind in (tuple, list) and depth and len(value) <= _MOST_NUMBERS:
        if _SCALARS.issuperset(types := (*map(type, value),)):
            return kind, types, *value
        keys = [_key_of(item, depth - 1) for item in value]
        return (kind, None, *keys) if all(keys) else None
    array = np.asarray(value) if isinstance(value, np.generic) else on_host(value)
    if array is None or array.dtype.kind not in "biuf" or array.size > _MOST_NUMBERS:
        return None
    return kind, array.dtype, array.shape, array.tobytes()
