"""A cache's `append` and `attention` inside `capture()`.

The recorded tasks take the whole pools, which never move. What changes from step to step is in
small arrays: the slots to write, the lengths and the page table. Before each run, the cache does
its usual bookkeeping and fills those in.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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

    @contextmanager
    def around_run() -> Iterator[None]:
        with store.lock, store.growing(store.sequences(sequences), counts) as new_slots:
            slots[...] = new_slots.reshape(slots.shape)
            try:
                yield
            except BaseException:
                # A task that failed counts as having spoiled a whole pool. In fact it can have
                # touched only the new slots, which `growing` gives up.
                with suppress(StartileError):
                    for pool in pools:
                        pool.take_back()
                raise

    _wrap_runs(store, around_run)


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

    @contextmanager
    def around_run() -> Iterator[None]:
        with store.lock:
            store.require_for(store.sequences(sequences), counts, options)
            for n, sequence in enumerate(sequences):
                lengths[n] = sequence.length
                table[n, : sequence.stop] = sequence.table[: sequence.stop]
            yield

    _wrap_runs(store, around_run)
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


def _wrap_runs(store: Store, around_run: Any) -> None:
    recording = recording_of(store.runtime)
    assert recording is not None
    recording.around_run.append(around_run)
