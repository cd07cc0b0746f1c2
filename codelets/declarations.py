"""The attention codelets, with their operands in order.

Axes: b batch, h query heads, g key heads (a divisor of h), q queries, k keys, d head size, e value
size, c any columns, r partial results, s and f statistics, t entries of a page table.
`startile.kernels.tile` describes the state between stages, and the args.
"""

from startile.codelets.contract import Contract, Operand
from startile.kernels.cpu import fused, gradients, merging, staged
from startile.kernels.scoring import Scoring
from startile.kernels.tile import FINAL_STATS, STATS, Link, Origin, Paging, Visibility


def _state(name: str, mode: str, axes: str) -> Operand:
    return Operand(name, mode, axes, "state")


_Q, _K, _V = Operand("q", "r", "bhqd"), Operand("k", "r", "bgkd"), Operand("v", "r", "bgke")
_OUT = Operand("out", "w", "bhqe")
_SAVED = (
    Operand("out", "r", "bhqe"),
    Operand("dout", "r", "bhqe"),
    _state("stats", "r", "bhqs"),
    Operand("dlse", "r", "bhq1", "state", optional=True),
)
_TABLE = Operand("table", "r", "bt", "int64", optional=True)
_CHANGES = (
    Operand("mask", "r", "bhqk", "bool", optional=True, broadcasts=True),
    Operand("bias", "r", "bhqk", "float", optional=True, broadcasts=True),
    Operand("slopes", "r", "bh11", "state", optional=True, broadcasts=True),
)
_SEED = Operand("seed", "r", "1", "int64", optional=True)
_TILE = Visibility, Scoring, Origin, Paging

qk = Contract(
    staged.qk, (_Q, _K, _state("scores", "w", "bhqk"), _TABLE, *_CHANGES), _TILE, products=(1, 0)
).declare()

softmax = Contract(
    staged.softmax,
    (_state("scores", "rw", "bhqk"), _state("stats", "rw", "bhqs"), _SEED),
    (Visibility, Scoring, Origin, Link),
    stats_columns=(STATS,),
).declare()

pv = Contract(
    staged.pv,
    (
        _state("weights", "r", "bhqk"),
        _V,
        _state("stats", "r", "bhqs"),
        _state("partial", "rw", "bhqe"),
        _TABLE,
    ),
    (Visibility, Origin, Paging, Link),
    products=(0, 1),
    stats_columns=(STATS,),
).declare()

flash, decode = (
    Contract(
        generator,
        (_Q, _K, _V, _OUT, _state("stats", "w", "bhqs"), _TABLE, *_CHANGES, _SEED),
        _TILE,
        products=(1, 1),
        stats_columns=(1, FINAL_STATS, STATS),
    ).declare()
    for generator in (fused.flash, fused.decode)
)

merge = Contract(
    merging.merge,
    (
        _state("partials", "r", "rbhqe"),
        _state("stats", "r", "rbhqs"),
        _OUT,
        _state("final_stats", "w", "bhqf"),
        Operand("sinks", "r", "1h11", "float", optional=True),
    ),
    stats_columns=(STATS,),
).declare()

absorb = Contract(
    merging.absorb,
    (
        _state("partials", "r", "rbhqe"),
        _state("stats", "r", "rbhqs"),
        _state("joined", "rw", "bhqe"),
        _state("joined_stats", "rw", "bhqs"),
    ),
    stats_columns=(STATS,),
).declare()

reopen = Contract(
    merging.reopen,
    (
        Operand("out", "r", "bhqe"),
        Operand("lse", "r", "bhq1", "float"),
        _state("partial", "w", "bhqe"),
        _state("stats", "w", "bhqs"),
    ),
    stats_columns=(STATS,),
).declare()

backward = Contract(
    gradients.backward,
    (
        *(_Q, _K, _V, *_SAVED),
        *(_state("dq", "rw", "bhqd"), _state("dk", "rw", "bgkd"), _state("dv", "rw", "bgke")),
        Operand("dbias", "rw", "bhqk", "state", optional=True, broadcasts=True),
        *(_TABLE, *_CHANGES, _SEED),
    ),
    _TILE,
    products=(3, 2),
    stats_columns=(FINAL_STATS,),
).declare()

sink_gradient = Contract(
    gradients.sink_gradient,
    (*_SAVED, Operand("sinks", "r", "1h11", "float"), Operand("dsinks", "w", "1h11", "float")),
    stats_columns=(FINAL_STATS,),
).declare()

merge_gradient = Contract(
    gradients.merge_gradient,
    (
        *_SAVED,
        *(Operand("part", "r", "bhqe"), Operand("part_lse", "r", "bhq1", "float")),
        *(Operand("dpart", "w", "bhqe"), Operand("dpart_lse", "w", "bhq1", "float")),
    ),
    stats_columns=(FINAL_STATS,),
).declare()

total = Contract(
    merging.total, (_state("parts", "r", "rbhqc"), Operand("out", "w", "bhqc", "float"))
).declare()
