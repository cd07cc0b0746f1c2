"""The reductions of a row, which is a short list of values, with PyTorch's names and gradients."""

import math
from collections.abc import Callable

from startile.kernels.expressions.building import Expr, reduced, where
from startile.kernels.expressions.functions import maximum, minimum, real

Row = list[Expr]


def total(row: Row) -> Expr:
    return reduced(Expr.__add__, [x.to("int") if x.kind == "bool" else x for x in row])


def first_extreme(row: Row, name: str) -> tuple[Expr, Expr]:
    """The first item that is the "max" or the "min", and its index. A NaN beats any number."""
    best, index = row[0], row[0].builder.literal(0)
    for n, x in enumerate(row[1:], 1):
        is_better = ~(x <= best if name == "max" else x >= best) & best.equals(best)
        best, index = where(is_better, x, best), where(is_better, n, index)
    return best, index


def _extreme(pick: Callable[[Expr, Expr], Expr], row: Row) -> Expr:
    """All the items that tie for it get equal shares of its gradient."""
    if (best := reduced(pick, row)).kind != "real":
        return best
    ties = [x.equals(best) for x in row]
    mean = total([where(is_tie, x, 0.0) for is_tie, x in zip(ties, row, strict=True)]) / total(ties)
    exact = real("detach", best) + (mean - real("detach", mean))
    return where(abs(mean) < math.inf, exact, best)


REDUCTIONS: dict[str, Callable[[Row], Expr]] = {
    "sum": total,
    "mean": lambda row: total([x.to("real") for x in row]) / len(row),
    "any": lambda row: reduced(Expr.__or__, [x.to("bool") for x in row]),
    "all": lambda row: reduced(Expr.__and__, [x.to("bool") for x in row]),
    "amax": lambda row: _extreme(maximum, row),
    "amin": lambda row: _extreme(minimum, row),
    "argmax": lambda row: first_extreme(row, "max")[1],
    "argmin": lambda row: first_extreme(row, "min")[1],
}
