"""A key/value cache that the user keeps in two tensors, as FlashAttention describes one, and the
rotary embedding of its new tokens.

Every place is checked on the host before anything is written, since an index that is negative
would wrap round to another sequence's tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from startile.codelets.options.sequences import integer_array
from startile.runtime import ArgumentError, ArgumentTypeError
from startile.runtime.base import checks


class TensorCache:
    """Both forms are taken as a pool of pages. Without a table, each row is one long page."""

    def __init__(
        self,
        k: Tensor,
        v: Tensor,
        batch: int,
        new: int,
        lengths: Any,
        rows: Any,
        left: Any,
        table: Any,
    ) -> None:
        """Each of so many sequences is to get `new` tokens. The last four are FlashAttention's
        `cache_seqlens`, `cache_batch_idx`, `cache_leftpad` and `block_table`."""
        self._k, self._v, self._new, self._is_dense = k, v, new, table is None and rows is None
        if table is not None and rows is not None:
            raise ArgumentError("block_table and cache_batch_idx cannot be given together")
        if table is not None:
            self._table = integer_array("block_table", table, (batch, "pages"))
        elif rows is not None:
            self._table = _within("cache_batch_idx", rows, batch, len(k) - 1)[:, None]
        elif len(k) >= batch:
            self._table = np.arange(batch)[:, None]
        else:
            raise ArgumentError(f"q has {batch} sequences, and the cache only {len(k)}")
        slots = self._table.shape[1] * k.shape[1]
        if lengths is None or np.ndim(lengths) == 0:
            lengths = [
                slots if lengths is None else checks.integer("cache_seqlens", lengths)
            ] * batch
        self.lengths = _within("cache_seqlens", lengths, batch, slots - new)
        """Before the new tokens."""
        self._left = None if left is None else _within("cache_leftpad", left, batch, slots)

    @contextmanager
    def appending(self, k: Tensor | None, v: Tensor | None) -> Iterator[None]:
        """Write the new tokens, and take them back if the block raises."""
        pairs = [] if k is None or v is None else [(k, self._k), (v, self._v)]
        for name, (x, cache) in zip("kv", pairs, strict=False):
            if x.shape != (wanted := (len(self.lengths), self._new, *cache.shape[2:])):
                raise ArgumentError(f"{name} is {tuple(x.shape)}, and must be {wanted}")
            if x.dtype != cache.dtype:
                raise ArgumentTypeError(f"{name} is {x.dtype}, and its cache is {cache.dtype}")
        where = self._new_places() if pairs else ()
        before = [(cache[where], cache) for _, cache in pairs]
        try:
            for x, cache in pairs:
                cache[where] = x
            yield
        except BaseException:
            for x, cache in before:
                cache[where] = x
            raise

    def operands(self, splits: Any, queries: int) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """k, v and the options with which `attention` reads the cache, in layout "blhd"."""
        lengths = self.lengths + self._new
        options: dict[str, Any] = {"kv_lens": lengths}
        if checks.integer("num_splits", splits) > 0:
            options["tile"] = max(1, queries), max(1, -(-int(lengths.max(initial=0)) // splits))
        if self._left is not None:
            slots = np.arange(self._table.shape[1] * self._k.shape[1])
            options["mask"] = slots >= self._left[:, None, None, None]
        if self._is_dense:
            return self._k[: len(lengths)], self._v[: len(lengths)], options
        return (
            self._k.transpose(1, 2),
            self._v.transpose(1, 2),
            options | {"page_table": self._table},
        )

    def _new_places(self) -> tuple[Tensor, ...]:
        """The page and the slot of each new token."""
        positions = self.lengths[:, None] + np.arange(self._new)
        entries, slots = np.divmod(positions, max(1, self._k.shape[1]))
        pages = np.take_along_axis(self._table, entries, 1).astype(np.int64)
        if (wrong := (pages < 0) | (pages >= len(self._k))).any():
            raise ArgumentError(
                f"block_table has {pages[wrong][0]} for a new token, out of range for "
                f"{len(self._k)} pages"
            )
        return tuple(torch.from_numpy(x).to(self._k.device) for x in (pages, slots))


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    is_interleaved: bool

    def __call__(self, x: Tensor, starts: np.ndarray, advances: bool) -> Tensor:
        """Rotate (batch, tokens, heads, size), in float32 or wider. Each sequence's tokens stand
        from its start on if it `advances`, and otherwise all at its start."""
        shape, positions = tuple(self.cos.shape), starts[:, None] + advances * np.arange(x.shape[1])
        last = positions.max(initial=-1)
        if (
            len(shape) != 2
            or self.sin.shape != shape
            or 2 * shape[1] > x.shape[3]
            or last >= shape[0]
        ):
            raise ArgumentError(
                f"rotary_cos is {shape} and rotary_sin is {tuple(self.sin.shape)}, and both must "
                f"be (over {last} positions, up to {x.shape[3] // 2} pairs)"
            )
        index, width = torch.from_numpy(positions[..., None]).to(self.cos.device), 2 * shape[1]
        wide = torch.promote_types(x.dtype, torch.float32)
        cos, sin = self.cos[index].to(wide), self.sin[index].to(wide)
        halves = (
            np.s_[0:width:2, 1:width:2]
            if self.is_interleaved
            else np.s_[: shape[1], shape[1] : width]
        )
        first, second = (x[..., half] for half in halves)
        rotated = x.clone()
        rotated[..., halves[0]] = first * cos - second * sin
        rotated[..., halves[1]] = first * sin + second * cos
        return rotated


def _within(name: str, value: Any, batch: int, most: int) -> np.ndarray:
    numbers = integer_array(name, value, (batch,)).astype(np.int64)
    if (wrong := (numbers < 0) | (numbers > most)).any():
        b = wrong.argmax()
        raise ArgumentError(f"{name}[{b}] is {numbers[b]}, but the cache has room for 0 to {most}")
    return numbers
