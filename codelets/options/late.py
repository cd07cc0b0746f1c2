"""*Late* lengths, offsets and page tables, which are read only when the call's tasks run.

Only their shapes and dtypes can be checked here. The call is planned as if every sequence were as
long as it can be and saw all its keys. A `bounds` task then tells the others what each one sees.
"""

from typing import Any, NamedTuple

import numpy as np

from startile.codelets.options.sequences import Lengths, Sequences
from startile.codelets.options.shapes import Shaped
from startile.kernels.tile import MAX_LENGTH, OPEN, Band
from startile.runtime import ArgumentError, ArgumentTypeError, UnsupportedError

LATE_OPERANDS = {"kv_lens": "lengths", "q_offset": "offsets", "page_table": "table"}
"""For each option that may be late, the name of its operand then."""


class LateOperands(NamedTuple):
    lengths: Shaped | None
    offsets: Shaped | None
    table: Shaped | None

    def check(self, batch: int) -> None:
        pages = (
            self.table.shape[1]
            if self.table is not None and len(self.table.shape) == 2
            else "pages"
        )
        allowed: list[Any]
        allowed = [[(batch,)], [(batch,), (1,), ()], [(batch, pages)]]
        for name, operand, shapes in zip(LATE_OPERANDS, self, allowed, strict=True):
            if operand is not None and operand.dtype not in (np.int32, np.int64):
                raise ArgumentTypeError(f"{name} must hold int32 or int64, not {operand.dtype}")
            if operand is not None and operand.shape not in shapes:
                raise ArgumentError(f"{name} must have shape {shapes[0]}, not {operand.shape}")

    def plan_for(
        self, checked: Lengths, q_offset: Any, reach: tuple[int | None, ...], users: list[str]
    ) -> tuple[Sequences, Band, dict[str, np.ndarray | None]]:
        """The sequences to plan for, the call's band, and tables for what the host knows already.
        The arguments are those of `Lengths.sequences`."""
        if "dilation" in users:
            raise UnsupportedError(
                "dilation decides which tasks there are from the lengths and offsets, so kv_lens, "
                "q_offset and page_table cannot be handles with it: read() them"
            )
        from_end = isinstance(q_offset, str) and q_offset == "bottom_right"
        tables: dict[str, np.ndarray | None] = {}
        if checked.page_table is not None:
            tables["table"] = checked.page_table.astype(np.int64)
        if self.offsets is None and users and not from_end:
            if q_offset is None and self.lengths is not None:
                raise ArgumentError(
                    f"{users[0]} attention with a handle as kv_lens needs q_offset: "
                    "'top_left', 'bottom_right', an integer or a handle"
                )
            offsets = np.atleast_1d(checked.q_offsets(q_offset, users))
            if np.any(abs(offsets) > MAX_LENGTH):
                raise ArgumentError("beside a handle, q_offset must be within 2**48 of zero")
            tables["offsets"] = offsets.astype(np.int64)
        elif self.offsets is None and not from_end:
            checked.q_offsets(q_offset, users)
        left, right = (OPEN // 2 if side is None else min(side, OPEN // 2) for side in reach)
        return checked.unbounded(), Band(0, left, right, from_end), tables
