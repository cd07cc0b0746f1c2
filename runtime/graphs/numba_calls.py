"""Letting the executor call a Numba function, as if it were a kernel that takes a frame.

A *thunk*, compiled for each function and set of types, unpacks a frame and calls the function. One
C function, the *trampoline*, calls any thunk. It keeps what the thunk raises, and returns a status
with which Python takes that exception.

An implementation that is not a Numba function may have a method `lower`. That takes the task's
arguments, and returns a Python function for Numba to compile, with its own arguments.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.extending import intrinsic, is_jitted

from startile.runtime.engines.interrupts import DeferredCtrlC
from startile.runtime.graphs.frames import Frame, NotCompilable, Relocatable

_WORD = ir.IntType(64)
_MOST_TEXTS = 8
_MOST_ITEMS = 64
"""In a list of handles, which is compiled as a tuple."""

_statuses = itertools.count(1)
_raised: dict[int, BaseException] = {}
"""By status, the exceptions that Python has yet to take."""


class NumbaCalls:
    """Makes the frames of one graph, and keeps alive what they point to."""

    def __init__(self) -> None:
        self._texts: set[str] = set()
        self._arrays: dict[int, tuple[np.ndarray, Any, list[int]]] = {}
        """By id: an array, its Numba type and its words."""
        self._thunks: set[Any] = set()

    def frame(self, function: Any, arrays: Sequence[Any], args: dict[str, Any]) -> Frame:
        """Its first word is the address of the thunk, and the arguments follow."""
        args = {name: _read_only(value) for name, value in args.items()}
        if is_jitted(function):
            values = _in_order(function, arrays, args)
        else:
            function, values = function.lower(*arrays, **args)
        frame = Frame(_trampoline().address)
        frame.words.append(0)
        kinds = tuple([self._pack(value, frame) for value in values])
        thunk, frame.words[0] = _thunk(function, kinds)
        self._thunks.add(thunk)
        return frame

    @staticmethod
    def take_error(status: int) -> BaseException:
        return _raised.pop(status)

    def _pack(self, value: Any, frame: Frame) -> Any:
        """Add a value's words to the frame, and return its Numba type."""
        if type(value) is np.ndarray:
            if id(value) not in self._arrays:
                words = [value.ctypes.data, *value.shape, *value.strides]
                self._arrays[id(value)] = value, _type_of(value), words
            _, kind, words = self._arrays[id(value)]
            frame.words += words
            return kind
        if isinstance(value, Relocatable):  # Scratch, which is contiguous.
            frame.add_array(value)
            return _type_of(np.empty([min(n, 1) for n in value.shape], value.dtype))
        if type(value) in (list, tuple) and len(value) <= _MOST_ITEMS:
            kinds = [self._pack(item, frame) for item in value]
            if type(value) is tuple or (kinds and isinstance(kinds[0], types.Array)):
                return types.BaseTuple.from_types(kinds)
        if value is None:
            return types.none
        if type(value) is str:
            self._texts.add(value)
            if len(self._texts) > _MOST_TEXTS:
                raise NotCompilable(f"takes over {_MOST_TEXTS} texts, and each is compiled apart")
            return types.literal(value)
        kind = _type_of(value) if isinstance(value, int | float | complex | np.generic) else None
        if not isinstance(kind, types.Number | types.Boolean):
            raise NotCompilable(f"takes a {type(value).__name__} that compiled replay cannot pack")
        frame.add_bytes(np.array(value, kind.name).tobytes())
        return kind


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
    jitted = function if is_jitted(function) else numba.njit(function)

    def thunk(words: int) -> Any:
        return jitted(*unpack(words))

    try:
        with DeferredCtrlC():  # LLVM calls back into Python, where Ctrl-C would be lost.
            compiled = numba.njit((types.int64,), no_cpython_wrapper=True)(thunk)
    except Exception as error:  # Numba raises more than its own errors.
        raise NotCompilable(f"does not compile: {error}") from None
    (result,) = compiled.overloads.values()
    if result.signature.return_type != types.none:
        raise NotCompilable("returns a value")
    return compiled, result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def _unpacker(kinds: Any) -> Callable[[int], Any]:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        addresses = (builder.add(arguments[0], _WORD(8 * i)) for i in itertools.count())
        return _Reader(context, builder, addresses).read(kinds)

    return intrinsic(lambda typing, words: (kinds(words), generate))  # type: ignore[no-any-return]


@dataclass(slots=True)
class _Reader:
    """Emits the inverse of `NumbaCalls._pack`."""

    context: Any
    builder: Any
    addresses: Iterator[Any]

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
        address, *geometry = (self.read(types.int64) for _ in range(1 + 2 * kind.ndim))
        array = context.make_array(kind)(context, builder)
        context.populate_array(
            array,
            data=builder.inttoptr(address, array.data.type),
            shape=cgutils.pack_array(builder, geometry[: kind.ndim], _WORD),
            strides=cgutils.pack_array(builder, geometry[kind.ndim :], _WORD),
            itemsize=_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype))),
            meminfo=None,
        )
        return array._getvalue()


@functools.cache
def _trampoline() -> Any:
    with DeferredCtrlC():
        return numba.cfunc(types.int32(types.int64))(lambda frame: _call_thunk(frame))


@intrinsic  # type: ignore[untyped-decorator]
def _call_thunk(typing: Any, frame: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        (frame,), convention, takes = arguments, context.call_conv, (types.int64,)
        address = builder.load(builder.inttoptr(frame, _WORD.as_pointer()))
        thunk = builder.inttoptr(
            address, convention.get_function_type(types.none, takes).as_pointer()
        )
        words = builder.add(frame, _WORD(8))
        outcome, _ = convention.call_function(builder, thunk, types.none, takes, [words])
        status = cgutils.alloca_once_value(builder, _WORD(0))
        with cgutils.if_unlikely(builder, outcome.is_error):
            python = context.get_python_api(builder)
            gil = python.gil_ensure()
            convention.raise_error(builder, python, outcome)
            builder.store(_keep_exception(builder, python), status)
            python.gil_release(gil)
        return builder.trunc(builder.load(status), ir.IntType(32))

    return types.int32(types.int64), generate


def _keep_exception(builder: Any, python: Any) -> Any:
    """Emit `_raised[status := next(_statuses)] = the pending exception`, and return the status."""
    statuses, raised = (builder.inttoptr(_WORD(id(x)), python.pyobj) for x in (_statuses, _raised))
    parts = [cgutils.alloca_once(builder, python.pyobj) for _ in ("type", "value", "traceback")]
    python.err_fetch(*parts)
    prototype = ir.FunctionType(ir.VoidType(), [part.type for part in parts])
    normalise = cgutils.get_or_insert_function(
        builder.module, prototype, "PyErr_NormalizeException"
    )
    builder.call(normalise, parts)
    key = python.iter_next(statuses)
    python.dict_setitem(raised, key, builder.load(parts[1]))
    status = python.long_as_longlong(key)
    for reference in (key, *map(builder.load, parts)):
        python.decref(reference)
    return status
