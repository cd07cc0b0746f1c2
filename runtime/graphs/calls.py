"""Calling a task's function from compiled code.

A task's arguments are packed once into a *frame* of 64-bit words. A *thunk*, compiled for each
function and set of types, unpacks a frame and makes the call. All thunks have one signature, so the
loop calls them by address.

An implementation that is not a Numba function may have a method `lower`, which takes the task's
arguments and returns a stand-in with its own. That is a Python function for Numba to compile, or
the address of a C function. A C function takes integers, floats and `np.ndarray` objects, and
returns a status, which the implementation's `check` turns into an exception.
"""

import functools
import inspect
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.extending import intrinsic, is_jitted

from startile.runtime.data.layout import Layout
from startile.runtime.engines.interrupts import DeferredCtrlC

_WORD = ir.IntType(64)
_MOST_TEXTS = 8
_MOST_ITEMS = 64
"""In a list of handles, which is compiled as a tuple."""


class NotCompilable(Exception):
    """Says why a graph must go through the ordinary engine."""


class Status(Exception):
    """What a C function returned in place of 0."""


@dataclass(frozen=True, slots=True)
class Scratch:
    """An array that lies at an offset in the memory of whichever worker runs the task."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


Packed = tuple[Any, list[int]]
"""A value's Numba type, and its words."""


class Frames:
    def __init__(self) -> None:
        self.words: list[int] = []
        self.kept: list[Any] = []
        """What the words point to."""
        self._texts: set[str] = set()
        self._arrays: dict[int, Packed] = {}

    def add(self, function: Any, arrays: Sequence[Any], args: dict[str, Any]) -> tuple[int, int]:
        """Returns the address of the task's thunk, and the index of its frame."""
        args = {name: _read_only(value) for name, value in args.items()}
        if is_jitted(function):
            values = _in_order(function, arrays, args)
        else:
            function, values = function.lower(*arrays, **args)
        if isinstance(function, int):
            self.kept += [value for value in values if isinstance(value, np.ndarray)]
            values = [id(value) if isinstance(value, np.ndarray) else value for value in values]
        start, kinds = len(self.words), []
        for value in values:
            kind, words = self._pack(value)
            kinds.append(kind)
            self.words += words
        thunk, address = _thunk(function, tuple(kinds))
        if not self.kept or self.kept[-1] is not thunk:
            self.kept.append(thunk)
        return address, start

    def _pack(self, value: Any) -> Packed:
        if type(value) is np.ndarray:
            if id(value) not in self._arrays:
                self.kept.append(value)
                words = [0, value.ctypes.data, *value.shape, *value.strides]
                self._arrays[id(value)] = _type_of(value), words
            return self._arrays[id(value)]
        if isinstance(value, Scratch):
            strides = [n * value.dtype.itemsize for n in Layout.whole(value.shape).strides]
            like = np.empty([min(n, 1) for n in value.shape], value.dtype)
            return _type_of(like), [1, value.offset, *value.shape, *strides]
        if type(value) in (list, tuple) and len(value) <= _MOST_ITEMS:
            kinds, words = [], []
            for kind, its_words in map(self._pack, value):
                kinds.append(kind)
                words += its_words
            if type(value) is tuple or (kinds and isinstance(kinds[0], types.Array)):
                return types.BaseTuple.from_types(kinds), words
        if value is None:
            return types.none, []
        if type(value) is str:
            self._texts.add(value)
            if len(self._texts) > _MOST_TEXTS:
                raise NotCompilable(f"takes over {_MOST_TEXTS} texts, and each is compiled apart")
            return types.literal(value), []
        kind = _type_of(value) if isinstance(value, int | float | complex | np.generic) else None
        if not isinstance(kind, types.Number | types.Boolean):
            raise NotCompilable(f"takes a {type(value).__name__} that compiled replay cannot pack")
        raw = np.array(value, kind.name).tobytes().ljust(8, b"\0")
        return kind, [*struct.unpack(f"{len(raw) // 8}q", raw)]


def _read_only(value: Any) -> Any:
    """Every run shares the args, so a function that changes one must not compile."""
    if type(value) is np.ndarray:
        value = value.view()
        value.flags.writeable = False
    return tuple(map(_read_only, value)) if type(value) is tuple else value


def _type_of(value: Any) -> Any:
    try:
        return numba.typeof(value)
    except (ValueError, NotImplementedError, errors.NumbaError) as error:
        raise NotCompilable(f"takes a value that Numba cannot: {error}") from None


_parameters = functools.lru_cache(maxsize=256)(inspect.signature)


def _in_order(function: Any, arrays: Sequence[Any], args: dict[str, Any]) -> Sequence[Any]:
    parameters = _parameters(function.py_func)
    if not args and len(arrays) == len(parameters.parameters):
        return arrays
    bound = parameters.bind(*arrays, **args)
    bound.apply_defaults()
    return [*bound.args, *bound.kwargs.values()]


@functools.lru_cache(maxsize=1024)
def _thunk(function: Any, kinds: tuple[Any, ...]) -> tuple[Any, int]:
    unpack = _unpacker(types.BaseTuple.from_types(kinds))
    if isinstance(function, int):

        def thunk(frame: int, scratch: int) -> None:
            status = _call_c(function, unpack(frame, scratch))
            if status:
                raise Status(status)
    else:
        jitted = function if is_jitted(function) else numba.njit(function)

        def thunk(frame: int, scratch: int) -> Any:  # type: ignore[misc]
            return jitted(*unpack(frame, scratch))

    try:
        with DeferredCtrlC():  # LLVM calls back into Python, where Ctrl-C would be lost.
            compiled = numba.njit((types.int64, types.int64), no_cpython_wrapper=True)(thunk)
    except Exception as error:  # Numba raises more than its own errors.
        raise NotCompilable(f"does not compile: {error}") from None
    (result,) = compiled.overloads.values()
    if result.signature.return_type != types.none:
        raise NotCompilable("returns a value")
    return compiled, result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def _unpacker(kinds: Any) -> Callable[[int, int], Any]:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        frame, scratch = arguments
        addresses = (builder.add(frame, _WORD(8 * i)) for i in range(1 << 20))
        return _Reader(context, builder, addresses, scratch).read(kinds)

    return intrinsic(lambda typing, frame, scratch: (kinds(frame, scratch), generate))  # type: ignore[no-any-return]


@dataclass(slots=True)
class _Reader:
    """Emits the inverse of `Frames._pack`."""

    context: Any
    builder: Any
    addresses: Iterator[Any]
    scratch: Any

    def read(self, kind: Any) -> Any:
        context, builder = self.context, self.builder
        if isinstance(kind, types.BaseTuple):
            return context.make_tuple(builder, kind, [*map(self.read, kind)])
        if isinstance(kind, types.Array):
            return self._array(kind)
        if kind == types.none or isinstance(kind, types.StringLiteral):
            return context.get_dummy_value()
        pointer = builder.inttoptr(next(self.addresses), context.get_data_type(kind).as_pointer())
        if kind == types.complex128:
            next(self.addresses)
        return context.unpack_value(builder, kind, pointer)

    def _array(self, kind: Any) -> Any:
        """It has no owner, so using it counts no references."""
        context, builder = self.context, self.builder
        is_scratch, data, *geometry = (self.read(types.int64) for _ in range(2 + 2 * kind.ndim))
        array = context.make_array(kind)(context, builder)
        address = builder.add(data, builder.mul(is_scratch, self.scratch))
        context.populate_array(
            array,
            data=builder.inttoptr(address, array.data.type),
            shape=cgutils.pack_array(builder, geometry[: kind.ndim], _WORD),
            strides=cgutils.pack_array(builder, geometry[kind.ndim :], _WORD),
            itemsize=_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype))),
            meminfo=None,
        )
        return array._getvalue()


@intrinsic  # type: ignore[untyped-decorator]
def _call_c(typing: Any, address: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        items = cgutils.unpack_tuple(builder, arguments[1])
        prototype = ir.FunctionType(ir.IntType(32), [item.type for item in items])
        return builder.call(builder.inttoptr(arguments[0], prototype.as_pointer()), items)

    return types.int32(types.int64, values), generate
