"""Runs side by side."""

from collections.abc import Callable
from dataclasses import dataclass

from startile.runtime.trace.sections import (
    Section,
    Worded,
    duration,
    energy,
    marking_of,
    share,
    size,
)
from startile.runtime.trace.summary import RunSummary


@dataclass(frozen=True)
class Comparison(Worded):
    """The summaries of two runs. Printing it gives a table."""

    first: RunSummary
    second: RunSummary

    @property
    def speed_up(self) -> float | None:
        """How many times faster the second run is than the first."""
        return self.first.makespan / self.second.makespan if self.second.makespan else None

    def sections(self) -> list[Section]:
        runs = self.first, self.second
        names = [marking_of(run.clock) for run in runs]
        rows = [(title, *map(cell, runs)) for title, cell in _ROWS.items()]
        lines = [f"First: {self.first.cause}", f"Second: {self.second.cause}"]
        if self.first.cause == self.second.cause:
            lines = [f"Both: {self.first.cause}"]
        if self.speed_up is not None:
            lines.insert(0, f"The second run is {self.speed_up:,.2f} times as fast as the first.")
        header = "run", f"first ({names[0]})", f"second ({names[1]})"
        return [Section("Side by side", (), header, tuple(rows)), Section("Verdict", tuple(lines))]


def _share_of(part: str) -> Callable[[RunSummary], str]:
    return lambda run: share(
        sum(getattr(w, part) for w in run.workers), run.span * len(run.workers)
    )


_ROWS: dict[str, Callable[[RunSummary], str]] = {
    "policy": lambda run: run.policy,
    "tasks": lambda run: f"{run.tasks:,}",
    "workers used": lambda run: (
        f"{sum(w.tasks > 0 for w in run.workers):,} of {len(run.workers):,}"
    ),
    "makespan": lambda run: duration(run.makespan),
    "lower bound": lambda run: duration(run.lower_bound),
    **{
        f"workers' {part}": _share_of(part)
        for part in ("compute", "transfer", "waiting", "overhead")
    },
    "bytes moved": lambda run: size(run.bytes_moved),
    "peak on a node": lambda run: size(max(run.peak_bytes.values(), default=None)),
    "energy": lambda run: (
        "-" if run.total_energy is None else f"{energy(run.total_energy)} ({run.energy_is})"
    ),
    "records dropped": lambda run: f"{run.dropped:,}{'' if run.complete else ', and unfinished'}",
}
