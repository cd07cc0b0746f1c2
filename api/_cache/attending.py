"""Attention over a cache's sequences, as one paged call.

A step of decoding gives its lengths and page table as late operands. Its tasks then depend only on
the width of the table, which is a power of two, so nearly every step runs a recorded graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from startile._cache.pages import NO_PAGE, CachedSequence
from startile._cache.store import Store
from startile._functions.attention import attend_unobserved
from startile._io.arrays import on_host
from startile.codelets.options.mods import CAPTURED
from startile.kernels.tile import power_of_two
from startile.runtime import ArgumentError

_STEP_QUERIES = 16
"""With more queries to a sequence, a plan that knows the lengths is worth making."""
_STEP_OPTIONS = frozenset({
    "causal", "scale", "window", "mask", "bias", "softcap", "alibi", "sinks", "dropout", "seed",
    "layout", "on", "precision", "runtime",
})  # fmt: skip


class Request(NamedTuple):
    """A checked call of `KVCache.attention`."""

    q: Any
    sequences: Sequence[CachedSequence]
    counts: Sequence[int]
    """Of each sequence's queries."""
    options: dict[str, Any]
    """Those of `attention` that are not None. `window` is within the cache's own."""
    wants_lse: bool
    out: Any
    is_on_host: bool
    """Whether `q` is an array or a tensor in the host's memory."""


def attend_in_pages(store: Store, request: Request) -> Any:
    _, sequences, counts, options, _, _, is_on_host = request
    lengths = [sequence.length for sequence in sequences]
    longest, page_size = max(lengths, default=0), store.pages.page_size
    entries = max(1, -(-longest // page_size))
    is_step = (
        store.keys.memory.array is not None
        and max(counts, default=0) <= _STEP_QUERIES
        and (_STEP_OPTIONS.issuperset(options) or _has_only_mods_more(options))
        and options.get("on", "cpu") == "cpu"
        and is_on_host
    )
    entries = power_of_two(entries) if is_step else entries
    if len(sequences) == 1:
        table = sequences[0].table[None, :entries]
    else:
        table = table_of([sequence.table[:entries] for sequence in sequences], entries)

    options = {"q_offset": "bottom_right", **options}
    for name in ("mask", "bias"):
        if name in options:
            options[name] = _fitted(name, options[name], longest, entries * page_size * is_step)
    if is_step:
        options["lengths"], options["table"] = np.array(lengths, np.int64), table
    else:
        options["kv_lens"], options["page_table"] = np.array(lengths, np.int64), table
    return attend_over(store, request, options)


def _has_only_mods_more(options: dict[str, Any]) -> bool:
    return all(name.startswith(("source", CAPTURED)) for name in options.keys() - _STEP_OPTIONS)


def attend_over(store: Store, request: Request, options: dict[str, Any]) -> Any:
    """`attention` on the pools. A call on host arrays waits, so it can read them in place."""
    options["cached_value_size"], options["runtime"] = store.values.size, store.runtime
    k: Any = store.keys.memory.array
    v: Any = store.values.memory.array
    if k is None or not request.is_on_host:
        # Rounded up, so that a device's copy of these pages serves for many steps.
        step = 1 << max(0, store.pages.extent.bit_length() - 3)
        pages = (store.pages.extent // step + 1) * step
        k, v = store.keys.lend(pages), store.values.lend(pages)
    return attend_unobserved(request.q, k, v, options, None, request.wants_lse, request.out)


def table_of(rows: Sequence[np.ndarray], entries: int) -> np.ndarray:
    table = np.full((len(rows), entries), NO_PAGE)
    for destination, row in zip(table, rows, strict=True):
        destination[: len(row)] = row
    return table


def _fitted(name: str, operand: Any, longest: int, slots: int) -> Any:
    """A mask or a bias with a column for each token of the longest sequence. One on the host is
    padded to so many `slots`, if they are more, so that its shape seldom changes."""
    shape = operand.shape if hasattr(operand, "shape") else np.shape(operand)
    if not shape or shape[-1] == 1:
        return operand
    if shape[-1] != longest:
        raise ArgumentError(
            f"{name} is {tuple(shape)}, and needs a column for each of the longest sequence's "
            f"{longest} tokens"
        )
    if slots <= longest or (array := on_host(operand)) is None:
        return operand
    padded = np.zeros((*shape[:-1], slots), array.dtype)
    padded[..., :longest] = array
    return padded
