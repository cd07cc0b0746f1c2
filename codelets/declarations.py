"""The five attention codelets: their operands, footprints and costs, and their CPU kernels.

Kernels use raw pointers and check nothing. So each codelet states its operands here, and `can_run`
refuses at submission any task that does not match them.

Axes: b batch, h query heads, g key heads (a divisor of h), q queries, k keys, d head size,
e value size, r runs of keys, s statistics. See `startile.kernels.tile` for the state between
stages, and for `diagonal`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from startile.kernels.cpu import attention as kernels
from startile.kernels.cpu import jit, target
from startile.kernels.tile import DTYPES, STATS, Visibility, state_dtype
from startile.runtime import Bucket, Codelet, Work

MAX_HEAD_SIZE = 1 << 20

Shapes = tuple[tuple[int, ...], ...]
Dtypes = tuple[np.dtype[Any], ...]
Args = Mapping[str, Any]

_ARG_TYPES: dict[str, type] = {"scale": float, "diagonal": int, "first": bool}
_FLOPS_PER_WEIGHT = 24
"""An exponential with its maximum and sum, in the multiply-adds that would take as long."""


@dataclass(frozen=True, slots=True)
class _Operand:
    name: str
    mode: str
    axes: str
    is_state: bool = False


@dataclass(frozen=True, slots=True)
class _Stage:
    generator: Callable[..., None]
    operands: tuple[_Operand, ...]
    args: tuple[str, ...]
    stats_columns: tuple[int, ...] = (STATS,)

    def declare(self) -> Codelet:
        modes = [operand.mode for operand in self.operands]
        codelet = Codelet(self.generator.__name__, modes, footprint=self.footprint, cost=self.cost)
        codelet.__doc__ = self.generator.__doc__
        add_cpu = codelet.implementation(
            "cpu",
            name=target.host().unit.name,
            can_run=self.can_run,
            version=jit.source_version(),
            compiles=True,
        )
        add_cpu(self.compile)
        return codelet

    def compile(self, dtypes: Dtypes, cache: Path | None) -> jit.Kernel:
        arrays = tuple((d.name, len(o.axes)) for d, o in zip(dtypes, self.operands, strict=True))
        scalars = tuple((name, float if _ARG_TYPES[name] is float else int) for name in self.args)
        return jit.load(jit.Variant(self.generator, arrays, scalars, target.host()), cache)

    def can_run(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> bool | str:
        if set(args) != set(self.args):
            return f"args must be {list(self.args)}, not {list(args)}"
        for name, value in args.items():
            if type(value) is not _ARG_TYPES[name]:
                return f"{name} must be of type {_ARG_TYPES[name].__name__}, not {value!r}"
        if abs(args.get("diagonal", 0)) >= 1 << 60:
            return "diagonal is out of range"

        lengths = {"1": 1}
        for operand, shape, dtype in zip(self.operands, shapes, dtypes, strict=True):
            if not isinstance(dtype, np.dtype) or dtype.name not in DTYPES or not dtype.isnative:
                return f"{operand.name} must be one handle of {', '.join(DTYPES)}"
            if state_dtype(dtypes[0]) != (dtype if operand.is_state else state_dtype(dtype)):
                return (
                    f"{operand.name} cannot be {dtype} when {self.operands[0].name} is {dtypes[0]}"
                )
            if len(shape) != len(operand.axes) or any(
                lengths.setdefault(axis, n) != n
                for axis, n in zip(operand.axes, shape, strict=True)
            ):
                return f"{operand.name} is {shape}, but its axes {operand.axes!r} are {lengths}"
        if "g" in lengths and (not lengths["g"] or lengths["h"] % lengths["g"]):
            return f"{lengths['g']} key heads do not divide {lengths['h']} query heads"
        if "s" in lengths and lengths["s"] not in self.stats_columns:
            return f"stats has {lengths['s']} columns, not one of {self.stats_columns}"
        if max(lengths.get("d", 0), lengths.get("e", 0)) > MAX_HEAD_SIZE:
            return f"head sizes go up to {MAX_HEAD_SIZE:,}"
        if lengths.get("k", 0) >= 1 << 48:
            return "a tile holds fewer than 2**48 keys"
        return True

    def footprint(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> Bucket:
        """Visible work in powers of two, so that a growing cache does not add a model per token."""
        lengths = self._lengths(shapes)
        pairs, whole = self._pairs(lengths, args), self._pairs(lengths, {})
        sizes = [lengths[axis] for axis in "de" if axis in lengths]
        work = {"queries": _power_of_two(lengths["q"]), "pairs": _power_of_two(pairs)}
        return Bucket({"sizes": sizes, "masked": pairs < whole} | work)

    def cost(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> Work:
        lengths = self._lengths(shapes)
        flops_per_pair = 2 * (lengths.get("d", 0) + lengths.get("e", 0)) or _FLOPS_PER_WEIGHT
        nbytes = sum(math.prod(s) * d.itemsize for s, d in zip(shapes, dtypes, strict=True))
        return Work(self._pairs(lengths, args) * flops_per_pair, nbytes)

    def _lengths(self, shapes: Shapes) -> dict[str, int]:
        pairs = zip(self.operands, shapes, strict=True)
        return {a: n for operand, shape in pairs for a, n in zip(operand.axes, shape, strict=True)}

    @staticmethod
    def _pairs(lengths: dict[str, int], args: Args) -> int:
        """Visible (query, key) pairs, or for `merge` (query, run) pairs."""
        columns = lengths["k" if "k" in lengths else "r"]
        visible = Visibility.of(lengths["q"], columns, args.get("diagonal"))
        return lengths["b"] * lengths["h"] * visible.pairs


def _power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _state(name: str, mode: str, axes: str) -> _Operand:
    return _Operand(name, mode, axes, is_state=True)


_Q, _K, _V = _Operand("q", "r", "bhqd"), _Operand("k", "r", "bgkd"), _Operand("v", "r", "bgke")
_OUT = _Operand("out", "w", "bhqe")

qk = _Stage(kernels.qk, (_Q, _K, _state("scores", "w", "bhqk")), ("scale", "diagonal")).declare()

softmax = _Stage(
    kernels.softmax,
    (_state("scores", "rw", "bhqk"), _state("stats", "rw", "bhqs")),
    ("diagonal", "first"),
).declare()

pv = _Stage(
    kernels.pv,
    (
        _state("weights", "r", "bhqk"),
        _V,
        _state("stats", "r", "bhqs"),
        _state("partial", "rw", "bhqe"),
    ),
    ("diagonal", "first"),
).declare()

merge = _Stage(
    kernels.merge,
    (
        _state("partials", "r", "rbhqe"),
        _state("stats", "r", "rbhqs"),
        _OUT,
        _state("lse", "w", "bhq1"),
    ),
    (),
).declare()

flash = _Stage(
    kernels.flash,
    (_Q, _K, _V, _OUT, _state("stats", "w", "bhqs")),
    ("scale", "diagonal"),
    stats_columns=(1, STATS),
).declare()
