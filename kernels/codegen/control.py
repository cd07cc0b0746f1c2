"""Loops, branches and functions in generated code.

`for i in loop(...)` emits a loop, and `with when(...)` a branch. Python's own `for` and `if` run
while generating, so they unroll and specialise.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, ParamSpec

from llvmlite import ir as llvm

from startile.kernels.codegen import ir
from startile.kernels.codegen.ir import Index, Value, Variable, builder
from startile.kernels.codegen.target import Target

P = ParamSpec("P")

UNROLL = 4


class Function(NamedTuple):
    """A public function to generate. It returns an int32, which is 0 unless `body` leaves early."""

    name: str
    parameters: Sequence[ir.Type]
    body: Callable[..., None]


def while_(condition: Callable[[], Value]) -> Iterator[None]:
    """The Python body runs once, and must not break or return."""
    emit = builder()
    head, body, done = (emit.append_basic_block(name) for name in ("head", "body", "done"))
    emit.branch(head)
    emit.position_at_end(head)
    emit.cbranch(condition().llvm, body, done)
    emit.position_at_end(body)
    yield
    emit.branch(head)
    emit.position_at_end(done)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """`range` in the generated code."""
    counter, last = Variable(ir.value(start)), Value(ir.value(stop).llvm)
    for _ in while_(lambda: counter < last):
        yield (index := Value(counter.llvm))
        counter.set(index + step)


def spans(start: Index, stop: Index, length: Index) -> Iterator[slice]:
    for first in loop(start, stop, length):
        yield slice(first, ir.minimum(first + length, stop))


def unrolled(count: Index) -> Iterator[tuple[Value, int]]:
    """`loop(0, count)` with several copies of the body a trip. Yields (index, which copy)."""
    whole = count // UNROLL * UNROLL
    for first in loop(0, whole, UNROLL):
        for copy in range(UNROLL):
            yield first + copy, copy
    for index in loop(whole, count):
        yield index, 0


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.llvm):
        yield


def either(condition: Value) -> Iterator[bool]:
    """Generate the Python body twice, for True and for False, and branch to the one that holds."""
    with builder().if_else(condition.llvm) as branches:
        for outcome, branch in zip((True, False), branches, strict=True):
            with branch:
                yield outcome


def leave(status: int | Value) -> None:
    """Return from the function. It must be the last thing in its branch."""
    builder().ret(status.llvm if isinstance(status, Value) else ir.I32(status))


def define(functions: Sequence[Function], on: Target) -> str:
    """The IR of a module with these functions. Each may call those before it by name."""
    module = llvm.Module(functions[0].name)
    module.triple = on.triple
    for function in functions:
        _function(module, *function, on).attributes.add("noinline")
    return str(module)


def subroutine(generator: Callable[P, None]) -> Callable[P, None]:
    """Emit `generator` as a function and call that, which is quicker to compile than its copies.

    The `Value`s among its arguments, at any depth, become the function's parameters. All else is
    built in, so arguments that differ there get a function each.
    """

    @functools.wraps(generator)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        values: list[Value] = []

        def note(value: Value) -> str:
            values.append(value)
            return str(value.type)

        def body(*parameters: Value) -> None:
            unused = iter(parameters)
            generator(*_map_values(lambda _: next(unused), args), **kwargs)

        module, key = builder().module, repr((generator, _map_values(note, args), kwargs))
        known = vars(module).setdefault("subroutines", {})
        if key not in known:
            name = module.get_unique_name(generator.__name__)
            known[key] = _function(module, name, [x.type for x in values], body, ir.target())
            known[key].linkage = "internal"
            known[key].attributes.add("noinline")
        builder().call(known[key], [x.llvm for x in values])

    return call


def _function(
    module: Any, name: str, parameters: Sequence[ir.Type], body: Callable[..., None], on: Target
) -> Any:
    function = llvm.Function(module, llvm.FunctionType(ir.I32, parameters), name)
    # Without this, LLVM splits 512-bit vectors in two on the processors that tune for 256.
    width = f'"min-legal-vector-width"="{8 * on.unit.vector_bytes}"'
    set.add(function.attributes, width)  # llvmlite's own `add` knows only bare attributes.
    entry, start = function.append_basic_block("entry"), function.append_basic_block("start")
    llvm.IRBuilder(entry).branch(start)
    with ir.emitting(start, on):
        body(*map(Value, function.args))
        if not builder().block.is_terminated:
            leave(0)
    return function


def _map_values(function: Callable[[Value], Any], x: Any) -> Any:
    if isinstance(x, Value):
        return function(x)
    if isinstance(x, tuple):
        return tuple([_map_values(function, item) for item in x])
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        fields = [_map_values(function, getattr(x, field.name)) for field in dataclasses.fields(x)]
        return type(x)(*fields)
    return x
