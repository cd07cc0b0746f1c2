"""A thread's open blocks: which runtime a call means when it names none."""

import os
import threading
from typing import TYPE_CHECKING

from startile.runtime.tasks.context import open_blocks

if TYPE_CHECKING:
    from startile.runtime.runtime import Runtime

_DEFAULT_TRACE_LIMIT = 10_000
"""A program that never asked for a runtime should not pay much memory for its trace."""

_entered: dict["Runtime", int] = {}
"""The open `with` blocks of all threads, oldest first, and which thread entered each."""
_default: "Runtime | None" = None
_default_lock = threading.Lock()


def get_runtime() -> "Runtime":
    """This thread's innermost `with Runtime()` block, else the default, started on first use."""
    global _default
    if blocks := open_blocks.get():
        return blocks[-1]  # type: ignore[no-any-return]
    if (default := _default) is not None and not default.closed:
        return default
    with _default_lock:
        if _default is None or _default.closed:
            from startile.runtime.runtime import Runtime

            _default = Runtime(trace_limit=_DEFAULT_TRACE_LIMIT)
        return _default


def block_of(thread: int) -> "Runtime | None":
    """The innermost `with Runtime()` block of a thread, for code that runs on its behalf."""
    return next((rt for rt, owner in reversed(_entered.copy().items()) if owner == thread), None)


def enter(runtime: "Runtime") -> None:
    open_blocks.set((*open_blocks.get(), runtime))
    _entered[runtime] = threading.get_ident()


def leave(runtime: "Runtime") -> None:
    _entered.pop(runtime, None)
    open_blocks.set(tuple(other for other in open_blocks.get() if other is not runtime))


def _forget_parents_runtimes() -> None:
    global _default_lock
    _default_lock = threading.Lock()
    open_blocks.set(())
    _entered.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_runtimes)
