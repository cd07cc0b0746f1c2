"""The parts of CPython's C API that generated code calls: its clock, locks, signals and the GIL.

They are the same on every system that Python runs on, which the system's own calls are not.
"""

import ctypes
import sys

import llvmlite.binding as llvm

from startile.kernels.codegen import ir
from startile.kernels.codegen.ir import Index, Value

VERSION = sys.version_info[:2], tuple.__basicsize__
"""All that the code generated here depends on, for the key under which it is cached."""

_CLOCK = "PyTime_PerfCounterRaw" if sys.version_info >= (3, 13) else "_PyTime_GetPerfCounter"
_FUNCTIONS = (
    _CLOCK, "PyErr_CheckSignals", "PyEval_RestoreThread", "PyEval_SaveThread", "PyLong_AsLongLong",
    "PyThread_acquire_lock_timed", "PyThread_allocate_lock", "PyThread_free_lock",
    "PyThread_get_thread_ident", "PyThread_release_lock",
)  # fmt: skip


def link() -> None:
    """Tell LLVM where those functions are. Call it before loading code that uses this module."""
    for name in _FUNCTIONS:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)


def item(of_tuple: Value, index: Index) -> Value:
    """A pointer to one of the objects in a tuple."""
    return ir.load(ir.advance(of_tuple, tuple.__basicsize__ + 8 * index), ir.POINTER)


def length(of_tuple: Value) -> Value:
    return ir.load(ir.advance(of_tuple, object.__basicsize__), ir.I64)


def integer(python_int: Value) -> Value:
    """The GIL must be held, and the number must fit in 64 bits."""
    return ir.call("PyLong_AsLongLong", ir.I64, python_int)


def nanoseconds() -> Value:
    """The time, as `time.perf_counter_ns` gives it."""
    if not _CLOCK.startswith("PyTime"):
        return ir.call(_CLOCK, ir.I64)
    result = ir.Words.on_stack(1)
    ir.call(_CLOCK, ir.I32, result.pointer(0))
    return result[0]


def thread_ident() -> Value:
    """As `threading.get_ident` gives it."""
    unsigned_long = ir.I64 if ctypes.sizeof(ctypes.c_ulong) == 8 else ir.I32
    return ir.cast("zext", ir.call("PyThread_get_thread_ident", unsigned_long), ir.I64)


def release_gil() -> Value:
    """Returns the thread's state, which `take_gil` needs."""
    return ir.call("PyEval_SaveThread", ir.I64)


def take_gil(thread_state: Value) -> None:
    ir.call("PyEval_RestoreThread", ir.VOID, thread_state)


def run_signal_handlers() -> Value:
    """Returns whether one raised. The GIL must be held, and the exception stays pending."""
    return ir.call("PyErr_CheckSignals", ir.I32) < 0


# A lock needs no GIL, and any thread may release it.


def new_lock() -> Value:
    """Returns 0 if there is no memory."""
    return ir.call("PyThread_allocate_lock", ir.I64)


def free_lock(lock: Value) -> None:
    ir.call("PyThread_free_lock", ir.VOID, lock)


def acquire(lock: Value, microseconds: Index = -1) -> Value:
    """Returns whether it got the lock in that time. By default it waits for as long as it takes."""
    timeout, ignore_signals = ir.value(microseconds), ir.constant(0, ir.I32)
    return ir.call("PyThread_acquire_lock_timed", ir.I32, lock, timeout, ignore_signals).equals(1)


def release(lock: Value) -> None:
    ir.call("PyThread_release_lock", ir.VOID, lock)
