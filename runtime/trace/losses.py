"""Where the time went: the makespan, less what the work itself needs, divided among causes.

What the longest chain adds to the shared work is known from the bound. The rest lies on the
critical path, as delays between tasks, and as more compute than the bound allows. That surplus is
put down to whatever kept work from the other workers, as far as the path's tasks show it.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from startile.runtime.devices import DISK, HOST
from startile.runtime.trace.bound import Bound
from startile.runtime.trace.durations import Durations, is_off
from startile.runtime.trace.records import Candidate, TaskRecord
from startile.runtime.trace.schedule import NONE, Gate, Schedule, covered
from startile.runtime.trace.sections import count, duration, nicknames, size

_SUBMIT_SECONDS = 200e-6
"""Up to this much of the program's time for each task is the cost of submitting it."""
_SMALL_SECONDS = 500e-6


class Blame(defaultdict[str, float]):
    """Seconds, by the name of what is at fault."""

    def __init__(self) -> None:
        super().__init__(float)

    @property
    def total(self) -> float:
        return sum(self.values())

    @property
    def worst(self) -> str:
        return max(self, key=self.__getitem__)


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
    return tuple([Loss(c, x, _wording(c, x, path, bound)) for c, x in found if x > least])


class _Path:
    def __init__(self, schedule: Schedule, durations: Durations) -> None:
        self.schedule, self.steps = schedule, schedule.critical_path
        self.tasks = [schedule.tasks[i] for i in self.steps.tolist()]
        self.took = np.array([durations.took[task.id] for task in self.tasks])
        self._submissions = np.sort(schedule.submitted)
        self.compute_seconds = float(self.took.sum())
        self.links, self.models, self.probes = Blame(), Blame(), Blame()
        self.avoided = Blame()
        """The links that kept tasks from where they would have ended sooner."""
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
        submissions = np.searchsorted(self._submissions, [since, until], "right")
        in_program = until - since - fetching
        waking = np.maximum(0.0, covered(schedule.blocked, since, until) - fetching)
        submitting = _SUBMIT_SECONDS * (submissions[1] - submissions[0])
        in_runtime = np.minimum(in_program, waking + submitting)
        parts = {reason: seconds[steps] for reason, seconds in schedule.delays_in_span().items()}
        for last, seconds in zip(
            schedule.last_transfer[steps].tolist(), parts["transfer"].tolist(), strict=True
        ):
            if last != NONE:
                self.links[schedule.transfers[last].link] += seconds
        parts["transfer"] += fetching
        parts["overhead"] += in_runtime
        parts["compiling"] += (schedule.end - schedule.start)[steps] - self.took
        parts["program"] = in_program - in_runtime
        return {cause: float(seconds.sum()) for cause, seconds in parts.items()}

    def suspects(self) -> dict[str, float]:
        """How much of the path's compute each might have put there. The surest come first."""
        schedule, steps = self.schedule, self.steps
        # No other task was unfinished, from its submission to its end.
        is_alone = np.searchsorted(self._submissions, schedule.end[steps]) == steps + 1
        is_alone &= schedule.submitted[steps] >= np.append(schedule.end, -np.inf)[steps - 1]
        return {
            "cost model": self.models.total,
            "probes": self.probes.total,
            "transfer": self.avoided.total,
            "memory": float(self.took[schedule.gate[steps] == Gate.MEMORY].sum()),
            "program": float(self.took[is_alone].sum()),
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
                    self.avoided[f"{chosen.node} to {rival.node}"] += took
                    return


def _model(task: TaskRecord, candidate: Candidate, actual: float | None = None) -> str:
    names = nicknames((one.kind, one.device) for one in task.candidates)
    name = f"{task.codelet} on {names.get(candidate.device)}"
    if actual is None:
        return name
    way = "slower" if actual > (candidate.duration or 0.0) else "faster"
    return f"{name} ran far {way} than its {candidate.source} said"


def _wording(cause: str, seconds: float, path: _Path, bound: Bound) -> str:
    match cause:
        case "chain":
            return _chain(bound.chain)
        case "transfer":
            return _transfer(path, seconds)
        case "cost model":
            return f"a wrong cost model: {path.models.worst}, so tasks were misplaced"
        case "overhead":
            return _overhead(path, seconds)
        case "probes":
            return f"probes that measured {path.probes.worst}, which a later run will not need"
    return {
        "program": "the program itself: workers had nothing to do while it computed, held data, "
        "or waited for one task before it submitted the next",
        "compiling": "compiling or loading kernels, which a warm run does not do",
        "memory": "waiting for memory: tasks could not start until others had freed temporaries",
        "declined": "attempts that an implementation gave up, so that tasks were placed again",
        "recovery": "recovering from lost workers",
        "placement": "uneven placement: some workers were idle, or had tasks that others do "
        "faster, while the rest were busy, so try another policy or smaller tasks",
    }[cause]


def _chain(chain: list[TaskRecord]) -> str:
    if len(chain) == 1:
        return f"a single task, {chain[0].id} ({chain[0].codelet}), too large to share out"
    seconds = Blame()
    for task in chain:
        seconds[task.codelet] += task.end - task.start
    return (
        f"a serial chain: {count(len(chain), 'task')}, mostly {seconds.worst}, each need the one "
        f"before, from task {chain[0].id} to {chain[-1].id}, which leaves other workers idle"
    )


def _overhead(path: _Path, seconds: float) -> str:
    typical, each = float(np.median(path.took)), seconds / len(path.took)
    text = f"the runtime's overhead, {duration(each)} for each task on the critical path"
    if typical > _SMALL_SECONDS and typical > each:
        return f"{text}, in submitting it, starting it or waking the program"
    return (
        f"{text}: tasks are too small (half take {duration(typical)} or less), so give each "
        "more work, as larger tiles do, or capture the graph and replay it"
    )


def _transfer(path: _Path, seconds: float) -> str:
    if path.links.total < seconds / 2:
        return (
            f"a slow link: moving data from {path.avoided.worst} would have taken longer than "
            "computing on it, so tasks stayed where they were"
        )
    link = path.links.worst
    crossings = [one for one in path.schedule.transfers if one.link == link]
    nbytes, busy = sum(t.bytes for t in crossings), sum(t.end - t.start for t in crossings)
    moved = (
        f"{count(len(crossings), 'transfer')} from {link} took {duration(busy)} for {size(nbytes)}"
    )
    if DISK in (crossings[0].source, crossings[0].destination):
        return f"spilling: {moved}, so raise memory_limit if you can"
    return f"a slow link: {moved}"
