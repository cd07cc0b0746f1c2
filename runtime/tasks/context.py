"""The context variables that a task's implementation sees."""

import decimal
from contextvars import Context, ContextVar, copy_context
from typing import Any

open_blocks: ContextVar[tuple[Any, ...]] = ContextVar("open_blocks", default=())
"""The runtimes of this thread's open `with` blocks. The engine empties it for each task, since a
codelet may not use the runtime that runs it."""


def _decimal_variable() -> ContextVar[decimal.Context]:
    """Where `decimal` keeps its context. It is the one standard value that changes in place."""
    (context := Context()).run(decimal.getcontext)
    (variable,) = context
    return variable


_DECIMAL = _decimal_variable()


def task_context() -> Context:
    """A copy of this thread's context variables as they are now, for a task to run in."""
    context = copy_context()
    if _DECIMAL in context:
        context.run(_DECIMAL.set, context[_DECIMAL].copy())
    return context
