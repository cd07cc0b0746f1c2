"""How a compiled kernel is called: `int32 kernel(const int64 *frame)`.

A *frame* is a row of 64-bit words. For each operand in turn it has the address, the length of each
axis, and the stride of each axis in bytes. An absent operand is all zeros. The scalars follow, as
int64 or float64. The kernel returns 0, or one of the statuses below.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

OUT_OF_MEMORY, NO_SUCH_PAGE, BAD_SEQUENCE = 1, 2, 3


def operand_words(rank: int) -> int:
    """How many words of a frame an operand with this many axes takes."""
    return 1 + 2 * rank


@runtime_checkable
class FrameKernel(Protocol):
    """What a caller must know of a compiled kernel to build its frames and call it by address."""

    address: int
    ranks: Sequence[int]
    """The number of axes of each operand."""
    scalars: Mapping[str, int | float]
    """The default of each scalar, in the frame's order. Its type is the scalar's type."""

    def check(self, status: int) -> None:
        """Raise the exception that a status stands for."""
