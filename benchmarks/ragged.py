"""Batches of short sequences whose lengths are new in every call, beside PyTorch's SDPA.

SDPA gets the batch padded to its longest possible length, with a boolean mask that is made
beforehand. Startile gets the lengths. Both take float32 tensors, with heads of size 64.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from method import Side, begin, command_line, print_header, print_row, ratio, take_turns
from torch.nn.functional import scaled_dot_product_attention as sdpa

import startile

HEADS, SIZE = 8, 64
MASKS = 16
"""SDPA's time does not depend on the lengths, so it goes round this many."""
DRAWS = 10_000
"""Startile's sets of lengths, which are more than a run gets through."""

CALLS = 64
"""Calls that are timed together, so that work which Startile does in batches counts too."""

Sides = tuple[Side, Side]


def decoding(sequences: int = 48, longest: int = 128) -> Sides:
    """One query for each sequence, on a cache that each has filled to its own length."""
    q, (k, v) = (
        torch.randn(sequences, HEADS, 1, SIZE),
        torch.randn(2, sequences, HEADS, longest, SIZE),
    )
    lengths = torch.randint(1, longest + 1, (DRAWS, sequences))
    ours, masks = itertools.cycle(lengths), _masks(lengths, longest)
    sides = (
        lambda: startile.attention(q, k, v, kv_lens=next(ours)),
        lambda: sdpa(q, k, v, next(masks)),
    )
    torch.testing.assert_close(*(side() for side in sides))
    return sides


def packed(sequences: int = 200, longest: int = 48) -> Sides:
    """Texts that each attend to themselves, as in an encoder. Their total length changes too."""
    padded = torch.randn(3, sequences, HEADS, longest, SIZE)
    lengths = torch.randint(1, longest + 1, (DRAWS, sequences))
    is_token = torch.arange(longest) < lengths[0, :, None]
    tokens = torch.randn(3, sequences * longest, HEADS, SIZE)
    tokens[:, : lengths[0].sum()] = padded.transpose(2, 3)[:, is_token]
    bounds = torch.nn.functional.pad(lengths.cumsum(1), (1, 0))
    ours, masks = zip(bounds, bounds[:, -1].tolist(), strict=True), _masks(lengths, longest)
    calls = itertools.cycle([(*tokens[:, :total], ends) for ends, total in ours])

    def attend() -> torch.Tensor:
        q, k, v, ends = next(calls)
        return startile.attention(q, k, v, layout="thd", cu_seqlens=(ends, ends))

    sides = attend, lambda: sdpa(*padded, next(masks))
    torch.testing.assert_close(attend(), sides[1]().transpose(1, 2)[is_token])
    return sides


def _repeat(side: Side) -> None:
    for _ in range(CALLS):
        side()


def _masks(lengths: torch.Tensor, longest: int) -> Iterator[torch.Tensor]:
    return itertools.cycle(torch.arange(longest) < lengths[:MASKS, :, None, None, None])


CASES: dict[str, tuple[Callable[[], Sides], float]] = {
    "one query for each of 48 sequences of 1 to 128 keys": (decoding, 1.5),
    "200 packed texts of 1 to 48 tokens": (packed, 2.0),
}


def main() -> None:
    rounds = command_line(__doc__, rounds=5).parse_args().rounds
    begin()
    print_header(f"Call, {HEADS} heads", "Startile, ms", "SDPA, ms", "Over SDPA", "Target")
    for name, (case, target) in CASES.items():
        torch.manual_seed(0)
        sides = {side: partial(_repeat, side) for side in case()}
        ours, theirs = (seconds / CALLS for seconds in take_turns(sides, rounds).values())
        times = (f"{np.median(seconds) * 1e3:.3g}" for seconds in (ours, theirs))
        print_row(name, *times, ratio(theirs, ours), target)


if __name__ == "__main__":
    main()
