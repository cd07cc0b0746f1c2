"""What a photonic worker calls for a product. Each reports the effort that its data needed, or
declines the task if that is more than it is worth."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from startile.codelets.photonic.implementations import budget_for, price
from startile.kernels.dense import DenseTile, Mods, Optional, spoiled, widened
from startile.kernels.expressions.program import Program
from startile.kernels.photonic import products
from startile.kernels.photonic.products import Product
from startile.kernels.tile import OPEN, RESCALE
from startile.runtime import Declined, Report
from startile.runtime.devices.photonic.device import running_device, simulator_of

_PROBED_MARGIN = 0.7
"""The probes understate an error by this much in about one run of 150, at worst."""
_ROWS_AT_ONCE = 32
"""Scores are stored transposed, and copying them all at once would miss the cache throughout."""


@np.errstate(all="ignore")
def qk(
    program: Program | None, q: np.ndarray, k: np.ndarray, scores: np.ndarray, table: Optional,
    mask: Optional, bias: Optional, sequences: Optional, *of_program: Any, **args: Any,
) -> Report | None:  # fmt: skip
    if not scores.size:
        return None
    mods = Mods(program, of_program[:-1], of_program[-1]) if program else None
    tile, changes = DenseTile(args, mods), (mask, bias)
    a, b = widened(q), _for_each_head(tile.keys(k, table, q), q.shape[1]).mT

    def visible_scores(sampled: np.ndarray, rows: np.ndarray) -> np.ndarray:
        found, seen = tile.scores(sampled, rows, *changes), tile.seen(rows)
        return found if seen is None else np.where(seen, found, -np.inf)

    condition = partial(products.for_scores, scale=tile.scoring.scale, scores_of=visible_scores)
    result, report = multiply("qk", a, b, condition, args)
    result = tile.scores(result, None, *changes)
    for first in range(0, q.shape[2], _ROWS_AT_ONCE):
        rows = np.s_[:, :, first : first + _ROWS_AT_ONCE]
        scores[rows] = result[rows]
    return report


@np.errstate(all="ignore")
def pv(
    weights: np.ndarray, v: np.ndarray, stats: np.ndarray, sums: np.ndarray, table: Optional,
    sequences: Optional, **args: Any,
) -> Report | None:  # fmt: skip
    if not sums.size:
        return None
    tile = DenseTile(args)
    a = weights if (seen := tile.seen()) is None else np.where(seen, weights, -0.0)
    b = _for_each_head(tile.keys(v, table, sums), weights.shape[1])
    # A block of values shares one scale, which a hidden key must not set.
    is_used = ~np.signbit(a).all(-2)[..., None]
    result, report = multiply("pv", a, np.where(is_used, b, 0), products.for_values, args)
    sums[...] = result if args.get("first") else sums * stats[..., RESCALE, None] + result
    return report


def multiply(
    stage: str, a: np.ndarray, b: np.ndarray, condition: Any, args: Mapping[str, Any]
) -> tuple[np.ndarray, Report]:
    """Return a @ b as the chip computes it, and the task's report. Light cannot carry a NaN or an
    infinity, so the electronics take those out first and put them into the result."""
    device, budget = running_device(), budget_for(stage, args["tolerance"])
    simulator = simulator_of(device)
    is_finite = bool(np.isfinite(a).all() and np.isfinite(b).all())
    finite = (a, b) if is_finite else [np.where(np.isfinite(x), x, 0) for x in (a, b)]
    has_budget = budget < math.inf
    product: Product = condition(*finite) if has_budget and a.shape[-1] else Product(*finite)
    effort, error, _ = quote = product.quote(simulator, budget)
    sizes = a.shape[-2], a.shape[-1], b.shape[-1], math.prod(a.shape[:-2])
    priced = partial(price, device, stage, sizes, budget=budget)
    if product.pilot is not None and not error <= budget:
        reason = f"on this data it is off by {error:.2g} at best, and may be by {budget:.2g}"
        raise Declined(reason, priced(None))
    if effort.passes > (most := args.get("most_passes", OPEN)):
        reason = f"this data needs {effort.passes} passes, and over {most} do not pay"
        raise Declined(reason, priced(None))

    result = product.run(simulator, quote)
    if stage == "matmul" and product.pilot is not None:
        error = products.probed_error(finite[0], finite[1], result)
        if not error <= (allowed := _PROBED_MARGIN * args["tolerance"]):
            reason = f"on this data it was off by about {error:.2g}, and may be by {allowed:.2g}"
            raise Declined(reason, priced(effort))
    if not is_finite and stage == "pv":
        result[spoiled(a, b)] = np.nan
    elif not is_finite:
        result = np.where(np.isfinite(exact := a @ b), result, exact)
    notes = effort._asdict() | ({} if product.pilot is None else {"estimated_error": error})
    return result, Report(*priced(effort), notes=notes)


def _for_each_head(x: np.ndarray, heads: int) -> np.ndarray:
    return x if x.shape[1] == heads else x.repeat(heads // x.shape[1], axis=1)
