"""Reading the pages that sequences share once for them all (cascade attention: Ye et al., 2024).

Forks make a tree of runs of pages. Each depth of that tree is a *level*: one call, in which the
queries of all the sequences that share a run stand together, as if they were one sequence's. A last
call takes what each sequence has of its own, and `merge_attention` joins the results.

A shared run lies before all its queries and within their windows, so it needs no positions.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from startile._cache.attending import Request, attend_over, table_of
from startile._cache.store import Store
from startile._io.arrays import Data, as_input, as_kind_of, new_like, on_runtime
from startile._ops.merge import Merge
from startile._ops.registered import RegisteredArrays
from startile.codelets.copying import submit_copies
from startile.kernels.tile import state_dtype
from startile.runtime import Handle

WORTH_SHARING_BYTES = 8 << 20
"""A run is shared if that spares reading this much, which takes about as long as one more call."""

_POSITIONAL = frozenset({"causal", "window", "sinks", "layout", "cu_seqlens"})
"""The options that a level leaves to the last call."""
_SHAREABLE = _POSITIONAL | {"scale", "softcap", "tile", "fuse", "on", "precision", "runtime"}


class Run(NamedTuple):
    members: range
    """The sequences that share it, by their places in `Tree.order`."""
    entries: range
    """Where it lies in their page tables."""


class Tree(NamedTuple):
    order: list[int]
    """The request's sequences, with those that share a run side by side."""
    levels: list[list[Run]]


def shared_tree(store: Store, request: Request) -> Tree | None:
    """None if the request has nothing to share, or has an option that differs between sequences."""
    sequences, size, page_bytes = (
        request.sequences,
        store.pages.page_size,
        store.settings.page_bytes,
    )
    if sum([sequence.stop for sequence in sequences[1:]]) * page_bytes < WORTH_SHARING_BYTES:
        return None
    if request.out is not None or not _SHAREABLE.issuperset(request.options):
        return None
    families = defaultdict(list)
    for n, sequence in enumerate(sequences):
        families[sequence.family if request.counts[n] else -1 - n].append(n)
    left, tree = request.options.get("window", (None,))[0], Tree([], [])
    for members in families.values():
        longest = max([sequences[n].length for n in members])
        first = 0 if left is None else max(0, -(-(longest - 1 - left) // size))
        stops = {n: max(0, sequences[n].length - request.counts[n]) // size for n in members}
        rows = {n: sequences[n].table[first : stops[n]] for n in members}
        members.sort(key=lambda n: rows[n].tobytes())
        ends = [first + _common(rows[a], rows[b]) for a, b in itertools.pairwise(members)]
        for depth, (together, entries) in _runs(ends, first, WORTH_SHARING_BYTES / page_bytes):
            places = range(len(tree.order) + together.start, len(tree.order) + together.stop)
            tree.levels.extend([[]] if depth == len(tree.levels) else [])
            tree.levels[depth].append(Run(places, entries))
        tree.order.extend(members)
    return tree if tree.levels else None


def _common(one: np.ndarray, other: np.ndarray) -> int:
    """How many entries two tables have in common at their start."""
    length = min(len(one), len(other))
    return int(np.argmin(np.append(one[:length] == other[:length], False)))


def _runs(ends: list[int], first: int, least_spared: float) -> Iterator[tuple[int, Run]]:
    """The runs of one family with their depths, from left to right. Neighbours `n` and `n + 1` have
    the same pages up to the entry `ends[n]`."""
    pending = [(range(len(ends) + 1), first, 0)]
    while pending:
        members, start, depth = pending.pop()
        if len(members) < 2:
            continue
        stop = min(ends[members.start : members.stop - 1])
        if (len(members) - 1) * (stop - start) >= least_spared:
            yield depth, Run(members, range(start, stop))
            start, depth = stop, depth + 1
        edges = [members.start, *(n for n in members[1:] if ends[n - 1] == stop), members.stop]
        pending += [(range(*pair), start, depth) for pair in itertools.pairwise(edges)][::-1]


def attend_by_levels(store: Store, request: Request, tree: Tree) -> Any:
    wants_lse, runtime = request.wants_lse, store.runtime
    q = on_runtime(runtime, as_input("q", request.q))
    out = new_like(q, (*q.shape[:-1], store.values.size), q.dtype)
    lse = new_like(q, (*q.shape[:-1], 1), state_dtype(q.dtype))
    with RegisteredArrays(runtime) as registered:
        given: list[Any] = [q, out, lse]
        if not isinstance(q, np.ndarray):
            given = [registered.handle("q", q), *(registered.result("out", x) for x in (out, lse))]
        _Cascade(store, request, tree).attend(*given)
        registered.wait_for(given[1:])
    result = as_kind_of(request.q, out)
    return (result, as_kind_of(request.q, lse)[..., 0]) if wants_lse else result


class _Cascade:
    """It works on arrays or on handles. The queries are laid end to end in the tree's order, and
    widened, so that only the merged result is rounded."""

    def __init__(self, store: Store, request: Request, tree: Tree) -> None:
        self._store, self._request, self._tree = store, request, tree
        self._sequences = [request.sequences[n] for n in tree.order]
        self._ends = [0, *itertools.accumulate([request.counts[n] for n in tree.order])]

    def attend(self, q: Any, out: Any, lse: Any) -> None:
        heads = q.shape[-2 if self._request.options.get("layout", "bhld") != "bhld" else -3]
        kv_heads, tokens, size = self._store.settings.kv_heads, self._ends[-1], q.shape[-1]
        group, wide = heads // kv_heads, state_dtype(q.dtype)
        rows: Any = new_like(q, (tokens, heads, size), wide)
        self._copy(self._by_sequence(q, rows))
        # In a level, the heads of a group count as more queries, which fills the kernel's lanes.
        folded: Any = new_like(q, (tokens, group, kv_heads, size), wide)
        self._copy([(rows.reshape(tokens, kv_heads, group, size), folded.transpose(0, 2, 1, 3))])

        # Each part's out and lse become (kv_heads, group, tokens, ...), where merging is quickest.
        parts = [
            [_regrouped(x, (tokens, kv_heads, group), (1, 2, 0)) for x in part]
            for part in self._own_parts(rows)
        ]
        for level in self._tree.levels:
            part = self._level(folded.reshape(tokens * group, kv_heads, size), level, group)
            parts.append([_regrouped(x, (tokens, group, kv_heads), (2, 1, 0)) for x in part])
        merged = Merge(parts, self._store.runtime).forward()
        for result, ours in zip((out, lse), merged, strict=True):
            by_token = ours.reshape(heads, tokens, result.shape[-1]).transpose(1, 0, 2)
            self._copy([pair[::-1] for pair in self._by_sequence(result, by_token)])

    def _own_parts(self, rows: Any) -> Iterator[Any]:
        """The results over what each sequence has after its runs, and with a window before."""
        size, count = self._store.pages.page_size, len(self._sequences)
        starts, stops = [0] * count, [0] * count
        for depth, level in enumerate(self._tree.levels):
            for members, entries in level:
                for n in members:
                    starts[n], stops[n] = starts[n] if depth else entries.start, entries.stop
        options = self._request.options | {"q_offset": "bottom_right"}
        pairs = [*zip(self._sequences, stops, strict=True)]
        tables = [x.table[stop : x.stop] for x, stop in pairs]
        yield self._call(rows, self._ends, tables, [x.length - n * size for x, n in pairs], options)
        if any(starts):
            counts = np.diff(self._ends).tolist()
            offsets = [x.length - n for x, n in zip(self._sequences, counts, strict=True)]
            tables = [x.table[:start] for x, start in zip(self._sequences, starts, strict=True)]
            options |= {"q_offset": offsets, "sinks": None}
            yield self._call(rows, self._ends, tables, [n * size for n in starts], options)

    def _level(self, folded: Any, runs: list[Run], group: int) -> Any:
        """The queries between two runs count as a sequence with no keys."""
        ends, tables = [0], list[np.ndarray]()
        for members, entries in runs:
            pages = self._sequences[members.start].table[entries.start : entries.stop]
            if (start := group * self._ends[members.start]) > ends[-1]:
                ends, tables = [*ends, start], [*tables, pages[:0]]
            ends, tables = [*ends, group * self._ends[members.stop]], [*tables, pages]
        lengths = [len(pages) * self._store.pages.page_size for pages in tables]
        options = {x: y for x, y in self._request.options.items() if x not in _POSITIONAL}
        return self._call(folded, ends, tables, lengths, options)

    def _call(
        self, q: Any, ends: list[int], rows: list[Any], lengths: list[int], options: dict[str, Any]
    ) -> Any:
        table = table_of(rows, max(1, *map(len, rows)))
        where = {"cu_seqlens": (ends, None), "page_table": table, "kv_lens": lengths}
        request = self._request._replace(q=q, wants_lse=True)
        return attend_over(self._store, request, options | where | {"layout": "thd"})

    def _by_sequence(self, theirs: Any, ours: Any) -> list[tuple[Any, Any]]:
        """Each sequence's rows in an array laid out like the user's q, and in one of ours."""
        layout, pairs = self._request.options.get("layout", "bhld"), []
        starts = [0, *itertools.accumulate(self._request.counts)]
        for place, n in enumerate(self._tree.order):
            rows = theirs[starts[n] : starts[n + 1]] if layout == "thd" else theirs[n]
            rows = rows.transpose(1, 0, 2) if layout == "bhld" else rows
            pairs.append((rows, ours[self._ends[place] : self._ends[place + 1]]))
        return pairs

    def _copy(self, pairs: Sequence[tuple[Data, Any]]) -> None:
        if isinstance(pairs[0][0], Handle):
            submit_copies(self._store.runtime.submit, pairs)  # type: ignore[arg-type]
        else:
            for source, destination in pairs:
                destination[...] = source


def _regrouped(x: Any, lengths: tuple[int, int, int], order: tuple[int, int, int]) -> Any:
    """A view in which the first two axes are reshaped to three, and those put in a new order."""
    return x.reshape(*lengths, *x.shape[2:]).transpose(*order, *range(3, x.ndim + 1))
