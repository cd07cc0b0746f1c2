"""Where the time went: the makespan, less what the work itself needs, divided among causes.

What the longest chain adds to the shared work is known from the bound. The rest lies on the
critical path, as delays between tasks, and as more compute than the bound allows. That surplus is
put down to whatever kept work from the other workers, as far as the path's tasks show it.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from startile.runtime.devices import DISK, HOST
from startile.runtime.trace.bound import Bound
from startile.runtime.trace.durations import Durations, is_off
from startile.runtime.trace.records import Candidate, TaskRecord
from startile.runtime.trace.schedule import NONE, Gate, Schedule, covered
from startile.runtime.trace.sections import count, duration, size

_SUBMIT_SECONDS = 200e-6
"""Up to this much of the program's time for each task is the cost of submitting it."""

Blame = Counter[str]
"""Seconds, by the name of what is at fault."""


@dataclass(frozen=True, slots=True)
class Loss:
    cause: str
    """"chain", "transfer", "cost model", "overhead", "program", "compiling", "probes", "memory",
    "declined", "recovery" or "placement"."""
    seconds: float
    text: str
    """A phrase that follows "went to"."""


def losses(schedule: Schedule, bound: Bound, durations: Durations) -> tuple[Loss, ...]:
    """Largest first. They add up to the span of the tasks less `bound.work_seconds`."""
    if not schedule.tasks:
        return ()
    path = _Path(schedule, durations)
    seconds = path.delays()
    surplus = path.compute_seconds - bound.seconds
    if surplus < 0 and (delayed := sum(seconds.values())):  # Some delays were hidden behind work.
        seconds = {cause: max(0.0, x * (1 + surplus / delayed)) for cause, x in seconds.items()}
    for cause, most in path.suspects().items():
        seconds[cause] = seconds.get(cause, 0.0) + (taken := max(0.0, min(surplus, most)))
        surplus -= taken
    seconds["placement"] = max(0.0, surplus)
    seconds["chain"] = bound.seconds - bound.work_seconds
    found = sorted(seconds.items(), key=lambda pair: -pair[1])
    least = 1e-6 * schedule.span
    return tuple([Loss(c, x, _wording(c, path, bound)) for c, x in found if x > least])


class _Path:
    def __init__(self, schedule: Schedule, durations: Durations) -> None:
        self.schedule, self.steps = schedule, schedule.critical_path
        self.tasks = [schedule.tasks[i] for i in self.steps.tolist()]
        self.took = np.array([durations.took[task.id] for task in self.tasks])
        self.compute_seconds = float(self.took.sum())
        self.links, self.models, self.probes = Blame(), Blame(), Blame()
        self._avoided_seconds = 0.0
        for task in self.tasks:
            if len(task.candidates) > 1:
                self._question_placement(task, durations)

    def delays(self) -> dict[str, float]:
        """All of the span but `compute_seconds`."""
        schedule, steps = self.schedule, self.steps
        since = np.append(schedule.end, schedule.first_start)[schedule.opener[steps]]
        until = np.maximum(since, schedule.opened[steps])
        homeward = [one for one in schedule.transfers if one.destination == HOST and one.source]
        fetching = covered([(one.start, one.end) for one in homeward], since, until)
        if (fetched := float(fetching.sum())) > 0:
            scale = fetched / sum([one.end - one.start for one in homeward])
            for one in homeward:
                self.links[one.link] += scale * (one.end - one.start)
        submissions = np.searchsorted(np.sort(schedule.submitted), [since, until], "right")
        in_program = until - since - fetching
        submitting = np.minimum(in_program, _SUBMIT_SECONDS * (submissions[1] - submissions[0]))
        parts = {reason: seconds[steps] for reason, seconds in schedule.delays_in_span().items()}
        for last, seconds in zip(
            schedule.last_transfer[steps].tolist(), parts["transfer"].tolist(), strict=True
        ):
            if last != NONE:
                self.links[schedule.transfers[last].link] += seconds
        parts["transfer"] += fetching
        parts["overhead"] += submitting
        parts["compiling"] += (schedule.end - schedule.start)[steps] - self.took
        parts["program"] = in_program - submitting
        return {cause: float(seconds.sum()) for cause, seconds in parts.items()}

    def suspects(self) -> dict[str, float]:
        """How much of the path's compute each might have put there. The surest come first."""
        gates = self.schedule.gate[self.steps]
        by_program = np.append(gates == Gate.PROGRAM, True)
        return {
            "cost model": sum(self.models.values()),
            "probes": sum(self.probes.values()),
            "transfer": self._avoided_seconds,
            "memory": float(self.took[gates == Gate.MEMORY].sum()),
            "program": float(self.took[by_program[:-1] & by_program[1:]].sum()),
        }

    def _question_placement(self, task: TaskRecord, durations: Durations) -> None:
        chosen = next((one for one in task.candidates if one.chosen), None)
        rivals = [one for one in task.candidates if not one.chosen and one.ruled_out is None]
        if chosen is None or not rivals:
            return
        took = durations.took[task.id]
        would_take = [(rival, durations.on(task, rival) or took) for rival in rivals]
        if task.reason == "probe":
            self.probes[_model(task, chosen)] += max(0.0, took - min(x for _, x in would_take))
            return
        if chosen.duration is not None and took > 2 * chosen.duration:
            self.models[_model(task, chosen, took)] += took - chosen.duration
            return
        ended = max(chosen.wait or 0.0, chosen.transfer or 0.0) + took
        for rival, seconds in would_take:
            if (rival.wait or 0.0) + seconds < ended:  # It would have been sooner there.
                if is_off(rival.duration, seconds) and (rival.duration or 0.0) > seconds:
                    self.models[_model(task, rival, seconds)] += took
                    return
                if (rival.transfer or 0.0) > seconds:
                    self.links[f"{chosen.node} to {rival.node}"] += took
                    self._avoided_seconds += took
                    return


def _model(task: TaskRecord, candidate: Candidate, actual: float | None = None) -> str:
    name = f"{task.codelet} on {candidate.device}"
    if actual is None:
        return name
    way = "slower" if actual > (candidate.duration or 0.0) else "faster"
    return f"{name} ran far {way} than its {candidate.source} said"


def _wording(cause: str, path: _Path, bound: Bound) -> str:
    match cause:
        case "chain":
            return _chain(bound.chain)
        case "transfer":
            return _transfer(path)
        case "cost model":
            return f"a wrong cost model: {_worst(path.models)}, so tasks were misplaced"
        case "overhead":
            return (
                "the runtime's overhead, since tasks are too small: half of those on the critical "
                f"path take {duration(float(np.median(path.took)))} or less, so use larger tiles, "
                "or capture the graph and replay it"
            )
        case "probes":
            return f"probes that measured {_worst(path.probes)}, which a later run will not need"
    return {
        "program": "the program itself: workers had nothing to do while it computed, held data, "
        "or waited for one task before it submitted the next",
        "compiling": "compiling or loading kernels, which a warm run does not do",
        "memory": "waiting for memory: tasks could not start until others had freed temporaries",
        "declined": "attempts that an implementation gave up, so that tasks were placed again",
        "recovery": "recovering from lost workers",
        "placement": "uneven placement: some workers were idle, or slow at their tasks, while "
        "others had work queued, so try another policy or smaller tasks",
    }[cause]


def _chain(chain: list[TaskRecord]) -> str:
    if len(chain) == 1:
        return f"a single task, {chain[0].id} ({chain[0].codelet}), too large to share out"
    seconds = Blame()
    for task in chain:
        seconds[task.codelet] += task.end - task.start
    return (
        f"a serial chain: {count(len(chain), 'task')}, mostly {_worst(seconds)}, each need the one "
        f"before, from task {chain[0].id} to {chain[-1].id}, which leaves other workers idle"
    )


def _transfer(path: _Path) -> str:
    link = _worst(path.links)
    crossings = [one for one in path.schedule.transfers if one.link == link]
    if not crossings:
        return f"a slow link: moving data from {link} would take longer than computing on it"
    nbytes, seconds = sum(t.bytes for t in crossings), sum(t.end - t.start for t in crossings)
    rate = f" at {size(nbytes / seconds)}/s" if seconds > 0 else ""
    if DISK in (crossings[0].source, crossings[0].destination):
        return f"spilling: {size(nbytes)} went from {link}{rate}, so raise memory_limit if you can"
    return f"a slow link: {size(nbytes)} went from {link}{rate}, and tasks could not run without it"


def _worst(blame: Blame) -> str:
    return blame.most_common(1)[0][0]
