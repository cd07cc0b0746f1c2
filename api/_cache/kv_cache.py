"""`KVCache`: its signatures, and the checks of their arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from startile._cache import captured, prefixes
from startile._cache.attending import Request, attend_in_pages
from startile._cache.pages import CachedSequence
from startile._cache.settings import Settings
from startile._cache.store import Store
from startile._functions.attention import KEYWORDS
from startile._io.arrays import as_input, fetched, on_host
from startile._io.pytorch import is_unobserved
from startile._mods.tracing import trace_mods
from startile._ops.call import refuse_unknown
from startile._ops.registered import runtime_of
from startile.codelets.options.attention import flag
from startile.codelets.options.layouts import as_bhld
from startile.codelets.options.sequences import cumulative
from startile.codelets.options.shapes import check_float
from startile.runtime import (
    ArgumentError,
    ArgumentTypeError,
    Runtime,
    StateError,
    check_usable,
    is_capturing,
)
from startile.runtime.base import checks
from startile.runtime.base.checks import shown

_OPTIONS = KEYWORDS - {"q", "k", "v", "kv_lens", "page_table"}
_AXES = {
    "bhld": ("sequences", "heads", "tokens", "size"),
    "blhd": ("sequences", "tokens", "heads", "size"),
    "thd": ("tokens", "heads", "size"),
}


class KVCache:
    """The keys and values of one attention layer, for many sequences. Any thread may use it.

    Args:
        kv_heads, head_size: of the keys.
        dtype: how they are stored: a float type, "int8" or "float8", as a name or a dtype.
        value_size: the values' head size, if it is not the keys'.
        page_size: the tokens in a page.
        window: `w`, or `(w - 1, 0)` as in `attention`, keeps each query to the last `w` tokens, and
            frees the pages behind them.
        rollback: with a window, how far before the start of the last append `truncate` may go.
        max_bytes: the most that it may hold. Only addresses are reserved for that, not memory.
        runtime: by default `get_runtime()`.
    """

    def __init__(
        self,
        kv_heads: int,
        head_size: int,
        dtype: Any = "float32",
        *,
        value_size: int | None = None,
        page_size: int = 256,
        window: int | tuple[int | None, int | None] | None = None,
        rollback: int = 16,
        max_bytes: int | str = "64GiB",
        runtime: Runtime | None = None,
    ) -> None:
        settings = Settings.parse(
            kv_heads, head_size, value_size, dtype, page_size, window, rollback, max_bytes
        )
        self.runtime = runtime_of((), runtime)
        check_usable(self.runtime)
        self._store, self.dtype = Store(self.runtime, settings), settings.dtype
        self._has_lost_gradients = False
        """Whether any of its sequences ever has."""

    @property
    def nbytes(self) -> int:
        """The size of the pages that its sequences hold."""
        with (store := self._store).lock:
            store.pages.release_abandoned()
            return store.pages.in_use * store.settings.page_bytes

    def new(self) -> CachedSequence:
        """An empty sequence."""
        return self._store.pages.new()

    def length(self, sequence: CachedSequence) -> int:
        """How many tokens it has, with any that have been freed behind a window."""
        return self._store.sequence(sequence).length

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        """A copy of the sequence. The two share their pages, until one writes into the last."""
        with (store := self._now("fork")).lock:
            return store.pages.fork(store.sequence(sequence))

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Keep only the first `length` tokens."""
        with (store := self._now("truncate")).lock:
            most, length = store.sequence(sequence).length, checks.integer("length", length, 0)
            if length > most:
                raise ArgumentError(f"length={length}, but the sequence has only {most} tokens")
            if length:
                store.require(sequence, store.first_needed(length), f"a length of {length}")
            store.pages.resize(sequence, length)
            store.tidy()

    def free(self, sequence: CachedSequence) -> None:
        """Give up the sequence, and those of its pages that no other holds."""
        with (store := self._now("free")).lock:
            store.pages.resize(store.sequence(sequence), 0)
            sequence.pages = None
            store.tidy()

    def read(self, sequence: CachedSequence, start: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Copies of its keys and values from token `start` on, as (kv_heads, tokens, size). They
        have the cache's dtype, or float32 in place of 8 bits."""
        with (store := self._now("read")).lock:
            start = min(checks.integer("start", start, 0), store.sequence(sequence).length)
            store.require(sequence, start, "read")
            slots = np.asarray(store.pages.slots(sequence, start))
            return store.keys.read(slots), store.values.read(slots)

    def append(
        self,
        sequences: Sequence[CachedSequence],
        k: Any,
        v: Any,
        *,
        layout: str = "bhld",
        cu_seqlens: Any = None,
    ) -> None:
        """Add tokens to the end of each sequence. If that fails, no sequence has changed.

        `k` and `v` are (sequences, kv_heads, tokens, size), of any float dtype. With layout="thd"
        they are (tokens, kv_heads, size), and `cu_seqlens` has their cumulative lengths.
        """
        if is_unobserved(k, v):
            self._append(sequences, k, v, layout, cu_seqlens)
        else:
            given = sequences, k, v, layout, cu_seqlens
            if _pytorch().run_unobserved(self._append, given, (k, v))[1]:
                self._has_lost_gradients = True
                for sequence in sequences:
                    sequence.has_lost_gradients = True

    def attention(
        self,
        q: Any,
        sequences: Sequence[CachedSequence],
        *,
        return_lse: bool = False,
        out: Any = None,
        **options: Any,
    ) -> Any:
        """`startile.attention` of `q` over the sequences' keys and values, with its options.

        The queries are each sequence's last tokens, so append first. If there are several, give
        `causal=True`. The output has the dtype of `q`. A mask or a bias has a column for each token
        of the longest sequence. With layout="thd", `cu_seqlens` describes the queries.
        """
        if not _OPTIONS.issuperset(options):
            for name in options.keys() & {"kv_lens", "page_table"}:
                raise ArgumentTypeError(f"the cache knows the sequences' {name}: leave it out")
            refuse_unknown(options, _OPTIONS)
        if "score_mod" in options or "mask_mod" in options:
            trace_mods(q, options)
        given, inputs = (q, sequences, options, return_lse, out), (q, out, *options.values())
        has_lost_gradients = self._has_lost_gradients and any(
            sequence.has_lost_gradients for sequence in self._store.sequences(sequences)
        )
        if is_unobserved(*inputs) and not has_lost_gradients:
            return self._attend(*given)
        return _pytorch().without_derivative(
            self._attend, given, inputs, "a KVCache", has_lost_gradients
        )

    def __repr__(self) -> str:
        settings = self._store.settings
        shape = f"{settings.kv_heads} heads of {settings.head_size}"
        return f"<KVCache of {shape} in {self.dtype}, holding {self.nbytes:,} bytes>"

    def _now(self, method: str) -> Store:
        if is_capturing(self.runtime):
            raise StateError(
                f"{method} would happen now, and not in each run: call it outside capture()"
            )
        check_usable(self.runtime)
        return self._store

    def _append(self, sequences: Any, k: Any, v: Any, layout: Any, cu_seqlens: Any) -> None:
        store = self._store
        check_usable(self.runtime)
        k, v = _operand("k", k), _operand("v", v)
        with store.lock:
            if len(store.sequences(sequences)) > 1 and len({*sequences}) < len(sequences):
                raise ArgumentError("a sequence is listed twice: join its tokens, or append twice")
            counts = _counts("k", k, len(sequences), layout, cu_seqlens, column=1)
            _check_rows(k, v, layout, store.settings)
            if sum(counts) and is_capturing(self.runtime):
                captured.capture_append(store, sequences, counts, k, v, layout)
            elif sum(counts):
                k = as_bhld(fetched(self.runtime, k), layout)
                v = as_bhld(fetched(self.runtime, v), layout)
                store.append(sequences, counts, k, v)

    def _attend(
        self, q: Any, sequences: Any, given: dict[str, Any], return_lse: Any, out: Any
    ) -> Any:
        store, settings = self._store, self._store.settings
        options = {name: value for name, value in given.items() if value is not None}
        if options.pop("runtime", self.runtime) is not self.runtime:
            raise ArgumentError("runtime is not the one that the cache was made with")
        if "window" in options or settings.window:
            options["window"] = settings.narrowed(options.get("window"))
        layout, operand = options.get("layout", "bhld"), _operand("q", q)
        with store.lock:
            count = len(store.sequences(sequences))
            counts = _counts("q", operand, count, layout, options.get("cu_seqlens"), column=0)
            check_float("q has", operand.dtype)
            heads = operand.shape[_AXES[layout].index("heads")]
            if heads % settings.kv_heads or operand.shape[-1] != settings.head_size:
                raise ArgumentError(
                    f"q is {operand.shape}, which is ({', '.join(_AXES[layout])}), and the cache "
                    f"has {settings.kv_heads} key heads of size {settings.head_size}"
                )
            if layout == "thd":
                options["cu_seqlens"] = np.cumsum([0, *counts]), None
            wants_lse = return_lse is not False and flag("return_lse", return_lse)
            is_on_host = isinstance(operand, np.ndarray)
            request = Request(q, sequences, counts, options, wants_lse, out, is_on_host)
            if is_capturing(self.runtime):
                return captured.capture_attention(store, request)
            if settings.window:
                store.require_for(sequences, counts, options)
            if count > 1 and heads and (tree := prefixes.shared_tree(store, request)):
                return prefixes.attend_by_levels(store, request, tree)
            return attend_in_pages(store, request)


def _operand(name: str, value: Any) -> Any:
    """`as_input`, which is slow for a plain array or tensor."""
    array = on_host(value)
    return as_input(name, value) if array is None or not array.dtype.isnative else array


def _check_rows(k: Any, v: Any, layout: str, settings: Settings) -> None:
    for name, x, size in (("k", k, settings.head_size), ("v", v, settings.value_size)):
        check_float(f"{name} has", x.dtype)
        wanted = [*k.shape[:-1], size]
        wanted[_AXES[layout].index("heads")] = settings.kv_heads
        if [*x.shape] != wanted:
            axes = ", ".join(_AXES[layout])
            raise ArgumentError(f"{name} is {x.shape}, and must be ({axes}) = {(*wanted,)}")


def _counts(
    name: str, x: Any, sequences: int, layout: Any, cu_seqlens: Any, column: int
) -> Sequence[int]:
    """How many tokens each sequence has in `x`. `cu_seqlens` may also be a pair, as in `attention`,
    and `column` then says which of the two describes `x`."""
    if not isinstance(layout, str) or layout not in _AXES:
        raise ArgumentError(f"layout must be 'bhld', 'blhd' or 'thd', not {shown(layout)}")
    if (layout == "thd") != (cu_seqlens is not None):
        raise ArgumentError("layout='thd' and cu_seqlens go together: give both")
    axes, shape = _AXES[layout], x.shape
    if len(shape) != len(axes) or (layout != "thd" and shape[0] != sequences):
        raise ArgumentError(
            f"{name} is {shape}, and must be ({', '.join(axes)}) for {sequences} sequence(s)"
        )
    if layout != "thd":
        return [shape[axes.index("tokens")]] * sequences
    is_pair = isinstance(cu_seqlens, tuple | list) and len(cu_seqlens) == 2
    if is_pair and hasattr(cu_seqlens[0], "__len__") and np.ndim(cu_seqlens[0]):
        cu_seqlens = cu_seqlens[0] if cu_seqlens[column] is None else cu_seqlens[column]
    ends, counts = cumulative("cu_seqlens", cu_seqlens, shape[0])
    if (len(counts), ends[-1]) != (sequences, shape[0]):
        raise ArgumentError(
            f"cu_seqlens describes {len(counts)} sequence(s) with {ends[-1]} tokens in all, but "
            f"there are {sequences} with the {shape[0]} of {name}"
        )
    listed: list[int] = counts.tolist()
    return listed


def _pytorch() -> Any:
    """It is imported only for a call that PyTorch has an interest in."""
    from startile.torch import _inference

    return _inference
