"""The scalar args that attention's tasks may have, each with its default."""

from startile.kernels.cpu.kernel import scalars_of
from startile.kernels.expressions.sparsity import BlockSize
from startile.kernels.scoring import Scoring
from startile.kernels.tile import OPEN, Chain, Origin, Paging, Purpose, Visibility

ROUTE_ARGS = {"tolerance": 0.0, "most_passes": OPEN}
"""The terms on which a photonic device may take a task. See `photonic/route.py`."""

TILE_ARGS = {
    **scalars_of((Visibility, Scoring, Origin, Paging, Chain, Purpose, BlockSize)),
    **ROUTE_ARGS,
    "precision": "auto",
    # The share of the visible pairs that a mask leaves to be computed. It affects only the cost.
    "density": 1.0,
    # The visible pairs of one head, in all the sequences of a ragged task. It too is only a cost.
    "pairs": 0,
    # Whether those are a guess, since the lengths are read when it runs. It has models of its own.
    "late": False,
}
"""Every codelet that works on a tile accepts all of these."""
