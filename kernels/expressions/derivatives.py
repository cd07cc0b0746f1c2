"""The backward pass of a program, by reverse-mode differentiation.

It is a program too. Beside the new "score", it outputs one value for the kernel to keep, "saved".
Later it takes that, the "gradient" of the new score, and whether the key "is_seen". From those it
outputs "dscore", the gradient of the old score, and accumulates those of the captured arrays.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator

from startile.kernels.expressions.building import Builder, Expr, where
from startile.kernels.expressions.functions import real, sign
from startile.kernels.expressions.program import Program

_RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    # From the gradient of the result y, and the operands, each operand's gradient.
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * sign(x),),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0.0), where(c, 0.0, g)),
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "expm1": lambda g, y, x: (g * (y + 1.0),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log10": lambda g, y, x: (g / (x * math.log(10)),),
    "log1p": lambda g, y, x: (g / (x + 1.0),),
    "sqrt": lambda g, y, x: (g / (y * 2.0),),
    "pow": lambda g, y, a, b: (
        where(b.equals(0), 0.0, g * b * real("pow", a, b - 1.0)),
        where(a.equals(0) & (b >= 0), 0.0, g * y * real("log", a)),
    ),
    "fmod": lambda g, y, a, b: (g, -g * real("rint", (a - y) / b)),
    "erf": lambda g, y, x: (g * real("exp", -x * x) * (2 / math.sqrt(math.pi)),),
    "sin": lambda g, y, x: (g * real("cos", x),),
    "cos": lambda g, y, x: (-g * real("sin", x),),
    "tan": lambda g, y, x: (g * (1.0 + y * y),),
    "asin": lambda g, y, x: (g / real("sqrt", (1.0 - x) * (1.0 + x)),),
    "acos": lambda g, y, x: (-g / real("sqrt", (1.0 - x) * (1.0 + x)),),
    "atan": lambda g, y, x: (g / (1.0 + x * x),),
    "atan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "sinh": lambda g, y, x: (g * real("cosh", x),),
    "cosh": lambda g, y, x: (g * real("sinh", x),),
    "tanh": lambda g, y, x: (g * ((1.0 - y) * (1.0 + y)),),
}
"""No gradient passes any other operation."""


@functools.lru_cache(maxsize=256)
def differentiated(program: Program, learned: tuple[int, ...]) -> Program:
    """`learned` are the captured arrays that are to get gradients. Without any, what is saved is
    the derivative itself, and nothing is worked out twice. Otherwise it is the old score."""
    if "score" not in program.outputs:
        return program
    builder = Builder()
    values, outputs = builder.include(program)
    saved, gradient, is_seen = map(builder.input, ("saved", "gradient", "is_seen"))
    if learned:
        values, outputs["saved"] = builder.include(program, score=saved)[0], builder.input("score")
    dscore, seed = builder.literal(0.0), gradient if learned else builder.literal(1.0)
    for n, found in _gradients(program, values, seed, learned):
        node = program.nodes[n]
        if node.operation == "input":
            dscore = found
        else:  # At a hidden key, a derivative may be anything.
            operands = where(is_seen, found, 0.0), *(values[x] for x in node.operands)
            builder.node("accumulate", "real", *operands, detail=node.detail)
    if not learned:
        outputs["saved"], dscore = dscore, gradient * saved
    return builder.finish(outputs | {"dscore": where(is_seen, dscore, 0.0)})


def _gradients(
    program: Program, values: list[Expr], seed: Expr, learned: Collection[int]
) -> Iterator[tuple[int, Expr]]:
    """Those of the old score and of each load from a learned array, given that of the new score."""
    is_active: list[bool] = []
    for node in program.nodes:
        is_source = node.detail == "score" or (node.operation == "load" and node.array in learned)
        passes = node.operation in _RULES and any(is_active[x] for x in node.operands)
        is_active.append(node.kind == "real" and (is_source or passes))

    found = {program.outputs["score"]: seed}
    for n in reversed(range(len(program.nodes))):
        operation, _, _, operands = program.nodes[n]
        if n not in found or not is_active[n]:
            continue
        if operation not in _RULES:
            yield n, found[n]
            continue
        parts = _RULES[operation](found[n], values[n], *(values[x] for x in operands))
        for operand, part in zip(operands, parts, strict=True):
            if part is not None:
                found[operand] = found[operand] + part if operand in found else part
