"""The sequences of a call: where each lies, how long it is, and where its queries stand.

This reads `cu_seqlens`, `kv_lens`, `page_table` and `q_offset`, which decide what memory the
kernels touch. All that it returns is its own copy.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from startile.codelets.options.shapes import Shapes
from startile.kernels.tile import MAX_LENGTH, OPEN, Visibility
from startile.runtime import ArgumentError, ArgumentTypeError, Handle
from startile.runtime.base import checks
from startile.runtime.base.checks import shown


class Sequence(NamedTuple):
    """Or neighbouring sequences that are alike. Only packed ones start anywhere but at row 0."""

    batch: range
    visible: Visibility
    q_offset: int = 0
    query_start: int = 0
    key_start: int = 0


@dataclass(frozen=True, slots=True)
class Lengths:
    """`queries` and `keys` have an entry for each sequence, or one for all."""

    batch: int
    queries: list[int]
    keys: list[int]
    longest_keys: int
    """Before `kv_lens` shortens them. A mask or a bias has this many columns."""
    starts: list[tuple[int, int]] | None
    page_table: np.ndarray | None

    @classmethod
    def parse(
        cls, shapes: Shapes, packed: bool, pages: int, cu_seqlens: Any, kv_lens: Any, table: Any
    ) -> "Lengths":
        batch, queries, room, starts = shapes.batch, [shapes.queries], [shapes.keys], None
        if packed != (cu_seqlens is not None):
            raise ArgumentError("layout='thd' and cu_seqlens=(cu_q, cu_k) go together: give both")
        if packed:
            cu_q, cu_k = _cu_seqlens(cu_seqlens, shapes, paged=table is not None)
            batch, queries, room = len(cu_q) - 1, _differences(cu_q), _differences(cu_k)
            starts = list(zip(cu_q, cu_k if table is None else [0] * len(cu_q), strict=True))
        longest = max(room, default=0)

        if table is not None:
            if kv_lens is None:
                raise ArgumentError("page_table needs kv_lens, to tell how full the pages are")
            table = _integers("page_table", table, (batch, "pages"))
            longest = min(table.shape[1] * shapes.keys, MAX_LENGTH)
            room = [min(n, longest) for n in room] if packed else [longest]
        keys = room if kv_lens is None else _kv_lens(kv_lens, batch, room)
        if table is not None:
            table = _pages_in_use(table, keys, shapes.keys, pages)
        return cls(batch, queries, keys, longest, starts, table)

    def sequences(
        self, q_offset: Any, reach: tuple[int | None, int | None], users: list[str]
    ) -> Iterator[Sequence]:
        """A query sees from `reach[0]` keys before its position to `reach[1]` after. `users` are
        the options given that need positions."""
        offsets = self._q_offsets(q_offset, users)
        exact = bool({"alibi", "dilation"} & {*users})
        if exact and max(map(abs, offsets), default=0) > MAX_LENGTH:
            raise ArgumentError(f"with {users[-1]}, q_offset must be within 2**48 of zero")

        def describe(queries: int, keys: int, offset: int) -> tuple[Visibility, int]:
            low = -OPEN if reach[0] is None else offset - reach[0]
            high = OPEN if reach[1] is None else offset + reach[1]
            return Visibility(queries, keys, low, high).rows(range(queries)), offset * exact

        described = list(itertools.starmap(describe, _each(self.queries, self.keys, offsets)))
        if self.starts is not None:
            for b, (one, starts) in enumerate(zip(described, self.starts, strict=False)):
                yield Sequence(range(b, b + 1), *one, *starts)
            return
        start = 0
        for one, alike in itertools.groupby(described):
            count = len(list(alike)) if len(described) > 1 else self.batch
            yield Sequence(range(start, start + count), *one)
            start += count

    def _q_offsets(self, q_offset: Any, users: list[str]) -> list[int]:
        if q_offset is None:
            for queries, keys in _each(self.queries, self.keys) if users else ():
                if queries != keys:
                    raise ArgumentError(
                        f"{users[0]} attention with {queries} queries and {keys} keys needs "
                        "q_offset: 'top_left' as in PyTorch, 'bottom_right' as in FlashAttention, "
                        "or an integer"
                    )
            return [0]
        if isinstance(q_offset, str):
            if q_offset not in ("top_left", "bottom_right"):
                raise ArgumentError(
                    f"q_offset={shown(q_offset)} is not 'top_left', 'bottom_right' or a number"
                )
            ends = [keys - queries for queries, keys in _each(self.queries, self.keys)]
            return [0] if q_offset == "top_left" else ends
        if hasattr(q_offset, "tolist"):
            q_offset = _integers("q_offset", q_offset, (self.batch,) * q_offset.ndim).tolist()
        offsets = checks.integers("q_offset", q_offset)
        if isinstance(q_offset, tuple | list) and len(offsets) != self.batch:
            raise ArgumentError(f"q_offset has {len(offsets)} entries for {self.batch} sequences")
        return list(offsets)


def host_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, Handle):
        raise ArgumentTypeError(f"{name} shapes the graph, so it cannot be a handle: read() it")
    try:
        if getattr(value, "is_cuda", False):
            value = value.cpu()
        elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
            value = value.get()
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentTypeError(f"{name} must be an array or a list of numbers: {error}") from None


def _integers(name: str, value: Any, shape: tuple[int | str, ...]) -> np.ndarray:
    """A length given in words may be anything."""
    array = host_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentTypeError(f"{name} must hold integers of up to 64 bits, not {array.dtype}")
    if array.ndim == len(shape) == 1 and isinstance(shape[0], int) and len(array) != shape[0]:
        raise ArgumentError(f"{name} has {len(array)} entries for {shape[0]} sequences")
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != n
        for wanted, n in zip(shape, array.shape, strict=True)
    ):
        raise ArgumentError(f"{name} must have shape {shape}, not {array.shape}")
    return array


def _cu_seqlens(value: Any, shapes: Shapes, paged: bool) -> tuple[list[int], list[int]]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentTypeError(f"cu_seqlens must be the pair (cu_q, cu_k), not {shown(value)}")
    cu_q = _cumulative("cu_seqlens[0]", value[0], shapes.queries)
    if paged and value[1] is None:
        return cu_q, [b * MAX_LENGTH for b in range(len(cu_q))]
    cu_k = _cumulative("cu_seqlens[1]", value[1], MAX_LENGTH if paged else shapes.keys)
    if len(cu_q) != len(cu_k):
        counts = f"{len(cu_q) - 1} sequences of queries and {len(cu_k) - 1} of keys"
        raise ArgumentError(f"cu_seqlens has {counts}")
    return cu_q, cu_k


def _cumulative(name: str, value: Any, tokens: int) -> list[int]:
    array = _integers(name, value, ("sequences + 1",))
    if len(array) > _MOST_SEQUENCES:
        raise ArgumentError(
            f"{name} has {len(array):,} entries, and {_MOST_SEQUENCES:,} is the most"
        )
    ends: list[int] = array.tolist()
    if ends[:1] != [0]:
        raise ArgumentError(f"{name} must start with 0, not {ends[:1]}")
    for i, (before, after) in enumerate(itertools.pairwise(ends), start=1):
        if after < before:
            raise ArgumentError(f"{name} decreases from {before} to {after} at entry {i}")
    if ends[-1] > tokens:
        raise ArgumentError(f"{name} ends at {ends[-1]}, which overruns the {tokens} tokens")
    return ends


def _kv_lens(value: Any, batch: int, room: list[int]) -> list[int]:
    lengths: list[int] = _integers("kv_lens", value, (batch,)).tolist()
    for b, (length, most) in enumerate(_each(lengths, room)):
        if not 0 <= length <= most:
            raise ArgumentError(
                f"kv_lens[{b}] is {length}: it must be from 0 to {most}, the keys there"
            )
    return lengths


def _pages_in_use(table: np.ndarray, keys: list[int], page_size: int, pages: int) -> np.ndarray:
    counts = -(-np.array(keys, np.int64) // max(1, page_size))
    used = np.arange(counts.max(initial=0)) < counts[:, None]
    table = np.where(used, table[:, : used.shape[1]], 0)
    if (wrong := used & ((table < 0) | (table >= pages))).any():
        b, entry = np.argwhere(wrong)[0]
        raise ArgumentError(
            f"page_table[{b}, {entry}] is {table[b, entry]}, out of range for {pages} pages"
        )
    return table.astype(np.int64, copy=False)


_MOST_SEQUENCES = 1 << 24


def _differences(ends: list[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise(ends)]


def _each(*columns: list[int]) -> Iterator[tuple[int, ...]]:
    """`zip`, where a column of one entry stands for every sequence."""
    count = next((len(column) for column in columns if len(column) != 1), 1)
    return zip(*[column * count if len(column) == 1 else column for column in columns], strict=True)
