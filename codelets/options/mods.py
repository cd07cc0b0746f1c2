"""The program of a call: its `softcap`, its `score_mod` and `mask_mod`, and its `alibi`, in turn.

A new option that changes scores is a formula here, which every device can then run.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from startile.kernels.expressions.building import Builder, Expr
from startile.kernels.expressions.functions import minimum, real
from startile.kernels.expressions.program import Program
from startile.kernels.expressions.sparsity import BlockSize

CAPTURED = "captured"
"""With its number, the name of a captured array among a call's inputs."""


class Source(NamedTuple):
    """A user's two functions, as they were traced."""

    text: str
    integers: tuple[int, ...]
    reals: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Mods:
    program: Program
    args: dict[str, Any] = field(compare=False)
    """The program's numbers, and the size of a block in its table."""
    key: str
    """Of the `args`. It tells 0.0 from -0.0, and takes a NaN for itself."""

    @classmethod
    def of(cls, source: Source | None, softcap: float | None, has_alibi: bool) -> "Mods | None":
        if source is None and softcap is None and not has_alibi:
            return None
        text, integers, reals = source or Source("", (), ())
        program = _combined(text, None if softcap is None else len(reals), has_alibi)
        args: dict[str, Any] = {f"int{n}": int(x) for n, x in enumerate(integers)}
        args |= {f"real{n}": float(x) for n, x in enumerate((*reals, softcap)) if x is not None}
        return cls(program, args, repr(args))

    def in_blocks(self, size: BlockSize) -> "Mods":
        return replace(self, args=(args := self.args | size._asdict()), key=repr(args))


@functools.lru_cache(maxsize=256)
def _combined(text: str, softcap_number: int | None, has_alibi: bool) -> Program:
    builder, users = Builder(), Program.of(text)
    score = original = builder.input("score")
    if softcap_number is not None:
        cap = builder.node("number", "real", detail=str(softcap_number))
        score = real("tanh", score * (1.0 / cap)) * cap
    outputs = builder.include(users, score=score)[1]
    score = outputs.pop("score", score)
    if has_alibi:
        score = score - _slope(builder, len(users.ranks)) * _distance(builder)
    is_changed = score.place != original.place or "score_is_valid" in outputs
    return builder.finish(outputs | {"score": score} if is_changed else outputs)


def _slope(builder: Builder, array: int) -> Expr:
    """From an array of (batch, heads), whose first axis broadcasts."""
    batch, head = builder.input("batch"), builder.input("head")
    row, has_row = builder.index(array, 0, minimum(batch, builder.length(array, 0) - 1))
    column, has_column = builder.index(array, 1, head)
    return builder.load(array, "real", has_row & has_column, [row, column])


def _distance(builder: Builder) -> Expr:
    return abs(builder.input("query") - builder.input("key"))
