"""Submitting the tasks of the backward pass.

Each `backward` task computes its tile's scores again, and adds its part to dq, dk, dv and dbias.
The graph orders the additions to each element as they were submitted, so every run gives the same
bits. Nothing is stored but the gradients themselves, in float32 or wider.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from startile.codelets.declarations import backward, sink_gradient, total, with_program
from startile.codelets.forward import Submit, unrounded
from startile.codelets.operands import Operands
from startile.codelets.options.layouts import as_bhld, four_axes
from startile.codelets.paging import add_back
from startile.codelets.row_boxes import row_boxes
from startile.codelets.tiling.plan import Plan
from startile.codelets.tiling.resources import Resources
from startile.codelets.tiling.tiles import QueryTile
from startile.codelets.unrolling import unroll_on_workers
from startile.kernels.expressions.derivatives import differentiated
from startile.kernels.tile import state_dtype
from startile.runtime import Handle
from startile.runtime.base.modes import READ, READ_WRITE

_MOST_COPIES = 4
"""Tasks that add to one broadcast dbias would run one at a time, so they add to up to this many
copies of it, which are then summed."""
_COPIED_ELEMENTS = 1 << 22
"""The gradient of a small captured array has more copies, with up to so many elements in all."""


class Saved(NamedTuple):
    """What the backward pass reads for each query, beside q."""

    out: Handle
    dout: Handle
    stats: Handle
    dlse: list[Handle]
    """One handle with a last axis of length 1, or none if the lse has no gradient."""

    def mapped(self, function: Callable[[Handle], Handle]) -> "Saved":
        out, dout, stats = map(function, (self.out, self.dout, self.stats))
        return Saved(out, dout, stats, [*map(function, self.dlse)])

    def at(self, *index: slice) -> "Saved":
        return self.mapped(lambda x: x[index])


def submit_backward(
    given: Operands,
    submit: Submit,
    plan: Plan,
    saved: Saved,
    gradients: list[Any],
    dcaptured: Mapping[int, Handle],
) -> None:
    """Submit the backward pass. `gradients` has dq, dk, dv, dbias and dsinks, zeroed and in the
    caller's layout. The last two may be None. `dcaptured` has those of some captured arrays, by
    their numbers, each with its elements in a row."""
    layout, wide = given.options.layout, state_dtype(given.options.dtype)
    out, stats = unrounded(saved.out, saved.stats)
    saved = saved._replace(out=out, stats=stats).mapped(lambda x: as_bhld(x, layout))
    dq, dk, dv, dbias, dsinks = gradients
    results = [as_bhld(dq, layout), given.like_keys(dk), given.like_keys(dv)]
    copies = [1, 1, 1]
    if dbias:
        results.append(four_axes(dbias))
        sharing = math.prod(given.options.grid[:3]) // max(1, math.prod(results[3].shape[:3]))
        copies.append(max(1, min(sharing, plan.workers, _MOST_COPIES)))
    for row in dcaptured.values():
        results.append(row[None, None, :, None])
        fitting = max(_MOST_COPIES, _COPIED_ELEMENTS // max(1, row.shape[0]))
        copies.append(1 if plan.workers == 1 else min(2 * plan.workers, fitting))
    program = given.options.program and differentiated(given.options.program, (*dcaptured,))
    # A result serves as its own sum where it can.
    direct = [n == 1 and x.dtype == wide for x, n in zip(results, copies, strict=True)]
    sums = [
        x[None] if is_direct else x.runtime.zeros((n, *x.shape), wide)
        for x, n, is_direct in zip(results, copies, direct, strict=True)
    ]
    dq, dk, dv = (x[0] for x in sums[:3])
    tiles = _Tiles(
        given,
        saved,
        sums[: len(sums) - len(dcaptured)],
        sums[len(sums) - len(dcaptured) :],
        program,
    )
    by_rows = [*((x, READ) for x in (*saved[:3], *saved.dlse)), (dq, READ_WRITE)]
    # Sums that are no part of q or k have no one worker to keep them.
    if len(sums) == 3 and unroll_on_workers(plan, given, tiles, by_rows, (dk, dv)):
        tiles.used_matrices[...] = tiles.used_rows[...] = True
    else:
        tiles(plan, submit)

    for result, parts, is_direct in zip(results, sums, direct, strict=True):
        of_keys = result is results[1] or result is results[2]
        for box in (
            ()
            if is_direct
            else row_boxes(result.shape[:3], parts.shape[0] * result.shape[3], plan.resources)
        ):
            if not of_keys or (tiles.used_matrices[box[0]].any() and tiles.used_rows[box[2]].any()):
                submit(total, parts[:, *box], result[box])
    if dsinks and given.sinks:
        _submit_sinks(submit, saved, given.sinks, dsinks[None, :, None, None], plan.resources)


class _Tiles:
    """Submits the `backward` tasks of some tiles."""

    def __init__(
        self, given: Operands, saved: Saved, sums: list[Handle], learned: list[Handle], program: Any
    ) -> None:
        """`sums` has the copies of dq, dk, dv and perhaps dbias, and `learned` those of the
        captured arrays' gradients."""
        self._given, self._saved, self._program = given, saved, program
        self._dq, self._dk, self._dv = (x[0] for x in sums[:3])
        self._dbias, self._learned = sums[3:], learned

    @functools.cached_property
    def used_matrices(self) -> np.ndarray:
        """Most of a cache may be unused. Its gradients stay zero, and their memory untouched."""
        return np.zeros(self._dk.shape[0], bool)

    @functools.cached_property
    def used_rows(self) -> np.ndarray:
        return np.zeros(self._dk.shape[2], bool)

    def __call__(self, tiles: Iterable[QueryTile], submit: Submit) -> None:
        given, dk, dv = self._given, self._dk, self._dv
        for number, tile in enumerate(tiles):
            dbias = next((x[number % x.shape[0]] for x in self._dbias), None)
            learned = [x[number % x.shape[0], 0, 0, :, 0] for x in self._learned]
            submit_here = submit if tile.ring_step is None else tile.ring_step.with_hints(submit)
            for split in tile.splits:
                rows = given.rows(tile, split.queries)
                q, own_dq, own_saved = given.q[rows], self._dq[rows], self._saved.at(*rows)
                for span in split.tiles:
                    k, v, table, args, keys, pages = given.keys(tile, span)
                    self.used_matrices[given.pages_of(tile, span) if table else keys[0]] = True
                    self.used_rows[... if table else keys[2]] = True
                    own = [x.runtime.zeros(x.shape, dk.dtype) for x in (k, v)] if pages else []
                    submit_here(
                        with_program(backward, self._program),
                        *(q, k, v, *own_saved, own_dq, *(own or (dk[keys], dv[keys]))),
                        given.part(dbias, tile, split, span),
                        *(table, *given.changes(tile, split, span), given.seeds),
                        given.sequences_of(tile, split, span, submit_here),
                        *(*given.of_program, *learned),
                        args=args | given.options.numbers,
                        tag=span.tag,
                    )
                    for small, pool in zip(own, (dk, dv), strict=False):
                        add_back(small, pool, pages or [], tile.kv_heads)


def _submit_sinks(
    submit: Submit, saved: Saved, sinks: Handle, dsinks: Handle, resources: Resources
) -> None:
    (batch, heads, queries, size), runtime = saved.out.shape, dsinks.runtime
    read = saved.out, saved.dout, saved.stats, *saved.dlse
    head_bytes = sum(batch * queries * x.shape[3] * x.dtype.itemsize for x in read)
    fits = head_bytes <= resources.task_bytes
    for (some,) in row_boxes((heads,), batch * queries * size, resources):
        if fits:
            submit(sink_gradient, *saved.at(slice(None), some), sinks[:, some], dsinks[:, some])
            continue
        cuts = list(row_boxes((batch, queries), size, resources))
        parts = runtime.empty((len(cuts), *dsinks[:, some].shape), saved.stats.dtype)
        for part, (sequences, rows) in zip(parts, cuts, strict=True):  # type: ignore[call-overload]
            submit(sink_gradient, *saved.at(sequences, some, rows), sinks[:, some], part)
        submit(total, parts, dsinks[:, some])
