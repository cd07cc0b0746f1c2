"""Submitting the tasks of a planned attention call.

Fused, a query tile is one `flash`. Staged, it is a chain of `qk`, `softmax` and `pv` for each key
tile, and then a `merge` that finishes the rows. A chain reuses one tile of scores, so the scores
alive at once are bounded by the runtime's budget, whatever the length.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from startile.codelets.declarations import flash, merge, pv, qk, softmax
from startile.codelets.options import Options
from startile.codelets.plan import KeyTile, Plan, QueryTile
from startile.kernels.tile import STATS, state_dtype
from startile.runtime import Handle, Task

_CACHE_LINE_BYTES = 64
_groups = itertools.count()


@dataclass(frozen=True, slots=True)
class Graph:
    """The handles of a call as (batch, heads, rows, columns), and the function that submits."""

    options: Options
    submit: Callable[..., Task]
    q: Handle
    k: Handle
    v: Handle
    out: Handle
    lse: Handle

    @classmethod
    def of(cls, options: Options, submit: Callable[..., Task], *handles: Handle) -> "Graph":
        """`handles` are q, k, v, out and lse, in the caller's layout."""
        *matrices, lse = handles
        views = [*matrices, lse[..., None]]
        if missing := 4 - views[0].ndim:
            views = [view[(None,) * missing] for view in views]
        if options.layout == "blhd":
            views = [view.transpose(0, 2, 1, 3) for view in views]
        return cls(options, submit, *views)

    def submit_all(self, plan: Plan) -> None:
        for tile in plan:
            self._query_tile(tile)

    def _query_tile(self, tile: QueryTile) -> None:
        rows = tile.batch, tile.heads, tile.queries
        q, out, lse = self.q[rows], self.out[rows], self.lse[rows]
        if self.options.fuse and len(tile.runs) == 1:
            self._flash(tile, tile.runs[0][0], q, out, lse)
            return

        leading = (len(tile.runs), *q.shape[:3])
        partials, stats = self._state(leading, out.shape[3]), self._state(leading, STATS)
        group = None
        for i, run in enumerate(tile.runs):
            if self.options.fuse:
                self._flash(tile, run[0], q, partials[i], stats[i])
            else:
                group = f"query tile {next(_groups)}"
                self._stages(tile, run, q, partials[i], stats[i], group)
        self.submit(merge, partials, stats, out, lse, group=group, tag=tile.tag)

    def _flash(self, tile: QueryTile, span: KeyTile, q: Handle, out: Handle, stats: Handle) -> None:
        keys = tile.batch, tile.kv_heads, span.keys
        args = {"scale": self.options.scale, "diagonal": span.diagonal}
        self.submit(flash, q, self.k[keys], self.v[keys], out, stats, args=args, tag=span.tag)

    def _stages(
        self,
        tile: QueryTile,
        run: tuple[KeyTile, ...],
        q: Handle,
        partial: Handle,
        stats: Handle,
        group: str,
    ) -> None:
        submit, scale = self.submit, self.options.scale
        scores = self._state(q.shape[:3], run[0].keys.stop - run[0].keys.start)
        for span in run:
            keys = tile.batch, tile.kv_heads, span.keys
            k, v, diagonal, tag = self.k[keys], self.v[keys], span.diagonal, span.tag
            if k.shape[2] != scores.shape[3]:  # The last tile may be short.
                scores = scores[..., : k.shape[2]]
            step = {"diagonal": diagonal, "first": span is run[0]}
            submit(
                qk, q, k, scores, args={"scale": scale, "diagonal": diagonal}, group=group, tag=tag
            )
            submit(softmax, scores, stats, args=step, group=group, tag=tag)
            submit(pv, scores, v, stats, partial, args=step, group=group, tag=tag)

    def _state(self, leading: tuple[int, ...], columns: int) -> Handle:
        """A temporary of shape (*leading, columns), stored with its queries adjacent.

        Its columns lie an odd number of cache lines apart, or they would evict each other.
        """
        dtype = state_dtype(self.options.dtype)
        *outer, queries = leading
        line = _CACHE_LINE_BYTES // dtype.itemsize
        padded = queries if queries <= line else (-(-queries // line) | 1) * line
        stored = self.q.runtime.empty((*outer, columns, padded), dtype)
        last = len(leading)
        return stored[..., :queries].transpose(*range(last - 1), last, last - 1)
