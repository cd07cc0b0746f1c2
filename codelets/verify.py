"""The `verify` task of a query tile: it estimates the error from sampled rows, and if that may be
over the tolerance, redoes the tile exactly. Both are charged to the run."""

import json
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from startile.codelets.operands import Operands
from startile.codelets.photonic.route import Route
from startile.codelets.tiling.tiles import QueryTile
from startile.kernels.dense import Mods
from startile.kernels.expressions.program import Program
from startile.kernels.scoring import SCORE_OPERANDS
from startile.kernels.tile import Visibility, record_of
from startile.kernels.verification import Part, Reference, sampled_rows
from startile.runtime import Bucket, Codelet, Handle, Report, Work

Arrays = list[np.ndarray]


def _whole_cost(shapes: Any, dtypes: Any, args: Any) -> Work:
    (batch, heads, _, size), keys, values, *_, out, _ = shapes
    pairs = sum(record_of(Visibility, own).pairs for _, own in json.loads(args["parts"]))
    elements = sum(map(math.prod, (*keys, *values, out)))
    return Work(2 * batch * heads * pairs * (size + out[3]), elements * dtypes[0].itemsize)


def _cost(shapes: Any, dtypes: Any, args: Any) -> Work:
    whole, queries = _whole_cost(shapes, dtypes, args), shapes[0][2]
    return Work(whole.flops * sampled_rows(queries) / queries, whole.bytes)


def _footprint(shapes: Any, dtypes: Any, args: Any) -> Bucket:
    return Bucket([shapes[0][3], int(_cost(shapes, dtypes, args).flops).bit_length()])


verify = Codelet("verify", (*["r"] * 10, "rw", "rw"), cost=_cost, footprint=_footprint)
verify.skips_unwritten = True  # Unused pages.


@verify.implementation("cpu", name="sampled", reports=True)
def _(
    q: np.ndarray, keys: Arrays, values: Arrays, tables: Arrays, masks: Arrays, biases: Arrays,
    captured: Arrays, blocks: Arrays, seed: Arrays, sinks: Arrays, out: np.ndarray,
    stats: np.ndarray, *, parts: str, program: str, tolerance: float, may_redo: bool, draw: int,
) -> Report:  # fmt: skip
    listed = []
    for n, (rows, args) in enumerate(json.loads(parts)):
        table, *changes = (x[n : n + 1] for x in (tables, masks, biases))
        listed.append(Part(range(*rows), args, keys[n], values[n], table, changes))
    mods = Mods(Program.of(program), captured, blocks) if program else None
    reference = Reference(q, listed, seed, sinks, mods)
    error, passed = reference.judge(out, tolerance, draw)
    notes = {"estimated_error": error if error < math.inf else 1.0, "redone": not passed}
    if passed:
        return Report(notes=notes)
    if not may_redo:
        raise ArithmeticError(
            f"on='photonic' cannot be sure of tolerance={tolerance} on this data, where a sample "
            f"puts its error near {error:.2g}, with too little margin: leave out on=, and such "
            "tiles are redone digitally"
        )
    reference.redo(out, stats)
    shapes = q.shape, [x.shape for x in keys], [x.shape for x in values], out.shape, None
    return Report(more=_whole_cost(shapes, [q.dtype], {"parts": parts}), notes=notes)


def submit_verify(
    submit: Callable[..., Any],
    given: Operands,
    tile: QueryTile,
    route: Route,
    results: tuple[Handle, Handle],
) -> None:
    lists: list[list[Handle]] = [[] for _ in range(3 + len(SCORE_OPERANDS))]
    parts = []
    for split in tile.splits:
        for span in split.tiles:
            k, v, table, args, *_ = given.keys(tile, span)
            for whole, own in zip(
                lists, ([k], [v], table, *given.changes(tile, split, span)), strict=True
            ):
                whole += own
            parts.append(
                [(split.rows.start, split.rows.stop, split.rows.step), args | given.options.numbers]
            )
    how = {"parts": json.dumps(parts), "tolerance": route.tolerance, "may_redo": route.on is None}
    how["draw"] = zlib.crc32(tile.tag.encode())
    how["program"] = mods.program.text if (mods := given.options.mods) else ""
    lists += [given.captured, given.block_tables]
    q, sinks = given.q[given.rows(tile, tile.queries)], given.sinks_of(tile)
    submit(verify, q, *lists, given.seeds, sinks, *results, args=how, tag=tile.tag)
