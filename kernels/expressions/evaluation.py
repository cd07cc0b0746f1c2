"""Running a program in NumPy, on arrays of batch entries, heads, queries and keys."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.expressions.program import ELEMENTARY, Node, Program


def _erf(x: np.ndarray) -> Any:
    from scipy import special  # Slow to import.

    return special.erf(x)


OPERATIONS: dict[str, Any] = {
    **{name: _erf if name == "erf" else getattr(np, name) for name in ELEMENTARY},
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "abs": np.abs, "lt": np.less, "le": np.less_equal, "eq": np.equal, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "min": np.minimum, "max": np.maximum,
    "floordiv": np.floor_divide, "shl": np.left_shift, "shr": np.right_shift, "where": np.where,
    "convert": np.asarray, "detach": np.asarray,
}  # fmt: skip


class Evaluator(NamedTuple):
    program: Program
    numbers: Mapping[str, Any]
    arrays: Sequence[Any]
    """Of one that is never loaded from, only the shape is used."""
    real: np.dtype[Any]

    def run(self, results: Iterable[int], **inputs: Any) -> list[np.ndarray]:
        """The values of some nodes. The inputs broadcast against each other."""
        results, values = [*results], dict[int, np.ndarray]()
        needed, nodes = self.program.needed(results), self.program.nodes
        last_uses = {operand: n for n in needed for operand in nodes[n].operands}
        dtypes: dict[str, Any] = {"bool": np.bool_, "int": np.int64, "real": self.real}
        with np.errstate(all="ignore"):
            for n in needed:
                found = self._value(nodes[n], [values[x] for x in nodes[n].operands], inputs)
                values[n] = np.asarray(found).astype(dtypes[nodes[n].kind], copy=False)
                for operand in {*nodes[n].operands}.difference(results):
                    if last_uses[operand] == n:
                        del values[operand]
        return [values[n] for n in results]

    def _value(self, node: Node, operands: list[np.ndarray], inputs: Mapping[str, Any]) -> Any:
        match node.operation:
            case "input":
                return inputs[node.detail]
            case "literal":
                return node.literal
            case "number":
                return self.numbers[node.argument]
            case "length":
                return self.arrays[node.array].shape[node.axis]
            case "load":
                array, (is_there, *indices) = self.arrays[node.array], operands
                if not is_there.any():
                    return np.zeros(is_there.shape)
                found = array[*(np.where(is_there, index, 0) for index in indices)]
                return np.where(is_there, found, np.zeros((), array.dtype))
        return OPERATIONS[node.operation](*operands)
