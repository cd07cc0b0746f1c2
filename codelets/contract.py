"""A kernel's contract: the operands that it takes, and from those its checks, footprint and cost.

Kernels use raw pointers and trust their caller. So `can_run` refuses, at submission, any task whose
operands or args would let a kernel step outside an array. Only the contents of the page table and
of the table of sequences are left for the kernel to check.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from startile.codelets import narrowing
from startile.codelets.tiling.args import ROUTE_ARGS, TILE_ARGS
from startile.kernels.cache import source_version
from startile.kernels.codegen import target
from startile.kernels.cpu import fused, kernel
from startile.kernels.cpu.programs import entry
from startile.kernels.expressions.program import CAPTURED_DTYPES, Program
from startile.kernels.expressions.sparsity import BlockSize
from startile.kernels.storage import SCALED, row_length
from startile.kernels.tile import (
    DTYPES,
    FINAL_STATS,
    MAX_HEAD_SIZE,
    MAX_LENGTH,
    OPEN,
    PRECISIONS,
    SequenceRow,
    Visibility,
    dtype_name,
    power_of_two,
    state_dtype,
)
from startile.runtime import Bucket, Codelet, Device, Work

Shapes = tuple[Any, ...]
Dtypes = tuple[Any, ...]
Args = Mapping[str, Any]
Kind = Literal["input", "state", "float", "stored", "index", "captured", "bool", "uint8", "int64"]

CONTRACTS: dict[str, "Contract"] = {}
"""The contract of each declared codelet with no program, by the codelet's name."""

TAKES_NO_PROGRAM = "it takes no softcap, alibi, score_mod or mask_mod"

_KINDS = {
    **{name: (name,) for name in ("bool", "uint8", "int64")},
    "index": ("int64", "int32"),
    "stored": (*DTYPES, *SCALED),
    "captured": (*CAPTURED_DTYPES,),
}
_FLOPS_PER_ELEMENT = 24
"""An exponential with its maximum and sum, in the multiply-adds that would take as long."""


@dataclass(frozen=True, slots=True)
class Operand:
    """`axes` has a letter for each axis, or "1". A letter has one length throughout a task.

    `kind` is its dtype: one that computes as the first operand's does ("input"), exactly the one
    that they compute in ("state"), any "float", any that keys are "stored" in, an "index" of 32 or
    64 bits, any that a program may have "captured", or a dtype's name. An `optional` operand is a
    list of one handle or none, and its axes may have length 1 if it `broadcasts`.
    """

    name: str
    mode: str
    axes: str
    kind: Kind = "input"
    optional: bool = False
    broadcasts: bool = False

    def accepts(self, dtype: Any, first: np.dtype[Any]) -> bool:
        """Whether the operand may have this dtype, when the first operand has dtype `first`."""
        if not isinstance(dtype, np.dtype) or not dtype.isnative:
            return False
        if self.kind in _KINDS:
            return dtype_name(dtype) in _KINDS[self.kind]
        wide = {"input": state_dtype(dtype), "state": dtype, "float": state_dtype(first)}
        return dtype_name(dtype) in DTYPES and wide[self.kind] == state_dtype(first)

    def axes_in(self, is_paged: bool, is_ragged: bool) -> str:
        """Its axes in one form of task. "?" is a length that the kernel checks for itself.

        With a page table, K and V are (pages, heads, slots, size).
        """
        if is_paged and self.axes.startswith("bgk"):
            return "pgn" + self.axes[3:]
        if is_ragged and self.broadcasts:
            return "?h" + self.axes[2:].replace("qk", "??")
        return "?t" if is_ragged and self.name == "table" else self.axes

    def usual_dtype(self, first: np.dtype[Any]) -> str:
        """The dtype that an absent operand is compiled with. It is the likeliest one, so that
        giving the operand seldom needs another compilation."""
        if self.kind in _KINDS:
            return _KINDS[self.kind][0]
        return dtype_name(state_dtype(first) if self.kind == "state" else first)


@dataclass(frozen=True, slots=True)
class Contract:
    """The description of one kernel, from which its codelet is made."""

    generator: Callable[..., None]
    operands: tuple[Operand, ...]
    records: tuple[type, ...] = ()
    """The named tuples of scalars that the generator takes after its operands."""
    products: tuple[int, int] = (0, 0)
    """How many matrix products run over the head size, and how many over the value size."""
    stats_columns: tuple[int, ...] = ()
    """The numbers of columns that `stats` may have."""
    program: Program | None = None
    """It changes the scores. Its operands come last: see `with_program`."""

    def with_program(self, program: Program) -> "Contract":
        """It also takes the captured arrays, a block table if there is one, and the gradient of
        each learned array, with its elements in a row."""
        own = (
            *(
                Operand(f"captured{n}", "r", "?" * x, "captured")
                for n, x in enumerate(program.ranks)
            ),
            Operand("blocks", "r", "????", "uint8", optional=True),
            *(Operand(f"dcaptured{n}", "rw", "?", "state") for n in program.learned),
        )
        return dataclasses.replace(self, operands=self.operands + own, program=program)

    def declare(self) -> Codelet:
        """Make the codelet, with its CPU implementations."""
        modes = [operand.mode for operand in self.operands]
        name, unit = self.generator.__name__, target.host().unit.name
        codelet = Codelet(
            name, modes, can_run=self.can_run, footprint=self.footprint, cost=self.cost
        )
        codelet.__doc__ = self.generator.__doc__
        CONTRACTS.setdefault(name, self)
        codelet.skips_unwritten = True  # A tile's state before its first stage, and unused pages.
        add_cpu = codelet.implementation(
            "cpu",
            name=unit,
            version=source_version("cpu"),
            compiles=True,
            can_run=self._can_widen if any(self.products) else None,
        )
        add_cpu(self.compile)
        if any(self.products):
            add_cpu = codelet.implementation(
                "cpu",
                name="bfloat16",
                version=source_version("cpu"),
                compiles=True,
                can_run=self._can_narrow,
            )
            add_cpu(self._compile_narrowed)
        return codelet

    def compile(
        self, dtypes: Dtypes, cache: Path | None, on: target.Target | None = None
    ) -> kernel.Kernel:
        given = {operand.name: dtype_name(dtype) for operand, dtype in self._given(dtypes)}
        arrays = tuple(
            (given.get(o.name) or o.usual_dtype(dtypes[0]), len(o.axes)) for o in self.operands
        )
        fields = self.generator, arrays, self.records, on or target.host()
        if self.program is None:
            return kernel.load(kernel.Variant(*fields), cache)
        is_narrow = self.generator is fused.decode
        return entry.load(entry.ProgramVariant(*fields, self.program, is_narrow), cache)

    def _compile_narrowed(self, dtypes: Dtypes, cache: Path | None) -> kernel.Kernel:
        on = dataclasses.replace(target.host(), pairs=target.host_pairs())
        return self.compile(dtypes, cache, narrowing.checked(on, cache) if on.pairs else on)

    def _can_narrow(self, shapes: Shapes, dtypes: Dtypes, args: Args, device: Device) -> bool | str:
        given = self.factor_dtype(dtypes), args.get("precision", "auto"), device
        return narrowing.why_not_narrowed(self.generator.__name__, *given) or True

    def _can_widen(self, shapes: Shapes, dtypes: Dtypes, args: Args, device: Device) -> bool | str:
        is_narrowed = self._can_narrow(shapes, dtypes, args, device) is True
        return "this processor multiplies it in bfloat16" if is_narrowed else True

    def can_run(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> bool | str:
        """True, or the first problem with the task. Each check relies on those before it."""
        problems = (
            self._bad_args(args),
            self._bad_dtypes(dtypes),
            self._bad_shapes(shapes, dtypes, args),
        )
        return next(itertools.chain(*problems), True)

    def footprint(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> Bucket:
        """The key of a task's performance model. Work is rounded to a power of two, so that a
        growing cache does not add a model for each token."""
        lengths = self.lengths(shapes, args)
        pairs, whole = self.pairs(lengths, args), self.pairs(lengths, {})
        group = lengths["h"] // lengths["g"] if "g" in lengths else 1
        # A ragged task is filed under the mean length of its sequences.
        queries = lengths["q"] * lengths["b"] // lengths["u"] if "u" in lengths else lengths["q"]
        key = {
            "sizes": [lengths[axis] for axis in "de" if axis in lengths],
            "queries": power_of_two(queries * group),
            "pairs": power_of_two(pairs),
        }
        key |= {"ragged": True} if "u" in lengths else {"masked": pairs < whole}
        key |= {"late": True} if args.get("late") else {}
        return Bucket(key | {"program": self.program.name} if self.program else key)

    def cost(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> Work:
        lengths = self.lengths(shapes, args)
        over_d, over_e = self.products
        flops = 2 * (over_d * lengths.get("d", 0) + over_e * lengths.get("e", 0))
        if "u" in lengths:  # No more keys are read than there are pairs.
            keys = lengths["k"] * lengths["u" if "t" in lengths else "b"]
            lengths["k"] = min(keys, args.get("pairs", 0)) // lengths["b"]
        nbytes = sum(
            math.prod(shape if operand.broadcasts else map(lengths.__getitem__, operand.axes))
            * dtype.itemsize
            for (operand, shape), (_, dtype) in zip(
                *map(self._given, (shapes, dtypes)), strict=True
            )
            if "?" not in operand.axes  # A task reads little of what its program has captured.
        )
        return Work(self.pairs(lengths, args) * (flops or _FLOPS_PER_ELEMENT), nbytes)

    def factor_dtype(self, dtypes: Dtypes) -> str:
        """The dtype of q, k, v and dout, in a kernel that has products, if they share one that
        computes as the first operand's does. Otherwise the state's dtype."""
        factors = ("q", "k", "v", "dout") if any(self.products) else ()
        names = {dtype_name(dtype) for o, dtype in self._given(dtypes) if o.name in factors}
        wide = dtype_name(state_dtype(dtypes[0]))
        is_shared = len(names) == 1 and wide == "float32" and names <= {"float16", "bfloat16"}
        return names.pop() if is_shared else wide

    def _given(self, column: tuple[Any, ...]) -> Iterator[tuple[Operand, Any]]:
        """The operands that are present, each with its shape or dtype."""
        for operand, item in zip(self.operands, column, strict=True):
            if not operand.optional:
                yield operand, item
            elif item:
                yield operand, item[0]

    def _shaped(self, shapes: Shapes) -> list[tuple[Operand, str, tuple[int, ...]]]:
        """The operands that are present, each with its axes and its shape."""
        given = list(self._given(shapes))
        names = {operand.name for operand, _ in given}
        return [(o, o.axes_in("table" in names, "sequences" in names), x) for o, x in given]

    def lengths(self, shapes: Shapes, args: Args) -> dict[str, int]:
        """The length of each axis, by its letter. Only a ragged task has a "u"."""
        lengths = {"1": 1}
        for operand, axes, shape in self._shaped(shapes):
            if not operand.broadcasts:
                known = axes[:-1] if operand.kind == "stored" else axes  # Rows may have scales.
                lengths = dict(zip(known, shape, strict=False)) | lengths
        lengths.pop("?", None)
        if "u" in lengths:
            return {"q": 0, "k": lengths.get("t", 0) * lengths.get("n", 0)} | lengths
        if self.records:
            lengths |= {"q": args.get("queries", 0), "k": args.get("keys", 0)}
        return lengths

    def pairs(self, lengths: dict[str, int], args: Args) -> int:
        """How many (query, key) pairs a task computes. For a kernel that takes no keys, how many
        elements it reads."""
        if not self.records:
            return math.prod(lengths.get(axis, 1) for axis in "rbhqec")
        if "u" in lengths:
            return lengths["h"] * int(args.get("pairs", 0))
        limits = {name: args[name] for name in Visibility._fields[2:] if name in args}
        pairs = Visibility(lengths["q"], lengths["k"], **limits).pairs
        return round(lengths["b"] * lengths["h"] * pairs * float(args.get("density", 1)))

    def _bad_args(self, args: Args) -> Iterator[str]:
        numbers = self.program.numbers if self.program else {}
        known = TILE_ARGS | numbers if self.records else ROUTE_ARGS
        for name, value in args.items():
            if name not in known:
                yield f"{name!r} is not one of its args, {list(known)}"
            elif type(value) is not type(known[name]):
                yield f"{name} must be of type {type(known[name]).__name__}, not {value!r}"
            elif name in numbers:
                continue
            elif type(value) is int and not (low := _LOWEST.get(name, -OPEN)) <= value <= OPEN:
                yield f"{name} must be from {low} to 2**60, not {value}"
            elif name == "precision" and value not in PRECISIONS:
                yield f"precision={value!r} is not one of {', '.join(PRECISIONS)}"

    def _bad_dtypes(self, dtypes: Dtypes) -> Iterator[str]:
        for operand, dtype in zip(self.operands, dtypes, strict=True):
            listed = dtype if isinstance(dtype, tuple) else (dtype,)
            if isinstance(dtype, tuple) != operand.optional or len(listed) > 1:
                form = "a list of one handle or none" if operand.optional else "one handle"
                yield f"{operand.name} must be {form}"
            if listed and not operand.accepts(listed[0], dtypes[0]):
                first = f"{self.operands[0].name} is {dtypes[0]}"
                yield f"{operand.name} cannot be {listed[0]} when {first}"

    def _bad_shapes(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> Iterator[str]:
        lengths, given = self.lengths(shapes, args), dict(self._given(dtypes))
        for operand, axes, shape in self._shaped(shapes):
            wanted = lengths
            if operand.kind == "stored":
                wanted = lengths | {axes[-1]: row_length(given[operand], lengths.get(axes[-1], 0))}
            if len(shape) != len(axes) or any(
                axis != "?" and n != wanted.get(axis) and not (n == 1 and operand.broadcasts)
                for axis, n in zip(axes, shape, strict=True)
            ):
                yield f"{operand.name} is {shape}, but its axes {axes!r} are {lengths}"
        if "g" in lengths and (not lengths["g"] or lengths["h"] % lengths["g"]):
            yield f"{lengths['g']} key heads do not divide {lengths['h']} query heads"
        if "s" in lengths and lengths["s"] not in self.stats_columns:
            yield f"stats has {lengths['s']} columns, not one of {self.stats_columns}"
        if lengths.get("f", 1) not in (1, FINAL_STATS):
            yield f"final_stats has {lengths['f']} columns, not 1 or {FINAL_STATS}"
        if "u" in lengths:
            yield from _bad_ragged(lengths, args)
        if max(lengths["q"], lengths.get("k", 0)) > MAX_LENGTH:
            yield "a tile holds up to 2**48 queries and keys"
        if max(lengths.get("d", 0), lengths.get("e", 0)) > MAX_HEAD_SIZE:
            yield f"head sizes go up to {MAX_HEAD_SIZE:,}"
        if "t" in lengths and "u" not in lengths and lengths["k"]:
            last_slot = args.get("first_slot", 0) + args.get("step", 1) * (lengths["k"] - 1)
            if last_slot >= min(OPEN, lengths["t"] * lengths["n"]):
                yield f"its keys run past the {lengths['t']} pages of its table"


def _bad_ragged(lengths: Mapping[str, int], args: Args) -> Iterator[str]:
    if not lengths["u"] or lengths["w"] != len(SequenceRow._fields):
        yield f"sequences must have at least one row, with the columns {SequenceRow._fields}"
    if lengths["b"] not in (1, lengths["u"]):
        yield f"the batch is {lengths['b']}, and must be 1 or the {lengths['u']} sequences"
    if args.get("step", 1) != 1 or args.get("key_phase"):
        yield "with sequences it takes no step or key_phase"


_LOWEST = {"step": 1, "segment": 1, "first_slot": 0, "query_phase": 0, "pairs": 0}
_LOWEST |= dict.fromkeys(BlockSize._fields, 1)
