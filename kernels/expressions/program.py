"""A program: a list of nodes, each of which is one operation on earlier ones.

A value is a "bool", an "int" of 64 bits, or a "real" in the dtype of the scores. The operands of
an operation have one kind, unless the table says otherwise.

| Operation | Detail | Its value |
|---|---|---|
| input | a name in `INPUTS` | what the kernel gives for this query and key |
| literal | its text | a number that is compiled in |
| number | an index | one that each task is given, so that it may change with no new kernel |
| length | array, axis | of a captured array |
| load | array | (bool, int...): an element of a captured array if the bool holds, and else zero |
| convert | | its operand, which must fit. A real is rounded toward zero |
| where | | (bool, a, b) |
| add, sub, mul, neg, abs, lt, le, eq | | on ints or reals. Ints wrap around |
| and, or, xor | | on ints or bools |
| min, max | | on ints |
| floordiv | | on ints. The divisor must not be 0 or -1 |
| shl, shr | | on ints, keeping the sign. The count must be from 0 to 63 |
| div, detach, and each of `ELEMENTARY` | | on reals. No gradient passes `detach` |
| output | a name | its operand, for the kernel to take |
| accumulate | array | (real, bool, int...): adds to an element's gradient if the bool holds |

`building.py` guards every operand that must be in a range, so no back end checks anything.
A program's text has a line for each node: its operation, kind, detail and operands.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable
from enum import Flag, auto
from typing import NamedTuple

MOST_NODES = 4096
CAPTURED_DTYPES = {
    "bool": "bool",
    **{f"{sign}int{bits}": "int" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), "real"),
}
"""Each with the kind of value that it gives."""


class Varies(Flag):
    """What a value depends on, so that a kernel can work it out as seldom as possible."""

    BATCH = auto()
    HEAD = auto()
    QUERY = auto()
    KEY = auto()
    DIAGONAL = auto()
    """On the query less the key, and on neither in any other way."""
    SCORE = auto()

    @property
    def stage(self) -> "Varies":
        """One of the last four, where `SCORE` stands for any mixture, or else none."""
        within_head = self & ~(Varies.BATCH | Varies.HEAD)
        return within_head if len(within_head) < 2 else Varies.SCORE


UNIFORM = Varies(0)

INPUTS = {
    "batch": ("int", Varies.BATCH),
    "head": ("int", Varies.HEAD),
    "query": ("int", Varies.QUERY),
    "key": ("int", Varies.KEY),
    "score": ("real", Varies.SCORE),
    # Only a backward pass has these: see `derivatives.py`.
    "saved": ("real", Varies.SCORE),
    "gradient": ("real", Varies.SCORE),
    "is_seen": ("bool", Varies.SCORE),
}
ELEMENTARY = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "pow", "floor", "rint", "erf",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "fmod",
)  # fmt: skip
"""They have their names and meanings in C."""

_SIGNS = {"add": (1, 1), "neg": (-1,), **dict.fromkeys(("sub", "lt", "le", "eq"), (1, -1))}


class Node(NamedTuple):
    operation: str
    kind: str
    detail: str
    operands: tuple[int, ...]

    @property
    def array(self) -> int:
        return int(self.detail.partition(",")[0])

    @property
    def axis(self) -> int:
        return int(self.detail.partition(",")[2])

    @property
    def literal(self) -> bool | int | float:
        if self.kind == "bool":
            return self.detail == "True"
        return int(self.detail) if self.kind == "int" else float(self.detail)

    @property
    def argument(self) -> str:
        """The name that a number has among a task's args."""
        return self.kind + self.detail


class Program:
    """Its outputs are "score", "mask" or both. Beside either may be "score_is_valid" or
    "mask_is_valid", which is false for an index out of range or a division of integers by zero."""

    def __init__(self, text: str) -> None:
        self.text, self.nodes = text, [*map(_parse, text.splitlines())]
        self.name = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        self.outputs = {x.detail: x.operands[0] for x in self._all("output")}
        self.numbers = {x.argument: 0 if x.kind == "int" else 0.0 for x in self._all("number")}
        """By name, each with a zero of its type."""
        ranks = {x.array: len(x.operands) - 1 for x in self._all("load")}
        self.ranks = [ranks[array] for array in range(len(ranks))]
        """How many axes each captured array has."""
        self.accumulations = [n for n, x in enumerate(self.nodes) if x.operation == "accumulate"]
        self.learned = sorted({self.nodes[n].array for n in self.accumulations})
        """The captured arrays that get gradients."""
        self.varies = _variation(self.nodes)
        self.needs_origin = "mask" in self.outputs or any(
            self.varies[n] & ~Varies.SCORE for n in self.outputs.values()
        )
        """Whether a task must know where it lies in its call."""
        self.can_fail = any(name.endswith("_is_valid") for name in self.outputs)

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(text: str) -> "Program":
        return Program(text)

    def results(self, *names: str) -> list[int]:
        """The nodes of those of these outputs that it has."""
        return [self.outputs[name] for name in names if name in self.outputs]

    def needed(
        self, results: Iterable[int], is_known: Callable[[int], bool] = lambda n: False
    ) -> list[int]:
        """These nodes and all that they depend on, in order. One that `is_known` needs nothing."""
        found = set(results)
        for n in range(max(found, default=-1), -1, -1):
            if n in found and not is_known(n):
                found.update(self.nodes[n].operands)
        return sorted(found)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"<program {self.name}>"

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self.text,)

    def _all(self, operation: str) -> list[Node]:
        return [node for node in self.nodes if node.operation == operation]


def invalid_program(function: str) -> IndexError:
    return IndexError(
        f"{function} has an index out of range for a captured array, or divides an integer by zero"
    )


def _parse(line: str) -> Node:
    operation, kind, detail, *operands = line.split()
    return Node(operation, kind, detail, (*map(int, operands),))


def _variation(nodes: list[Node]) -> list[Varies]:
    """A sum of integers in which query and key cancel varies with the diagonal. So does a
    comparison of two sums whose difference is one."""
    found: list[Varies] = []
    slopes: dict[int, tuple[int, int]] = {}  # Of the integers that are linear in query and key.
    for n, (operation, kind, detail, operands) in enumerate(nodes):
        varies = INPUTS[detail][1] if operation == "input" else UNIFORM
        for operand in operands:
            varies |= found[operand]
        if kind == "int" and (operation == "input" or not varies.stage):
            slopes[n] = int(Varies.QUERY in varies), int(Varies.KEY in varies)
        elif operation in _SIGNS and all(operand in slopes for operand in operands):
            terms = [*zip(_SIGNS[operation], operands, strict=True)]
            query, key = (sum(sign * slopes[x][axis] for sign, x in terms) for axis in (0, 1))
            if kind == "int":
                slopes[n] = query, key
            if query == -key != 0:
                varies = varies & (Varies.BATCH | Varies.HEAD) | Varies.DIAGONAL
        found.append(varies)
    return found
