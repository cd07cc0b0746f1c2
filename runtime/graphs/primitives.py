"""What the compiled loop needs and Numba lacks: atomics, a clock, sleeping, and calls by address.

Every atomic is sequentially consistent.
"""

import ctypes
import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_ORDER = "seq_cst"
_WORD = ir.IntType(64)


def _c_function(name: str, returns: Any, *takes: Any) -> Any:
    return ctypes.CFUNCTYPE(returns, *takes)((name, ctypes.pythonapi))


# Python's own locks are portable, need no GIL, and may be released by any thread.
new_lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", ctypes.pythonapi))
free_lock = _c_function("PyThread_free_lock", None, ctypes.c_int64)
release_lock = _c_function("PyThread_release_lock", None, ctypes.c_int64)
acquire_lock = _c_function(
    "PyThread_acquire_lock_timed", ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_int
)
"""Takes the lock, microseconds or -1, and 0. Returns 1 if it got the lock."""


def _element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic  # type: ignore[untyped-decorator]
def load(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_element(context, builder, signature, arguments), _ORDER, 8)

    return types.int64(array, types.int64), generate


def _updating(operation: str) -> Callable[..., int]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = _element(context, builder, signature, arguments)
        return builder.atomic_rmw(operation, element, arguments[2], _ORDER)

    def typed(typing: Any, array: Any, index: Any, value: Any) -> Any:
        return types.int64(array, types.int64, types.int64), generate

    return intrinsic(typed)  # type: ignore[no-any-return]


add, exchange = _updating("add"), _updating("xchg")
"""Each returns the value from before."""


@intrinsic  # type: ignore[untyped-decorator]
def advance(typing: Any, array: Any, index: Any, expected: Any) -> Any:
    """Add one if the element is as expected, and say whether it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element, old = _element(context, builder, signature, arguments), arguments[2]
        outcome = builder.cmpxchg(element, old, builder.add(old, _WORD(1)), _ORDER)
        return builder.extract_value(outcome, 1)

    return types.boolean(array, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def clock(typing: Any) -> Any:
    """Seconds, as `read_clock` gives them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        timespec, integer = cgutils.alloca_once(builder, ir.ArrayType(_WORD, 2)), ir.IntType(32)
        prototype = ir.FunctionType(integer, [integer, timespec.type])
        function = cgutils.get_or_insert_function(builder.module, prototype, "clock_gettime")
        builder.call(function, [integer(time.CLOCK_MONOTONIC), timespec])
        parts = cgutils.unpack_tuple(builder, builder.load(timespec), 2)
        seconds, nanoseconds = (builder.sitofp(part, ir.DoubleType()) for part in parts)
        return builder.fadd(seconds, builder.fmul(nanoseconds, ir.DoubleType()(1e-9)))

    return types.float64(), generate


def read_clock() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)


@intrinsic  # type: ignore[untyped-decorator]
def call(typing: Any, thunk: Any, frame: Any, scratch: Any) -> Any:
    """Call the thunk at an address. What it raises, the caller raises."""
    takes = (types.int64, types.int64)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convention = context.call_conv
        prototype = convention.get_function_type(types.none, takes)
        thunk = builder.inttoptr(arguments[0], prototype.as_pointer())
        status, _ = convention.call_function(builder, thunk, types.none, takes, arguments[1:])
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(types.int64, *takes), generate
