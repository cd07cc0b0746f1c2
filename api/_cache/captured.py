"""A cache's `append` and `attention` inside `capture()`.

The recorded tasks take the whole pools, which never move. What changes from step to step is in
small arrays: the slots to write, the lengths and the page table. Before each run, the cache does
its usual bookkeeping and fills those in.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from startile._cache.attending import Request
from startile._cache.pages import CachedSequence
from startile._cache.store import Store
from startile._functions.attention import attend
from startile.codelets.caching import append
from startile.codelets.options.layouts import as_bhld
from startile.runtime import (
    Handle,
    StartileError,
    StateError,
    UnsupportedError,
    check_readable,
    recording_of,
)
from startile.runtime.recording import RunHook
from startile.runtime.reserved import reserve_addresses


def capture_append(
    store: Store,
    sequences: Sequence[CachedSequence],
    counts: Sequence[int],
    k: Any,
    v: Any,
    layout: str,
) -> None:
    _check(store, k=k, v=v)
    k, v = as_bhld(k, layout), as_bhld(v, layout)
    runtime, pools, sequences = store.runtime, (store.keys, store.values), [*sequences]
    slots = np.zeros((k.shape[0], k.shape[2]), np.int64)
    where = runtime.register(slots)
    for rows, pool in zip((k, v), pools, strict=True):
        runtime.submit(append, rows, where, pool.memory.handle)

    lengths: list[int] = []
    """Those before the run. It is empty until the sequences may have changed."""

    def begin() -> None:
        lengths[:] = [sequence.length for sequence in store.sequences(sequences)]
        slots[...] = store.grow(sequences, counts).reshape(slots.shape)

    def end(has_succeeded: bool) -> None:
        before, lengths[:] = [*lengths], []
        if has_succeeded:
            store.commit(sequences, before)
        elif before:
            # A task that failed counts as having spoiled a whole pool. In fact it can have
            # touched only the new slots, which are given up.
            with suppress(StartileError):
                for pool in pools:
                    pool.take_back()
            store.restore(sequences, before)

    _add_hook(store, RunHook(begin, end, store.lock))


def capture_attention(store: Store, request: Request) -> Any:
    q, given, counts, options, wants_lse, out, _ = request
    _check(store, q=q)
    if options.get("tile") is not None or options.get("fuse", True) is False:
        raise UnsupportedError(
            "tile and fuse=False cut the keys by their number, which a captured step on a cache "
            "cannot know: leave them out"
        )
    runtime, sequences = store.runtime, [*given]
    lengths = np.zeros(len(sequences), np.int64)
    memory = reserve_addresses(8 * max(1, len(sequences)) * store.capacity)
    table = np.ndarray((len(sequences), store.capacity), np.int64, memory)
    late = {"kv_lens": runtime.register(lengths), "page_table": runtime.register(table)}
    own = {"cached_value_size": store.values.size, "runtime": runtime}
    pools = store.keys.memory.handle, store.values.memory.handle
    result = attend(
        q, *pools, {"q_offset": "bottom_right", **options, **late, **own}, None, wants_lse, out
    )

    shapes = {name: np.shape(options[name]) for name in options.keys() & {"mask", "bias"}}

    def begin() -> None:
        store.require_for(store.sequences(sequences), counts, options)
        for n, sequence in enumerate(sequences):
            lengths[n] = sequence.length
            table[n, : sequence.stop] = sequence.table[: sequence.stop]
        for name, shape in shapes.items():
            if shape and 1 < shape[-1] < lengths.max(initial=0):
                raise StateError(
                    f"{name} has {shape[-1]} columns, and a sequence now has {lengths.max()} "
                    "tokens: capture the step with a column for each token that there will be"
                )

    _add_hook(store, RunHook(begin, lock=store.lock))
    return result


def _check(store: Store, **operands: Any) -> None:
    runtime = store.runtime
    if runtime.memory_limit is not None or runtime.client is not None:
        raise UnsupportedError(
            "a captured step takes all of a cache's pages at once, so it cannot run under a "
            "memory_limit or on a cluster: make the calls outside capture()"
        )
    for name, operand in operands.items():
        if not isinstance(operand, Handle):
            raise StateError(
                f"inside capture() each run reads its inputs anew: pass {name} as a handle"
            )
        check_readable(operand, "the call")


def _add_hook(store: Store, hook: RunHook) -> None:
    recording = recording_of(store.runtime)
    assert recording is not None
    recording.hooks.append(hook)
