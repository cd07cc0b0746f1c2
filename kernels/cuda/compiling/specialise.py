"""Turning the kernels' source into Numba device functions for one variant.

The text is compiled as it stands, except that:

- `V.name` becomes a constant, so Python itself drops the branches that a variant lacks.
- A float has the kernel's real type, where Numba would make float64 of all that it touches.
- `registers` is a local array of that type. It stays in registers only if every index is a
  constant, so a loop is unrolled if its range is constant or its counter is an index.
- `/` is the intrinsic `quotient`, which can be off by a last digit.

Most functions come out the same for many variants, and are then compiled once for them all.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import libdevice

from startile.kernels.cuda import hopper_primitives, primitives, programs
from startile.kernels.cuda.compiling import hopper_intrinsics, intrinsics
from startile.kernels.cuda.variant import Variant

_LOCAL_ARRAYS = {"registers": "_real", "word_registers": "_uint32"}


class Specialiser:
    def __init__(self, variant: Variant, jit: Callable[[Any], Any], shared: dict[Any, Any]) -> None:
        """`shared` has what `jit` has made so far, for any variant."""
        self._variant, self._jit, self._shared = variant, jit, shared
        self._portable = intrinsics.for_real(variant.real.__name__)
        self._intrinsics = self._portable | intrinsics.for_products(variant.products)
        self._intrinsics |= intrinsics.for_threads(variant.threads)
        self._intrinsics |= hopper_intrinsics.for_products(variant.products)
        self._done: dict[Any, Any] = {}

    def function(self, original: Any) -> Any:
        """As a Python function, whose globals are all that Numba can compile."""
        lines, first_line = inspect.getsourcelines(original)
        tree = ast.parse(textwrap.dedent("".join(lines)))
        tree = ast.fix_missing_locations(_Rewriter(self._variant).visit(tree))
        ast.increment_lineno(tree, first_line - 1)
        namespace: dict[str, Any] = {"__name__": original.__module__}
        exec(compile(tree, original.__code__.co_filename, "exec"), namespace)
        made, known = namespace[original.__name__], original.__globals__
        used = made.__code__.co_names
        namespace |= {name: self._stand_in(known[name], used) for name in used if name in known}
        namespace |= {
            "_real": self._variant.real,
            "_uint32": np.uint32,
            "_int64": np.int64,
            "_cuda": cuda,
        }
        namespace |= {f"_{name}": self._intrinsics[name] for name in ("quotient", "unroll")}
        return made

    def _stand_in(self, value: Any, attributes: tuple[str, ...] = ()) -> Any:
        if isinstance(value, float):
            return self._variant.real(value)
        if value is primitives:
            return _module(**self._portable)
        if isinstance(value, ModuleType):
            wanted = [name for name in attributes if hasattr(value, name)]
            return _module(**{name: self._stand_in(getattr(value, name)) for name in wanted})
        if isinstance(value, np.ufunc | FunctionType) and value in programs.FROM_LIBDEVICE:
            return getattr(
                libdevice, programs.FROM_LIBDEVICE[value] + "f" * (self._variant.real_bytes == 4)
            )
        if not isinstance(value, FunctionType):
            return value
        if value.__module__ in (primitives.__name__, hopper_primitives.__name__):
            return self._intrinsics[value.__name__]
        if value in programs.DECLARED:
            if self._variant.program is None:  # No branch that calls it is left.
                return None
            value = programs.generated(self._variant.program)[value.__name__]
        if value not in self._done:
            self._done[value] = self._device_function(value)
        return self._done[value]

    def _device_function(self, original: FunctionType) -> Any:
        made = self.function(original)
        code = made.__code__
        key = original, code, self._variant.real, *map(made.__globals__.get, code.co_names)
        if key not in self._shared:
            self._shared[key] = self._jit(made)
        return self._shared[key]


@functools.lru_cache(maxsize=None, typed=True)
def _module(**members: Any) -> ModuleType:
    module = ModuleType("specialised")
    vars(module).update(members)
    return module


def _names(*trees: ast.AST) -> set[str]:
    return {x.id for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Name)}


class _Rewriter(ast.NodeTransformer):
    def __init__(self, variant: Variant) -> None:
        self._constants = variant.constants

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns, node.args.defaults = None, []
        for argument in node.args.args:
            argument.annotation = None
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id == "V":
            return ast.copy_location(ast.Constant(self._constants[node.attr]), node)
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if not isinstance(node.value, float):
            return node
        return ast.copy_location(ast.Call(ast.Name("_real", ast.Load()), [node], []), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        """Numba negates by subtracting from zero, which would lose the sign of -0.0."""
        operand = node.operand
        if isinstance(operand, ast.Constant) and isinstance(operand.value, float):
            return self.visit_Constant(
                ast.copy_location(ast.Constant(ast.literal_eval(node)), node)
            )
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST | list[ast.stmt]:
        """A loop to unroll counts for itself. Through Numba's `range`, LLVM does not always see how
        often it goes round."""
        self.generic_visit(node)
        subscripts = (x.slice for x in ast.walk(node) if isinstance(x, ast.Subscript))
        is_constant = all(name.isupper() for name in _names(node.iter) - {"range"})
        if not is_constant and not _names(node.target) & _names(*subscripts):
            return node
        assert isinstance(node.iter, ast.Call)
        limits, counter = [*map(ast.unparse, node.iter.args)], ast.unparse(node.target)
        start, stop, step = ["0", *limits, "1"] if len(limits) == 1 else [*limits, "1"][:3]
        text = f"while {counter} < ({stop}): {counter} += {step}; _unroll()"
        first, loop = ast.parse(f"{counter} = _int64({start})\n{text}").body
        for made in (*ast.walk(first), *ast.walk(loop)):
            ast.copy_location(made, node)
        assert isinstance(loop, ast.While)
        loop.body[:0] = node.body
        return [first, loop]

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Div):
            return node
        call = ast.Call(ast.Name("_quotient", ast.Load()), [node.left, node.right], [])
        return ast.copy_location(call, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id in _LOCAL_ARRAYS:
            node.args.append(ast.Name(_LOCAL_ARRAYS[node.func.id], ast.Load()))
            node.func = ast.parse("_cuda.local.array", mode="eval").body
        return self.generic_visit(node)
