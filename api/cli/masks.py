"""Lining up `--mask`, `--bias` and `--padding-mask` with the axes of the scores.

Masks and biases broadcast from the right, as in NumPy. Files often have a batch axis first instead,
so a shape that fits both readings is refused until the user names its axes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from startile import ArgumentError
from startile.codelets.options.sequences import Lengths
from startile.codelets.options.shapes import Shapes

_AXES = {"b": "batch", "h": "heads", "q": "queries", "k": "keys"}


class Scores:
    """The shape of a call's scores: (batch, heads, queries, keys), whatever its layout."""

    def __init__(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, options: Mapping[str, Any]
    ) -> None:
        layout, table = options["layout"], options["page_table"]
        shapes = Shapes.parse(q, k, v, layout, paged=table is not None)
        lengths = Lengths.parse(
            shapes, layout == "thd", len(k), options["cu_seqlens"], options["kv_lens"], table
        )
        sizes = lengths.batch, shapes.heads, lengths.longest_queries, lengths.longest_keys
        self._sizes = dict(zip(_AXES, sizes, strict=True))
        self._valid_keys = np.atleast_1d(lengths.keys)
        self._stores_padding = layout != "thd" and table is None
        self._batch = "h" if layout == "bhld" and q.ndim == 3 else "b"
        """The axis that a file's batch axis stands for. A q of (batch, length, size) has its
        sequences where the heads would be."""

    def align(self, option: str, array: np.ndarray | None, axes: str | None) -> np.ndarray | None:
        """A view of a mask or a bias that broadcasts to the scores. `axes` names its axes."""
        if array is None:
            return None
        if axes is None:
            self._refuse_batch_first(option, array.shape)
            axes = "bhqk"[max(0, 4 - array.ndim) :]
        elif len(axes) != array.ndim or len({*axes} & {*_AXES}) != array.ndim:
            raise ArgumentError(
                f"{option}-axes is {axes!r}, and {option} is {array.shape}: "
                "give a different one of the letters b, h, q and k for each axis, such as qk"
            )
        if not self._fits(array.shape, axes):
            raise ArgumentError(self._mismatch(option, array.shape, axes))
        return _expanded(array, axes)

    def align_padding(self, padding: np.ndarray | None) -> np.ndarray | None:
        """A (batch, keys) padding mask as a boolean mask that broadcasts to the scores."""
        if padding is None:
            return None
        if padding.dtype.kind not in "biu":
            raise ArgumentError(
                f"--padding-mask must hold booleans or integers, not {padding.dtype}: "
                "cast ones and zeros, or give numbers that are to be added as --bias"
            )
        rows, columns = self._sizes[self._batch], self._sizes["k"]
        least = int(self._valid_keys.max(initial=0))
        shape = (1, *padding.shape) if padding.ndim == 1 else padding.shape
        if len(shape) != 2 or shape[0] not in (rows, self._sizes["b"]):
            raise ArgumentError(
                f"--padding-mask is {padding.shape}, and must be (batch, keys) = {rows, columns}"
            )
        if not least <= shape[1] <= columns:
            wanted = columns if least == columns else f"from {least} to {columns}"
            raise ArgumentError(
                f"--padding-mask is {padding.shape}, and must have {wanted} columns"
            )
        if (other := padding[(padding != 0) & (padding != 1)]).size:
            raise ArgumentError(f"--padding-mask must hold only 0 and 1, and it has {other[0]}")
        keep = np.zeros((shape[0], columns), bool)
        keep[:, : shape[1]] = padding
        if not self._stores_padding:
            self._refuse_keys_past_the_end(keep)
        return _expanded(keep, f"{self._batch}k")

    def _refuse_batch_first(self, option: str, shape: tuple[int, ...]) -> None:
        """Refuse a shape whose first axis may be the batch, if broadcasting would misread that."""
        if len(shape) not in (2, 3):
            return
        broadcast = "bhqk"[-len(shape) :]
        batch_first = self._batch + broadcast[1:]
        if shape[0] == 1 or batch_first == broadcast or not self._fits(shape, batch_first):
            return
        meaning = _words(f"b{broadcast[1:]}")
        is_padding = option == "--mask" and len(shape) == 2
        fix = "give it as --padding-mask" if is_padding else f"add {option}-axes {batch_first}"
        if self._fits(shape, broadcast):
            raise ArgumentError(
                f"{option} is {shape}, which could be {meaning} or {_words(broadcast)}: "
                f"{fix} for the first, or add {option}-axes {broadcast} for the second"
            )
        raise ArgumentError(f"{self._mismatch(option, shape, broadcast)}: for {meaning}, {fix}")

    def _fits(self, shape: tuple[int, ...], axes: str) -> bool:
        pairs = zip(shape, axes, strict=False)
        return len(shape) == len(axes) and all(n in (1, self._sizes[axis]) for n, axis in pairs)

    def _mismatch(self, option: str, shape: tuple[int, ...], axes: str) -> str:
        sizes = tuple(self._sizes[axis] for axis in axes)
        return f"{option} is {shape}, which does not broadcast to {_words(axes)} = {sizes}"

    def _refuse_keys_past_the_end(self, keep: np.ndarray) -> None:
        """Refuse a padding mask that keeps a key beyond a sequence's length. A tokenizer that pads
        on the left gives such a mask, which hides real keys once the padding has been dropped."""
        past = keep & (np.arange(keep.shape[1]) >= self._valid_keys[:, None])
        if past.any():
            row, key = np.argwhere(past)[0]
            raise ArgumentError(
                f"--padding-mask keeps key {key} of sequence {row}, which is past its end. Packed "
                "and paged keys count from each sequence's start: if they include no padding, "
                "leave this option out"
            )


def combine(
    mask: np.ndarray | None, bias: np.ndarray | None, padding: np.ndarray | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Add a padding mask to a call, and return its mask and bias. If the call lacks one of those,
    the padding takes its place, since joining it to a mask copies the mask for each sequence."""
    if padding is None:
        return mask, bias
    if mask is None:
        return padding, bias
    if bias is None:
        return mask, np.where(padding, np.float32(0), np.float32(-np.inf))
    return np.where(padding, mask, np.zeros((), mask.dtype)), bias


def _expanded(array: np.ndarray, axes: str) -> np.ndarray:
    """A view with all four axes in order, of an array that has `axes`."""
    order = axes + "".join(axis for axis in _AXES if axis not in axes)
    padded = np.expand_dims(array, tuple(range(array.ndim, len(_AXES))))
    return padded.transpose([order.index(axis) for axis in _AXES])


def _words(axes: str) -> str:
    return f"({', '.join(_AXES[axis] for axis in axes)})"
