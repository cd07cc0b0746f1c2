"""Teaches `torch.compile` to apply Python's operators to our stand-ins. Importing this does so.

It then runs the tracing itself, puts the call in its graph, and guards all that was captured. Left
alone it has no `~` or `@` for an object, fails to compare one with a dynamic number, and would not
look for one in a tuple of indices. It has no hook for that, so one private method is wrapped.
"""

import operator
from typing import Any

from torch._dynamo.variables import (
    BuiltinVariable,
    TensorVariable,
    TupleVariable,
    UserDefinedObjectVariable,
)

from startile._mods.traced import Traced
from startile.kernels.expressions.building import Expr

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_COMPARISONS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_METHODS = {
    **{
        getattr(operator, f"__{in_place}{name}__"): (f"__{in_place}{name}__", f"__r{name}__")
        for name in _ARITHMETIC.split()
        for in_place in ("", "i")
    },
    **{getattr(operator, name): (f"__{name}__", f"__{x}__") for name, x in _COMPARISONS.items()},
    operator.invert: ("__invert__",),
}
"""For each operator, the method of its first operand and that of its second."""


def _is_ours(variable: Any) -> bool:
    return type(variable) is UserDefinedObjectVariable and isinstance(variable.value, Traced | Expr)


_original = BuiltinVariable.call_function


def _call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    for n, (operand, method) in enumerate(zip(args, _METHODS.get(self.fn, ()), strict=False)):
        if _is_ours(operand):
            return operand.call_method(tx, method, [*args[:n], *args[n + 1 :]], {})
    if self.fn is operator.getitem and isinstance(args[0].realize(), TensorVariable):
        key = args[1].realize()
        if indices := [*filter(_is_ours, key.items if type(key) is TupleVariable else [key])]:
            return indices[0].call_method(tx, "index_into", [*args], {})
    return _original(self, tx, args, kwargs)


BuiltinVariable.call_function = _call_function
