"""A tile of attention by the plain formulas, in NumPy: for simulators, and for checking them.

`rows` picks queries, with an index for each (batch, head, place) and a last axis of one. None is
all of them in order. Optional operands are lists of one array or none, as codelets get them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.kernels import scoring
from startile.kernels.expressions.evaluation import Evaluator
from startile.kernels.expressions.program import Program, invalid_program
from startile.kernels.expressions.sparsity import FULL, PARTIAL, BlockSize
from startile.kernels.scoring import DRAWS, Scoring
from startile.kernels.storage import decoded
from startile.kernels.tile import Origin, Paging, Visibility, record_of, state_dtype

Rows = np.ndarray | None
Optional = list[np.ndarray]

_WORD = 0xFFFFFFFF


class Mods(NamedTuple):
    """A task's program, with the operands that only it reads."""

    program: Program
    captured: Sequence[np.ndarray]
    blocks: Optional


class DenseTile:
    def __init__(self, args: Mapping[str, Any], mods: Mods | None = None) -> None:
        self._args, self._mods = args, mods
        self.visible: Visibility = record_of(Visibility, args)
        self.scoring: Scoring = record_of(Scoring, args)
        self._origin: Origin = record_of(Origin, args)
        self._paging: Paging = record_of(Paging, args)
        self._keys = np.arange(self.visible.keys)

    def keys(self, x: np.ndarray, table: Optional, like: np.ndarray) -> np.ndarray:
        """K or V as (batch, heads, keys, size), out of its pages. It gets the size of `like`, and
        the dtype in which that is summed."""
        if table:
            slots = self._paging.first_slot + self._origin.step * self._keys
            entries, slots = np.divmod(slots, x.shape[2])
            pages = table[0][:, entries] - self._paging.first_page
            if pages.size and not 0 <= pages.min() <= pages.max() < len(x):
                raise IndexError("the page table names a page out of range")
            x = x[pages, :, slots].transpose(0, 2, 1, 3)
        return decoded(x, like.shape[3]).astype(state_dtype(like.dtype), copy=False)

    def seen(self, rows: Rows = None) -> np.ndarray | None:
        """Which keys each row sees. None if all do."""
        visible = self.visible
        if visible.pairs == visible.queries * visible.keys:
            return None
        start, stop = visible.span(self._indices(rows), np)
        is_seen: np.ndarray = (start <= self._keys) & (self._keys < stop)
        return is_seen

    def scores(
        self, products: np.ndarray, rows: Rows, mask: Optional, bias: Optional
    ) -> np.ndarray:
        """From q . k, which is used up. Outside `seen` they are as if it were seen."""
        scores = np.multiply(products, self.scoring.scale, out=products)
        is_kept = picked(mask[0], rows) if mask else None
        if bias:
            term = picked(bias[0], rows).astype(scores.dtype)
            is_kept = (term != -np.inf) if is_kept is None else (term != -np.inf) & is_kept
        if self._mods is not None:
            scores, is_kept = self._modified(self._mods, scores, rows, is_kept)
        scores = scores + term if bias else scores
        return scores if is_kept is None else np.where(is_kept, scores, -np.inf)

    def _modified(
        self, mods: Mods, scores: np.ndarray, rows: Rows, is_kept: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The scores and the kept keys after a program. Raises if it fails where a key is seen."""
        origin, (program, captured, blocks) = self._origin, mods
        batch, head = np.ogrid[: scores.shape[0], : scores.shape[1], :1, :1][:2]
        batch, head = origin.batch + batch, origin.head + head
        query = scoring.query_index(origin, self._indices(rows))
        key, seen = scoring.key_index(origin, self._keys), self.seen(rows)
        results = Evaluator(program, self._args, captured, scores.dtype).run(
            program.outputs.values(),
            score=scores, batch=batch, head=head, query=query + origin.q_offset, key=key,
        )  # fmt: skip
        found, states = dict(zip(program.outputs, results, strict=True)), np.uint8(PARTIAL)
        if blocks:
            size = record_of(BlockSize, self._args)
            places = batch, head, query // size.block_queries, key // size.block_keys
            states = blocks[0][*map(np.minimum, places, np.subtract(blocks[0].shape, 1))]

        def check(name: str, where: Any) -> None:
            for condition in (seen, is_kept):
                where = where if condition is None else where & condition
            if name + "_is_valid" in found and np.any(where & ~found[name + "_is_valid"]):
                raise invalid_program(name + "_mod")

        if "mask" in found:
            check("mask", states == PARTIAL)
            by_mask = (states == FULL) | ((states == PARTIAL) & found["mask"])
            is_kept = by_mask if is_kept is None else is_kept & by_mask
        check("score", True)
        return np.broadcast_to(found.get("score", scores), scores.shape), is_kept

    def dropped(self, weights: np.ndarray, rows: Rows, seed: Optional) -> np.ndarray:
        if not seed:
            return weights

        def words(x: Any) -> np.ndarray:
            return np.asarray(np.asarray(x) & _WORD, np.uint64)

        origin, dropout = self._origin, self.scoring.dropout
        batch, head = np.ogrid[: weights.shape[0], : weights.shape[1], :1, :1][:2]
        query = scoring.query_index(origin, self._indices(rows))
        halves = words(seed[0]), words(seed[0] >> 32)
        stream = scoring.stream(
            halves, *map(words, (origin.batch + batch, origin.head + head, query))
        )
        keys = words(scoring.key_index(origin, self._keys))
        is_kept = scoring.keeps(stream, keys, int(dropout * DRAWS))
        return np.asarray(weights * is_kept / (1 - dropout), weights.dtype)

    def _indices(self, rows: Rows) -> np.ndarray:
        return np.arange(self.visible.queries)[:, None] if rows is None else rows


def widened(x: np.ndarray) -> np.ndarray:
    return x.astype(state_dtype(x.dtype), copy=False)


def picked(x: np.ndarray, rows: Rows) -> np.ndarray:
    """Of anything that broadcasts to (batch, heads, queries, columns)."""
    return x if rows is None or x.shape[2] == 1 else np.take_along_axis(x, rows, axis=2)


def by_key_head(x: np.ndarray, kv_heads: int) -> np.ndarray:
    """The rows of the heads that share a key head, one after another."""
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, kv_heads, heads // kv_heads * rows, columns)


def is_hidden(weights: np.ndarray) -> np.ndarray:
    hidden: np.ndarray = (weights == 0) & np.signbit(weights)
    return hidden


def spoiled(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Which of weights @ values take in something that is not finite, and not hidden."""
    takes = (~is_hidden(weights)).astype(np.float32) @ (~np.isfinite(values)).astype(np.float32)
    found: np.ndarray = (takes > 0) | ~np.isfinite(weights).all(-1, keepdims=True)
    return found
