"""Sharing a call's blocks of queries among a cluster's workers, with as little moving as will do.

A block stays where it lies, unless that worker has more than its share of the work, as those with
the last queries do under a causal mask. The largest surplus goes to the largest deficit, and so on.
For causal attention that pairs the last worker with the first, which is the zigzag order.
"""

from collections.abc import Callable, Mapping, Sequence
from heapq import heapify, heappop, heappush

from startile.codelets.tiling.query_blocks import QueryBlock

Cut = Callable[[QueryBlock, float], Sequence[QueryBlock]]
"""Cuts a block in parts if it can, of which the first takes about so many seconds or less."""

_TOLERANCE = 0.015
"""Of a worker's share. A smaller surplus is not worth another block."""


def balance(
    blocks: Sequence[QueryBlock],
    holders: Sequence[str | None],
    speeds: Mapping[str, float],
    cut: Cut | None = None,
) -> list[tuple[QueryBlock, str]]:
    """The blocks in order, each with its worker. With `cut`, a block may go to several in parts."""
    each = sum([block.seconds for block in blocks]) / sum(speeds.values())
    spare: dict[str | None, float] = {None: 0.0} | {x: each * speed for x, speed in speeds.items()}
    held: dict[str | None, list[tuple[int, QueryBlock]]] = {host: [] for host in spare}
    for n, (block, holder) in enumerate(zip(blocks, holders, strict=True)):
        holder = holder if holder in speeds else None
        held[holder].append((n, block))
        spare[holder] -= block.seconds
    takers = [(-spare[host], n, host) for n, host in enumerate(speeds)]
    heapify(takers)
    placed: list[tuple[int, QueryBlock, str]] = []
    for giver in sorted(held, key=lambda host: (host is not None, spare[host])):
        waiting = held[giver][::-1]  # The first go first, since fewer keys have to follow them.
        while waiting and (giver is None or -spare[giver] > _TOLERANCE * each * speeds[giver]):
            (_, order, taker), (n, block) = heappop(takers), waiting.pop()
            wanted = spare[taker] if giver is None else min(spare[taker], -spare[giver])
            tolerance = _TOLERANCE * each * speeds[taker]
            if cut is not None and tolerance < wanted < block.seconds - tolerance:
                block, *rest = cut(block, wanted)
                waiting += [(n, part) for part in reversed(rest)]
            is_better = giver is None or block.seconds < spare[taker] - spare[giver] - tolerance
            if is_better:
                spare[taker], spare[giver] = (
                    spare[taker] - block.seconds,
                    spare[giver] + block.seconds,
                )
                placed.append((n, block, taker))
            heappush(takers, (-spare[taker], order, taker))
            if not is_better:
                waiting.append((n, block))
                break
        placed += [(n, block, giver) for n, block in waiting[::-1] if giver is not None]
    return [(block, host) for _, block, host in sorted(placed, key=lambda item: item[0])]
