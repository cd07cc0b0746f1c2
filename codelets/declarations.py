"""The attention codelets, with their operands in order.

Axes: b batch, h query heads, g key heads (a divisor of h), q queries, k keys, d head size, e value
size, c any columns, r partial results, s and f statistics, t entries of a page table, u the
sequences of a ragged task and w their columns.
`startile.kernels.tile` describes the state between stages, and the args.
"""

import functools
from collections.abc import Callable

from startile.codelets.contract import CONTRACTS, Contract, Operand
from startile.codelets.cuda import implementations as cuda
from startile.codelets.photonic import implementations as photonic
from startile.kernels.cpu import fused, gradients, merging, staged
from startile.kernels.cpu.programs.hooks import Hooks
from startile.kernels.expressions.program import Program
from startile.kernels.scoring import Scoring
from startile.kernels.tile import FINAL_STATS, STATS, Chain, Origin, Paging, Purpose, Visibility
from startile.runtime import Codelet


def _declare(
    generator: Callable[..., None],
    operands: tuple[Operand, ...],
    records: tuple[type, ...] = (),
    products: tuple[int, int] = (0, 0),
    stats_columns: tuple[int, ...] = (),
) -> Codelet:
    return _codelet_of(Contract(generator, operands, records, products, stats_columns))


@functools.lru_cache(maxsize=256)
def with_program(codelet: Codelet, program: Program | None) -> Codelet:
    """A codelet that makes scores, or one of the same name that also runs a program on them."""
    return (
        codelet if program is None else _codelet_of(CONTRACTS[codelet.name].with_program(program))
    )


def _codelet_of(contract: Contract) -> Codelet:
    """With its implementations for every kind of device."""
    codelet = contract.declare()
    cuda.attach(codelet, contract)
    photonic.attach(codelet, contract)
    return codelet


def _state(name: str, mode: str, axes: str) -> Operand:
    return Operand(name, mode, axes, "state")


_Q = Operand("q", "r", "bhqd")
_K, _V = Operand("k", "r", "bgkd", "stored"), Operand("v", "r", "bgke", "stored")
_OUT = Operand("out", "w", "bhqe")
_SAVED = (
    Operand("out", "r", "bhqe"),
    Operand("dout", "r", "bhqe"),
    _state("stats", "r", "bhqs"),
    Operand("dlse", "r", "bhq1", "state", optional=True),
)
_TABLE = Operand("table", "r", "bt", "index", optional=True)
_CHANGES = (
    Operand("mask", "r", "bhqk", "bool", optional=True, broadcasts=True),
    Operand("bias", "r", "bhqk", "float", optional=True, broadcasts=True),
)
_SEED = Operand("seed", "r", "1", "int64", optional=True)
_SEQUENCES = Operand("sequences", "r", "uw", "int64", optional=True)
_TILE = Visibility, Scoring, Origin, Paging

qk = _declare(
    staged.qk,
    (_Q, _K, _state("scores", "w", "bhqk"), _TABLE, *_CHANGES, _SEQUENCES),
    (*_TILE, Hooks),
    products=(1, 0),
)

softmax = _declare(
    staged.softmax,
    (_state("scores", "rw", "bhqk"), _state("stats", "rw", "bhqs"), _SEED, _SEQUENCES),
    (Visibility, Scoring, Origin, Chain),
    stats_columns=(STATS,),
)

pv = _declare(
    staged.pv,
    (
        _state("weights", "r", "bhqk"),
        _V,
        _state("stats", "r", "bhqs"),
        _state("partial", "rw", "bhqe"),
        _TABLE,
        _SEQUENCES,
    ),
    (*_TILE, Chain, Purpose),
    products=(0, 1),
    stats_columns=(STATS,),
)

flash, decode = (
    _declare(
        generator,
        (_Q, _K, _V, _OUT, _state("stats", "w", "bhqs"), _TABLE, *_CHANGES, _SEED, _SEQUENCES),
        (*_TILE, Purpose, Hooks),
        products=(1, 1),
        stats_columns=(1, FINAL_STATS, STATS),
    )
    for generator in (fused.flash, fused.decode)
)

merge = _declare(
    merging.merge,
    (
        _state("partials", "r", "rbhqe"),
        _state("stats", "r", "rbhqs"),
        _OUT,
        _state("final_stats", "w", "bhqf"),
        Operand("sinks", "r", "1h11", "float", optional=True),
    ),
    stats_columns=(STATS,),
)

absorb = _declare(
    merging.absorb,
    (
        _state("partials", "r", "rbhqe"),
        _state("stats", "r", "rbhqs"),
        _state("joined", "rw", "bhqe"),
        _state("joined_stats", "rw", "bhqs"),
    ),
    stats_columns=(STATS,),
)

reopen = _declare(
    merging.reopen,
    (
        Operand("out", "r", "bhqe"),
        Operand("lse", "r", "bhq1", "float"),
        _state("partial", "w", "bhqe"),
        _state("stats", "w", "bhqs"),
    ),
    stats_columns=(STATS,),
)

backward = _declare(
    gradients.backward,
    (
        *(_Q, Operand("k", "r", "bgkd"), Operand("v", "r", "bgke"), *_SAVED),
        *(_state("dq", "rw", "bhqd"), _state("dk", "rw", "bgkd"), _state("dv", "rw", "bgke")),
        Operand("dbias", "rw", "bhqk", "state", optional=True, broadcasts=True),
        *(_TABLE, *_CHANGES, _SEED, _SEQUENCES),
    ),
    (*_TILE, Hooks),
    products=(3, 2),
    stats_columns=(FINAL_STATS,),
)

sink_gradient = _declare(
    gradients.sink_gradient,
    (*_SAVED, Operand("sinks", "r", "1h11", "float"), Operand("dsinks", "w", "1h11", "float")),
    stats_columns=(FINAL_STATS,),
)

merge_gradient = _declare(
    gradients.merge_gradient,
    (
        *_SAVED,
        *(Operand("part", "r", "bhqe"), Operand("part_lse", "r", "bhq1", "float")),
        *(Operand("dpart", "w", "bhqe"), Operand("dpart_lse", "w", "bhq1", "float")),
    ),
    stats_columns=(FINAL_STATS,),
)

total = _declare(
    merging.total, (_state("parts", "r", "rbhqc"), Operand("out", "w", "bhqc", "float"))
)
