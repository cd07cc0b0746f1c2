"""The context variables that a task's implementation sees."""

import decimal
from contextvars import Context, copy_context
from typing import TypeVar

T = TypeVar("T")


class NotInherited(tuple[T, ...]):
    """A value of a context variable that tasks do not inherit. They see an empty tuple."""

    __slots__ = ()


def task_context() -> Context:
    """A copy of this thread's context variables as they are now, for a task to run in."""
    context = copy_context()
    for variable, value in context.items():
        if type(value) is NotInherited:
            context.run(variable.set, ())
        elif type(value) is decimal.Context:  # The one standard variable that changes in place.
            context.run(variable.set, value.copy())
    return context
