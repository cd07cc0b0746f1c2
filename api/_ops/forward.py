"""The forward pass of a call: from the graph cache if it can be, and otherwise checked anew."""

from collections.abc import Callable
from typing import Any

import numpy as np

from startile._io.arrays import on_gpu, on_host, team_for
from startile._ops.call import Call
from startile._ops.graph_cache import OPTIONAL_OPERANDS, gpu_key, graphs, key_of, settings_of
from startile._ops.lengths import Lengths
from startile._ops.sites import Site
from startile.codelets.options.attention import seed_table
from startile.runtime import Runtime, get_runtime
from startile.runtime.base import heap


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
    view: Callable[[Any], Any]
    first, team = on_host(q), None
    if first is not None:
        view, beside, team = on_host, None, team_for(q)
    elif (beside := on_gpu(q)) is not None:
        view = on_gpu
    else:
        return None
    arrays: dict[str, Any] = {"q": beside or first, "k": view(k), "v": view(v)}
    for name in OPTIONAL_OPERANDS if options else ():
        if (operand := options.get(name)) is not None:
            arrays[name] = view(operand)
    for array in arrays.values():
        if array is None:
            return None
    settings, runtime = settings_of(options, team is not None), options.get("runtime")
    if runtime is None:
        runtime = get_runtime()
    if settings is None or type(runtime) is not Runtime:
        return None
    if beside is not None:
        settings["gpu"] = gpu_key(arrays.values())
        arrays = {name: x.phantom for name, x in arrays.items()}

    cache, key = graphs[runtime], key_of(settings, arrays)
    if (entry := cache.get(key)) is None:
        lengths = Lengths.of(arrays, options, settings)
        if lengths is None or (entry := cache.get(lengths.key)) is None:
            return None
        entry = entry._replace(values=lengths.values, shares_graph=True)
        cache.keep(key, entry, entry.nbytes)  # A model's other layers make the same call.

    call, values, tables, (out, stats), _, _ = entry
    if "seed" in tables:
        tables = {**tables, "seed": seed_table(options.get("seed"))}
    results: tuple[Any, Any]
    if beside is None:
        written = results = heap.empty(*out), np.empty(*stats)
    else:
        results = beside.new(*out), beside.new(*stats)
        written = results[0].phantom, results[1].phantom
    bound = (*arrays.values(), *tables.values(), *written)
    return results if call.run(runtime, bound, values, label, team, beside) else None
