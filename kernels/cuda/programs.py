"""A program of `kernels/expressions` as source text, which is emulated and compiled like the rest.

The kernels call the functions that are declared here. Each stands for the one of its name that
is written for the variant's program. What varies with no key is worked out once, by `of_row`.
"""

import functools
import linecache
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.cuda import primitives
from startile.kernels.cuda.parameters import Tile
from startile.kernels.cuda.variant import V
from startile.kernels.expressions.evaluation import OPERATIONS
from startile.kernels.expressions.program import ELEMENTARY, UNIFORM, Node, Program, Varies
from startile.kernels.tile import Number

DTYPES = ("bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
"""Those that a captured array may have."""
FROM_LIBDEVICE = {OPERATIONS[name]: name for name in ELEMENTARY}
"""For each function that the emulator takes from NumPy, its name in CUDA's library."""

_CONVERSIONS = {"bool": "{}", "int": "int64({})", "real": "real({})"}
"""Python's own integers, which the emulator would use, do not wrap around."""
_TEMPLATES = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}",
    "abs": "abs({})", "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "and": "{} & {}",
    "or": "{} | {}", "xor": "{} ^ {}", "min": "minimum({}, {})", "max": "maximum({}, {})",
    "floordiv": "{} // {}", "shl": "{} << {}", "shr": "{} >> {}", "where": "where({}, {}, {})",
    "detach": "{}",
}  # fmt: skip


def of_row(batch: Number, head: Number, query: Number, tile: Tile) -> Any:
    """All that the other functions need of a row, given its position and indices in the call."""
    return generated(V.program)["of_row"](batch, head, query, tile)


def mask_of(row: Any, key: Number, tile: Tile) -> Any:
    """The mask, and whether it is valid."""
    return generated(V.program)["mask_of"](row, key, tile)


def score_of(row: Any, key: Number, score: Number, tile: Tile) -> Any:
    """The new score, what the backward pass needs of it, and whether it is valid."""
    return generated(V.program)["score_of"](row, key, score, tile)


def gradient_of(
    row: Any, key: Number, saved: Number, gradient: Number, is_seen: Number, tile: Tile
) -> Any:
    """The gradient of the old score, alone in a tuple. It adds to those of the learned arrays."""
    return generated(V.program)["gradient_of"](row, key, saved, gradient, is_seen, tile)


DECLARED = (of_row, mask_of, score_of, gradient_of)


@functools.lru_cache(maxsize=256)
def generated(program: Program) -> dict[str, Callable[..., Any]]:
    """The functions by name. Their source can be inspected, as the compiler needs."""
    text, filename = "\n".join(_Writer(program).lines()) + "\n", f"<program {program.name}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {"__name__": __name__, "int64": np.int64}
    namespace |= {name: function for function, name in FROM_LIBDEVICE.items()}
    for name in ("atomic_add", "load", "maximum", "minimum", "real", "tanh", "where"):
        namespace[name] = getattr(primitives, name)
    made: dict[str, Any] = {}
    exec(compile(text, filename, "exec"), namespace | {"inf": np.inf, "nan": np.nan}, made)
    return made


class _Writer(NamedTuple):
    program: Program

    def lines(self) -> list[str]:
        program = self.program
        bodies = {
            "mask_of(row, key, tile)": self._results(mask="True", mask_is_valid="True"),
            "score_of(row, key, score, tile)": self._results(
                score="score", saved="score", score_is_valid="True"
            ),
            "gradient_of(row, key, saved, gradient, is_seen, tile)": self._results(
                dscore="gradient"
            ),
        }
        wanted = [*program.outputs.values(), *program.accumulations]
        kept = [n for n in program.needed(wanted, self._is_of_row) if self._is_of_row(n)]
        row = _tuple(["batch", *map(_name, kept)])
        lines = ["def of_row(batch, head, query, tile):", *self._body(program.needed(kept))]
        lines.append(f"    return {row}")
        for signature, results in bodies.items():
            nodes = [x for x in results if isinstance(x, int)]
            nodes += program.accumulations if signature.startswith("gradient_of") else []
            own = [n for n in program.needed(nodes, self._is_of_row) if n not in kept]
            lines += f"def {signature}:", f"    {row} = row", *self._body(own)
            lines.append(f"    return {_tuple(map(_name, results))}")
        return lines

    def _results(self, **otherwise: str) -> list[int | str]:
        return [self.program.outputs.get(name, text) for name, text in otherwise.items()]

    def _is_of_row(self, n: int) -> bool:
        is_value = self.program.nodes[n].operation != "accumulate"
        return is_value and self.program.varies[n].stage in (UNIFORM, Varies.QUERY)

    def _body(self, nodes: list[int]) -> list[str]:
        return [f"    {_name(n)} = {self._value(self.program.nodes[n])}" for n in nodes]

    def _value(self, node: Node) -> str:
        operands = [*map(_name, node.operands)]
        kinds = [self.program.nodes[x].kind for x in node.operands]
        match node.operation, node.kind, *operands:
            case "input", _:
                return node.detail
            case "literal", kind:
                return _CONVERSIONS[kind].format(node.detail)
            case "number", kind:
                place = [*self.program.numbers].index(node.argument)
                return _CONVERSIONS[kind].format(f"tile.numbers[{place}]")
            case "length", _:
                return f"tile.arrays[{node.array}].shape[{node.axis}]"
            case "load", kind, is_there, *indices:
                array = f"tile.arrays[{node.array}]"
                offset = " + ".join(f"{x} * {array}.strides[{n}]" for n, x in enumerate(indices))
                return f"load({array}, {offset}, {is_there})" + " != 0" * (kind == "bool")
            case "accumulate", _, amount, is_there, offset, *indices:
                for axis, index in enumerate(indices, 1):
                    offset = f"({offset}) * tile.arrays[{node.array}].shape[{axis}] + {index}"
                learned = self.program.learned
                sums = f"tile.arrays[{len(self.program.ranks) + 1 + learned.index(node.array)}]"
                when = f"{is_there} & ({amount} != 0.0) & ({offset} < {sums}.shape[0])"
                return f"atomic_add({sums}, ({offset}) * {sums}.strides[0], {amount}, {when})"
            case "convert", kind, x:
                x = f"where({x}, 1, 0)" if kinds == ["bool"] else x
                return _CONVERSIONS[kind].format(x)
            case "where", "bool", condition, a, b:
                return f"({condition} & {a}) | (({condition} ^ True) & {b})"
            case name, *_ if name in ELEMENTARY:
                return f"{name}({', '.join(operands)})"
        return _TEMPLATES[node.operation].format(*operands)


def _name(node: int | str) -> str:
    return node if isinstance(node, str) else f"v{node}"


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
