"""The forward pass of a call: from the graph cache if it can be, and otherwise checked anew."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from startile._io.arrays import on_host, team_for
from startile._ops.call import Call
from startile._ops.graph_cache import (
    OPTIONAL_OPERANDS,
    Entry,
    Settings,
    gpu_key,
    graphs,
    key_of,
    settings_of,
)
from startile._ops.lengths import Lengths
from startile._ops.memo import Memo
from startile._ops.sites import Site
from startile.codelets.options.attention import seed_table
from startile.runtime import ArgumentTypeError, Runtime, get_runtime
from startile.runtime.base import heap
from startile.runtime.data.resident import library_of, phantom_at


def forward(
    q: Any, k: Any, v: Any, options: dict[str, Any], label: str | None = None
) -> tuple[Any, Any]:
    """What `Call(q, k, v, **options).forward()` gives. `label` is for its tasks."""
    if (results := _repeat(q, k, v, options, label)) is not None:
        return results
    call = Call(q, k, v, **options)
    with Site(call.runtime, label).labelling():
        return call.forward()


def _repeat(
    q: Any, k: Any, v: Any, options: dict[str, Any], label: str | None
) -> tuple[Any, Any] | None:
    """Run the graph of an earlier call like this one. None if there is none, or it cannot run now.
    It raises nothing about the arguments: that is left to `Call`."""
    given = {"q": q, "k": k, "v": v}
    for name in OPTIONAL_OPERANDS if options else ():
        if (operand := options.get(name)) is not None:
            given[name] = operand
    if (runtime := options.get("runtime")) is None:
        runtime = get_runtime()
    if type(runtime) is not Runtime:
        return None
    if (first := on_host(q)) is None:
        return _repeat_on_gpu(runtime, given, options, label)

    for name, operand in given.items():
        given[name] = array = first if operand is q else on_host(operand)
        if array is None:
            return None
    team = team_for(q)
    if (settings := settings_of(options, team is not None)) is None:
        return None
    if (entry := _entry_for(graphs[runtime], given, options, settings)) is None:
        return None
    call, values, tables, (out, stats), _, _, _ = entry
    results = heap.empty(*out), np.empty(*stats)
    bound = (*given.values(), *(_reseeded(tables, options) if tables else ()), *results)
    return results if call.run(runtime, bound, values, label, team) else None


def _repeat_on_gpu(
    runtime: Runtime, given: dict[str, Any], options: dict[str, Any], label: str | None
) -> tuple[Any, Any] | None:
    """Describing an array on a GPU takes microseconds. So an entry is also kept under the exact
    layouts of the arrays, with their descriptions, and a later call needs only their addresses."""
    if (library := library_of(q := given["q"])) is None:
        return None
    settings, identified = settings_of(options, False), library.identify(given.values())
    if settings is None or identified is None:
        return None
    (addresses, layouts), cache = identified, graphs[runtime]
    if (entry := cache.get(key := (*settings.items(), *given, *layouts))) is None:
        try:
            arrays = {name: library.describe(x) for name, x in given.items()}
        except ArgumentTypeError:
            return None
        phantoms = {name: x.phantom for name, x in arrays.items()}
        settings["gpu"] = gpu_key(arrays.values())
        if (entry := _entry_for(cache, phantoms, options, settings)) is None:
            return None
        made = (phantom_at(addresses[0], *result, None) for result in entry.results)
        entry = entry._replace(shares_graph=True, phantoms=(*phantoms.values(), *made))
        cache.keep(key, entry, entry.nbytes)

    call, values, tables, (out, stats), _, _, bound = entry
    if tables:
        bound = *bound[:-2], *_reseeded(tables, options), *bound[-2:]
    results = library.new(q, *out, False), library.new(q, *stats, False)
    addresses += results[0].address, results[1].address
    return results if call.run(runtime, bound, values, label, None, results[0], addresses) else None


def _entry_for(
    cache: Memo[Entry], arrays: dict[str, np.ndarray], options: dict[str, Any], settings: Settings
) -> Entry | None:
    if (entry := cache.get(key := key_of(settings, arrays))) is None:
        lengths = Lengths.of(arrays, options, settings)
        if lengths is None or (entry := cache.get(lengths.key)) is None:
            return None
        entry = entry._replace(
            values=entry.call.parameters.derive(lengths.values), shares_graph=True
        )
        cache.keep(key, entry, entry.nbytes)  # A model's other layers make the same call.
    return entry


def _reseeded(tables: Mapping[str, np.ndarray], options: dict[str, Any]) -> Iterable[np.ndarray]:
    new = {"seed": seed_table(options.get("seed"))} if "seed" in tables else {}
    return {**tables, **new}.values()
