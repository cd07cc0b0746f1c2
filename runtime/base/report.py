"""What an implementation can tell the runtime about a task whose cost depends on its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from startile.runtime.base import checks
from startile.runtime.base.errors import ArgumentTypeError
from startile.runtime.base.work import Work


@dataclass(frozen=True, slots=True)
class Report:
    """An implementation that was declared with `reports=True` may return one.

    Args:
        seconds, joules: what the task cost by its own model, in place of the predictions. Only the
            virtual clock takes the seconds.
        more: work that it did beyond what it declared. The virtual clock charges that at the
            device's nominal rates, and on the wall clock the run is no sample.
        notes: numbers, flags and text for the trace.
    """

    seconds: float | None = None
    joules: float | None = None
    more: Work | None = None
    notes: Mapping[str, float | bool | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("seconds", "joules"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.amount(name, value))
        for name, value in self.notes.items():
            if type(name) is not str or type(value) not in (int, float, bool, str):
                raise ArgumentTypeError(
                    f"a note is a number, flag or text, not {name!r}: {value!r}"
                )
