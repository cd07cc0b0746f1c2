"""The sequences of a call: where each lies, how long it is, and where its queries stand.

This reads `cu_seqlens`, `kv_lens`, `page_table` and `q_offset`, which decide what memory the
kernels touch. It copies whatever it keeps, and checks all sequences at once with NumPy.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from startile.codelets.options.shapes import Shaped, Shapes
from startile.kernels.tile import MAX_LENGTH, OPEN, SequenceRow, Visibility
from startile.runtime import ArgumentError, ArgumentTypeError, Handle
from startile.runtime.base import checks
from startile.runtime.base.checks import shown

PerSequence: TypeAlias = Any
"""An array with an integer for each sequence, or one `int` that holds for all of them."""

_MOST_SEQUENCES = 1 << 24


class Sequence(NamedTuple):
    """One sequence, or neighbours that are alike. Only packed ones start anywhere but at row 0."""

    batch: range
    visible: Visibility
    q_offset: int = 0
    query_start: int = 0
    key_start: int = 0


class Sequences:
    """All the sequences of a call. Iterating takes Python time for each one, and `table` does not.

    Packed queries after the last sequence count as one more sequence, which has no keys.
    """

    def __init__(
        self, columns: SequenceRow, lengths: "Lengths", page_table: np.ndarray | None = None
    ) -> None:
        self.columns, self._lengths = columns, lengths
        """Each field is a `PerSequence`."""
        self.page_table = page_table
        """As far as it is in use, with 0 in the entries that no query sees. None if it is late."""
        self.table: np.ndarray | None = None
        """The kernels' `sequences` operand. None if all are alike, and neither packed nor paged."""
        if page_table is not None or np.ndarray in map(type, columns):
            table = np.empty((len(columns), lengths.batch + bool(lengths.spare_queries)), np.int64)
            for destination, column in zip(table[:, : lengths.batch], columns, strict=True):
                destination[...] = column
            if lengths.spare_queries:
                query_end, key_end = lengths.ends
                table[:, -1] = query_end, lengths.spare_queries, key_end, 0, -OPEN, OPEN, 0, 0
            self.table = table.T

    def __iter__(self) -> Iterator[Sequence]:
        if self.table is None:
            return iter([_sequence(range(self._lengths.batch), self.columns)])
        return self.at(range(len(self.table)))

    def at(self, indices: Iterable[int]) -> Iterator[Sequence]:
        """The sequences in these rows of `table`. Neighbours that are alike are joined, unless
        they are packed."""
        assert self.table is not None
        last = None
        for i in indices:
            one = _sequence(range(i, i + 1), SequenceRow(*self.table[i].tolist()))
            if last and not self._lengths.is_packed and (last.batch.stop, last[1:]) == (i, one[1:]):
                one = one._replace(batch=range(last.batch.start, i + 1))
            elif last:
                yield last
            last = one
        if last:
            yield last

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequences) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> Hashable:
        if self.table is None:
            return self._lengths.batch, self.columns
        return self.table.tobytes("F"), self.page_table is not None and self.page_table.tobytes()

    @property
    def nbytes(self) -> int:
        """At most how much its arrays take. The columns exist apart from the table too."""
        table, pages = (0 if x is None else x.nbytes for x in (self.table, self.page_table))
        return 2 * table + pages


def _sequence(batch: range, row: SequenceRow) -> Sequence:
    visible = Visibility(row.queries, row.keys, row.low, row.high).rows(range(row.queries))
    return Sequence(batch, visible, row.q_offset, row.query_start, row.key_start)


@dataclass(slots=True)
class Lengths:
    """What `cu_seqlens`, `kv_lens` and `page_table` say, once they have been checked."""

    batch: int
    queries: PerSequence
    keys: PerSequence
    longest_queries: int
    longest_keys: int
    """Before `kv_lens` shortens them. A mask or a bias has this many columns."""
    is_packed: bool = False
    query_starts: PerSequence = 0
    key_starts: PerSequence = 0
    ends: tuple[int, int] = (0, 0)
    """The query and the key at which the last packed sequence ends."""
    spare_queries: int = 0
    """How many packed queries lie after the last sequence."""
    page_table: np.ndarray | None = None
    """As it was given."""
    pool: tuple[int, int] = (0, 0)
    """The number of pages, and of slots in each."""

    @classmethod
    def parse(
        cls,
        shapes: Shapes,
        packed: bool,
        pages: int,
        cu_seqlens: Any,
        kv_lens: Any,
        table: Any,
        late: Any = None,
        most_slots: int = MAX_LENGTH,
    ) -> "Lengths":
        """`late` is the call's `LateOperands`, if it has any."""
        if packed != (cu_seqlens is not None):
            raise ArgumentError("layout='thd' and cu_seqlens=(cu_q, cu_k) go together: give both")
        late_lengths, _, late_table = late or (None,) * 3
        is_paged = table is not None or late_table is not None
        if packed:
            found = cls._packed(shapes, cu_seqlens, is_paged)
        else:
            found = cls(shapes.batch, shapes.queries, shapes.keys, shapes.queries, shapes.keys)
        if late is not None:
            late.check(found.batch)
        if is_paged:
            if kv_lens is None and late_lengths is None:
                raise ArgumentError("page_table needs kv_lens, to tell how full the pages are")
            if table is not None:
                found.page_table = table = integer_array(
                    "page_table", table, (found.batch, "pages")
                )
            entries = cast(Shaped, late_table if table is None else table).shape[1]
            found.longest_keys = slots = min(entries * shapes.keys, most_slots)
            found.keys = np.minimum(found.keys, slots) if packed else slots
            found.pool = pages, shapes.keys
        if kv_lens is not None:
            found.keys = _kv_lens(kv_lens, found.batch, found.keys)
        return found

    @classmethod
    def _packed(cls, shapes: Shapes, cu_seqlens: Any, paged: bool) -> "Lengths":
        if not isinstance(cu_seqlens, tuple | list) or len(cu_seqlens) != 2:
            given = shown(cu_seqlens)
            raise ArgumentTypeError(f"cu_seqlens must be the pair (cu_q, cu_k), not {given}")
        cu_q, queries = cumulative("cu_seqlens[0]", cu_seqlens[0], shapes.queries)
        end, longest = int(cu_q[-1]), int(queries.max(initial=0))
        found = cls(len(queries), queries, MAX_LENGTH, longest, 0, True, cu_q[:-1])
        found.ends, found.spare_queries = (end, 0), shapes.queries - end
        if paged and cu_seqlens[1] is None:
            return found
        tokens = MAX_LENGTH if paged else shapes.keys
        if cu_seqlens[1] is cu_seqlens[0] and end <= tokens:
            cu_k, found.keys, found.longest_keys = cu_q, queries, longest
        else:
            cu_k, found.keys = cumulative("cu_seqlens[1]", cu_seqlens[1], tokens)
            found.longest_keys = int(found.keys.max(initial=0))
        if len(cu_q) != len(cu_k):
            counts = f"{len(cu_q) - 1} sequences of queries and {len(cu_k) - 1} of keys"
            raise ArgumentError(f"cu_seqlens has {counts}")
        if not paged:
            found.key_starts, found.ends = cu_k[:-1], (end, int(cu_k[-1]))
        return found

    def sequences(
        self, q_offset: Any, reach: tuple[int | None, int | None], users: list[str]
    ) -> Sequences:
        """A query sees from `reach[0]` keys before its position to `reach[1]` after. `users` are
        the options given that need positions."""
        offsets = self.q_offsets(q_offset, users)
        is_exact = bool({*users} - {"causal", "window"})
        if is_exact and np.any(abs(offsets) > MAX_LENGTH):
            raise ArgumentError(f"with {users[-1]}, q_offset must be within 2**48 of zero")
        low = -OPEN if reach[0] is None else _clipped_sum(offsets, -reach[0])
        high = OPEN if reach[1] is None else _clipped_sum(offsets, reach[1])
        lengths = self.query_starts, self.queries, self.key_starts, self.keys
        columns = SequenceRow(*lengths, low, high, offsets if is_exact else 0)
        if self.page_table is None:
            return Sequences(columns, self)
        return Sequences(columns, self, _pages_in_use(self.page_table, columns, *self.pool))

    def unbounded(self) -> Sequences:
        """The sequences, with every key visible and no page table."""
        lengths = self.query_starts, self.queries, self.key_starts, self.keys
        return Sequences(SequenceRow(*lengths, -OPEN, OPEN, 0), self)

    def q_offsets(self, q_offset: Any, users: list[str]) -> PerSequence:
        """An array of them is of int64 if all are within OPEN / 2, and else of Python integers."""
        if q_offset is None:
            if users and self.queries is not self.keys:
                self._refuse_unequal(users[0])
            return 0
        if isinstance(q_offset, str):
            if q_offset not in ("top_left", "bottom_right"):
                raise ArgumentError(
                    f"q_offset={shown(q_offset)} is not 'top_left', 'bottom_right' or a number"
                )
            return 0 if q_offset == "top_left" else self.keys - self.queries
        if hasattr(q_offset, "tolist"):
            q_offset = integer_array("q_offset", q_offset, (self.batch,) * q_offset.ndim).tolist()
        offsets = checks.integers("q_offset", q_offset)
        if isinstance(q_offset, tuple | list) and len(offsets) != self.batch:
            raise ArgumentError(f"q_offset has {len(offsets)} entries for {self.batch} sequences")
        least, most = min(offsets, default=0), max(offsets, default=0)
        if least == most:
            return most
        return np.array(offsets, np.int64 if max(-least, most) <= OPEN // 2 else object)

    def _refuse_unequal(self, option: str) -> None:
        unequal = self.queries != self.keys
        if unequal is not False and np.any(unequal):
            queries, keys = (_entry(x, np.argmax(unequal)) for x in (self.queries, self.keys))
            raise ArgumentError(
                f"{option} attention with {queries} queries and {keys} keys needs q_offset: "
                "'top_left' as in PyTorch, 'bottom_right' as in FlashAttention, or an integer"
            )


def host_array(name: str, value: Any) -> np.ndarray:
    """An option's value as a NumPy array, fetched from a GPU if it is there."""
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


def integer_array(name: str, value: Any, shape: tuple[int | str, ...]) -> np.ndarray:
    """Check that `value` is an integer array of this shape. An axis named by a string may have any
    length."""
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


def cumulative(name: str, value: Any, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The cumulative lengths as int64, and the lengths themselves."""
    array = integer_array(name, value, ("sequences + 1",))
    if len(array) > _MOST_SEQUENCES:
        raise ArgumentError(
            f"{name} has {len(array):,} entries, and {_MOST_SEQUENCES:,} is the most"
        )
    ends = array.copy()
    if not len(ends) or ends[0]:
        raise ArgumentError(f"{name} must start with 0, not {ends[:1].tolist()}")
    if np.count_nonzero(decreases := ends[1:] < ends[:-1]):
        i = decreases.argmax() + 1
        raise ArgumentError(f"{name} decreases from {ends[i - 1]} to {ends[i]} at entry {i}")
    if int(ends[-1]) > tokens:
        raise ArgumentError(f"{name} ends at {ends[-1]}, which overruns the {tokens} tokens")
    ends = ends.astype(np.int64, copy=False)
    return ends, ends[1:] - ends[:-1]


def _kv_lens(value: Any, batch: int, stored: PerSequence) -> PerSequence:
    """`stored` is how many keys each sequence has space for."""
    given = integer_array("kv_lens", value, (batch,))
    lengths = given.astype(np.int64)  # An unsigned one that wraps round becomes negative.
    if np.count_nonzero(wrong := (lengths < 0) | (lengths > stored)):
        b = wrong.argmax()
        raise ArgumentError(
            f"kv_lens[{b}] is {given[b]}: it must be from 0 to {_entry(stored, b)}, the keys there"
        )
    return int(lengths[0]) if batch and not np.count_nonzero(lengths != lengths[0]) else lengths


def _pages_in_use(table: np.ndarray, rows: SequenceRow, pages: int, page_size: int) -> np.ndarray:
    """A copy of the table, as wide as its longest sequence needs, with 0 in unused entries."""
    used = entries_in_use(rows, page_size)
    given = table[:, : used.shape[1]]
    table = np.where(used, given.astype(np.int64, copy=False), 0)
    if np.count_nonzero(wrong := used & ((table < 0) | (table >= pages))):
        b, entry = np.argwhere(wrong)[0]
        raise ArgumentError(
            f"page_table[{b}, {entry}] is {given[b, entry]}, out of range for {pages} pages"
        )
    return table


def entries_in_use(rows: SequenceRow, page_size: int) -> np.ndarray:
    """Which entries of a page table lie from the first key that some query sees to the last, as
    (sequences or 1, entries). It has as many entries as the longest sequence."""
    start = np.reshape(np.maximum(rows.low, 0), (-1, 1))
    stop = np.reshape(np.minimum(rows.queries + rows.high, rows.keys), (-1, 1))
    stop = stop * ((start < stop) & (np.reshape(rows.queries, (-1, 1)) > 0))
    first_slots = np.arange(0, np.max(rows.keys, initial=0), max(1, page_size))
    in_use: np.ndarray = (first_slots < stop) & (first_slots > start - page_size)
    return in_use


def _clipped_sum(offsets: PerSequence, reach: int) -> PerSequence:
    """offsets + reach, within OPEN of zero, however large either is."""
    if isinstance(offsets, int):
        return max(-OPEN, min(offsets + reach, OPEN))
    if offsets.dtype != object and abs(reach) <= OPEN // 2:
        return offsets + reach
    return np.clip(offsets.astype(object) + reach, -OPEN, OPEN).astype(np.int64)


def _entry(numbers: PerSequence, index: Any) -> int:
    return int(numbers[index] if np.ndim(numbers) else numbers)
