"""Making programs: arithmetic on an `Expr` adds nodes, and promotes kinds as PyTorch does.

`torch.compile` runs this code while it traces a model, so it keeps to plain Python.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from startile.kernels.expressions.program import INPUTS, Program

Operand: TypeAlias = "Expr | float"
"""A Python number becomes a literal."""

_KINDS = ("bool", "int", "real")
_LARGEST_INTEGER = 2.0**62


class Builder:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._places: dict[str, int] = {}
        self._guards: dict[int, Expr] = {}

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def node(self, operation: str, kind: str, *operands: "Expr", detail: str = "-") -> "Expr":
        """A node that is like an earlier one is that one."""
        line = " ".join([operation, kind, detail, *[str(x.place) for x in operands]])
        if line not in self._places:
            self._places[line] = len(self.lines)
            self.lines.append(line)
        return Expr(self, self._places[line], kind)

    def input(self, name: str) -> "Expr":
        return self.node("input", INPUTS[name][0], detail=name)

    def literal(self, number: float) -> "Expr":
        kind = "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "real"
        return self.node("literal", kind, detail=repr(number))

    def length(self, array: int, axis: int) -> "Expr":
        return self.node("length", "int", detail=f"{array},{axis}")

    def index(self, array: int, axis: int, index: "Expr") -> tuple["Expr", "Expr"]:
        """An index counted from the start if it was negative, and whether it is in range."""
        length = self.length(array, axis)
        index = where(index < 0, index + length, index)
        return index, (index >= 0) & (index < length)

    def load(self, array: int, kind: str, is_there: "Expr", indices: Sequence["Expr"]) -> "Expr":
        """`is_there` must be false for any index out of range."""
        return self.node("load", kind, is_there, *indices, detail=str(array))

    def require(self, condition: "Expr") -> None:
        """Make it a condition for the next output to be valid."""
        self._guards[condition.place] = condition

    def output(self, name: str, value: "Expr") -> None:
        self.node("output", value.kind, value, detail=name)
        guards, self._guards = [*self._guards.values()], {}
        if guards:
            self.node("output", "bool", reduced(Expr.__and__, guards), detail=f"{name}_is_valid")

    def include(self, program: Program, **inputs: "Expr") -> tuple[list["Expr"], dict[str, "Expr"]]:
        """Add a program's nodes, with these in place of its inputs. Returns the new node for each
        of the old, and what would have been its outputs."""
        made: list[Expr] = []
        for operation, kind, detail, places in program.nodes:
            operands = [made[place] for place in places]
            if operation == "input" and detail in inputs:
                made.append(inputs[detail])
            elif operation == "output":
                made.append(operands[0])
            else:
                made.append(self.node(operation, kind, *operands, detail=detail))
        return made, {name: made[place] for name, place in program.outputs.items()}

    def finish(self, outputs: Mapping[str, "Expr"]) -> Program:
        for name, value in outputs.items():
            self.output(name, value)
        return Program.of(self.text)


class Expr:
    """One value of a program. Compare two with `equals`."""

    def __init__(self, builder: Builder, place: int, kind: str) -> None:
        self.builder, self.place, self.kind = builder, place, kind

    def to(self, kind: str) -> "Expr":
        """A real that is NaN or too large for an int becomes a very negative one."""
        if kind == self.kind:
            return self
        if kind == "bool":
            return ~self.equals(0)
        fitting = self
        if self.kind == "real":
            fitting = where(abs(self) < _LARGEST_INTEGER, self, -_LARGEST_INTEGER)
        return self.builder.node("convert", kind, fitting)

    def equals(self, other: Operand) -> "Expr":
        return self._compared("eq", self, other)

    def __add__(self, other: Operand) -> "Expr":
        a, b = promoted(self, other)
        return apply("or" if a.kind == "bool" else "add", a, b)

    def __mul__(self, other: Operand) -> "Expr":
        a, b = promoted(self, other)
        return apply("and" if a.kind == "bool" else "mul", a, b)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> "Expr":
        return apply("sub", self, other, least="int")

    def __rsub__(self, other: float) -> "Expr":
        return apply("sub", other, self, least="int")

    def __truediv__(self, other: Operand) -> "Expr":
        return apply("div", self, other, least="real")

    def __rtruediv__(self, other: float) -> "Expr":
        return apply("div", other, self, least="real")

    def __floordiv__(self, other: Operand) -> "Expr":
        a, b = promoted(self, other, least="int")
        if a.kind == "real":
            return where(b.equals(0), apply("floor", a / b), _real_division(a, b)[0])
        self.builder.require(~b.equals(0))
        is_negation = b.equals(-1)  # The least int over -1 would trap.
        quotient = apply("floordiv", a, where(is_negation | b.equals(0), 1, b))
        return where(is_negation, -quotient, quotient)

    def __mod__(self, other: Operand) -> "Expr":
        a, b = promoted(self, other, least="int")
        return _real_division(a, b)[1] if a.kind == "real" else a - a // b * b

    def __neg__(self) -> "Expr":
        return apply("neg", self, least="int")

    def __abs__(self) -> "Expr":
        return self if self.kind == "bool" else apply("abs", self)

    def __and__(self, other: Operand) -> "Expr":
        return apply("and", *_integral(self, other))

    def __or__(self, other: Operand) -> "Expr":
        return apply("or", *_integral(self, other))

    def __xor__(self, other: Operand) -> "Expr":
        return apply("xor", *_integral(self, other))

    def __invert__(self) -> "Expr":
        return self ^ (True if self.kind == "bool" else -1)

    def __lshift__(self, other: Operand) -> "Expr":
        a, count = _integral(self.to("int") if self.kind == "bool" else self, other)
        return where((count & ~63).equals(0), apply("shl", a, count & 63), 0)

    def __rshift__(self, other: Operand) -> "Expr":
        a, count = _integral(self.to("int") if self.kind == "bool" else self, other)
        return apply("shr", a, where((count & ~63).equals(0), count, 63))

    def __lt__(self, other: Operand) -> "Expr":
        return self._compared("lt", self, other)

    def __le__(self, other: Operand) -> "Expr":
        return self._compared("le", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return self._compared("lt", other, self)

    def __ge__(self, other: Operand) -> "Expr":
        return self._compared("le", other, self)

    def _compared(self, operation: str, a: Operand, b: Operand) -> "Expr":
        return self.builder.node(operation, "bool", *promoted(a, b, least="int"))


def promoted(*operands: Operand, least: str = "bool") -> list[Expr]:
    """The operands, converted to the widest of their kinds."""
    builder = [x.builder for x in operands if isinstance(x, Expr)][0]  # noqa: RUF015
    values = [x if isinstance(x, Expr) else builder.literal(x) for x in operands]
    kind = _KINDS[max([_KINDS.index(kind) for kind in (least, *[x.kind for x in values])])]
    return [x.to(kind) for x in values]


def apply(operation: str, *operands: Operand, least: str = "bool") -> Expr:
    values = promoted(*operands, least=least)
    return values[0].builder.node(operation, values[0].kind, *values)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    condition = condition.to("bool")
    choices = promoted(condition.builder.literal(False), a, b)[1:]
    return condition.builder.node("where", choices[0].kind, condition, *choices)


def reduced(combine: Callable[[Expr, Expr], Expr], items: Sequence[Expr]) -> Expr:
    """The items combined in pairs, so that few operations have to wait for each other."""
    if not (half := len(items) // 2):
        return items[0]
    return combine(reduced(combine, items[:half]), reduced(combine, items[half:]))


def _real_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's `divmod`. It starts from the exact remainder, as a / b may round up to a whole."""
    rest = apply("fmod", a, b)
    quotient, is_past = apply("rint", (a - rest) / b), ~rest.equals(0) & ((rest < 0) ^ (b < 0))
    return where(is_past, quotient - 1.0, quotient), where(is_past, rest + b, rest)


def _integral(a: Operand, b: Operand) -> list[Expr]:
    if (values := promoted(a, b))[0].kind == "real":
        raise TypeError("it takes integers or booleans, and not floats")
    return values
