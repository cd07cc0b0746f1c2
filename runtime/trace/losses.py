"""Where the time went: the makespan, less what the work itself needs, divided among causes.

What the longest chain adds to the shared work is known from the bound. The rest lies on the
critical path, as delays between tasks, and as more compute than the bound allows. That surplus is
put down first to placements that the path's tasks show to be mistaken. What is left goes by how
idle the other workers were during each task, to whatever had kept that task from starting sooner.
"""

from collections import defaultdict

import numpy as np

from startile.runtime.trace.bound import Bound
from startile.runtime.trace.durations import Durations, is_off
from startile.runtime.trace.records import Candidate, TaskRecord
from startile.runtime.trace.schedule import NONE, Gate, Schedule, covered
from startile.runtime.trace.sections import nicknames

SUBMIT_SECONDS = 200e-6
"""The program's time between two submissions counts as the cost of submitting, up to this much."""
_CAUSES = {
    Gate.DEPENDENCY: "chain",
    Gate.WORKER: "placement",
    Gate.PROGRAM: "program",
    Gate.MEMORY: "memory",
    Gate.TURN: "commute",
    Gate.FORGOTTEN: "placement",
}


class Blame(defaultdict[str, float]):
    """Lost seconds, by the name of what is at fault."""

    def __init__(self) -> None:
        super().__init__(float)

    @property
    def total(self) -> float:
        return sum(self.values())

    @property
    def worst(self) -> str:
        return max(self, key=self.__getitem__)


def lost_seconds(path: "Path", bound: Bound) -> dict[str, float]:
    """The lost seconds by cause. They add up to the schedule's span less `bound.work_seconds`."""
    seconds, surplus = Blame(), float(path.took.sum()) - bound.seconds
    seconds.update(path.delays)
    if surplus < 0 and (delayed := seconds.total):  # Some delays were hidden behind work.
        seconds.update({cause: x * max(0.0, 1 + surplus / delayed) for cause, x in seconds.items()})
    surplus = max(0.0, surplus)
    mistakes = {"cost model": path.models, "probes": path.probes, "transfer": path.avoided}
    for cause, blame in mistakes.items():
        seconds[cause] += (taken := min(surplus, blame.total))
        surplus -= taken
    weights = path.idleness()
    seconds["chain"] = unexplained = bound.seconds - bound.work_seconds
    for cause in ("chain", "program"):  # The bound's chain starts with the program, too.
        weights[cause] -= (taken := min(unexplained, weights[cause]))
        unexplained -= taken
    weights["placement"] += 1e-9 * surplus
    for cause, weight in weights.items() if surplus else ():
        seconds[cause] += surplus * weight / weights.total
    return seconds


class Path:
    """The critical path, and the time that its tasks lost."""

    def __init__(self, schedule: Schedule, durations: Durations, workers: int) -> None:
        self._workers = workers
        self.schedule, self.steps = schedule, schedule.critical_path
        self.tasks = [schedule.tasks[i] for i in self.steps.tolist()]
        self.took = np.array([durations.took[task.id] for task in self.tasks])
        self._regret_seconds = 0.0
        self.links, self.models, self.probes = Blame(), Blame(), Blame()
        self.avoided = Blame()
        """The seconds lost to each link that kept tasks from a device where they would have ended
        sooner."""
        for task in self.tasks:
            if len(task.candidates) > 1 and not task.compiled:
                self._question_placement(task, durations)
        self.delays = self._delays()
        """The seconds of the span in which no task of the path was running, by reason."""

    def _delays(self) -> dict[str, float]:
        schedule, steps = self.schedule, self.steps
        since = np.append(schedule.end, schedule.first_start)[schedule.opener[steps]]
        until = np.maximum(since, schedule.opened[steps])
        since, until = np.append(since, schedule.end[-1]), np.append(until, schedule.last_end)
        moves = schedule.transfers
        fetching = covered([(one.start, one.end) for one in moves], since, until)
        if (fetched := float(fetching.sum())) > 0:
            scale = fetched / sum([one.end - one.start for one in moves])
            for one in moves:
                self.links[one.link] += scale * (one.end - one.start)
        submissions = np.searchsorted(np.sort(schedule.submitted), [since, until], "right")
        in_program = until - since - fetching
        waking = np.maximum(0.0, covered(schedule.blocked, since, until) - fetching)
        submitting = SUBMIT_SECONDS * (submissions[1] - submissions[0])
        in_runtime = np.minimum(in_program, waking + submitting)
        parts = {reason: seconds[steps] for reason, seconds in schedule.delays_in_span().items()}
        for last, seconds in zip(
            schedule.last_transfer[steps].tolist(), parts["transfer"].tolist(), strict=True
        ):
            if last != NONE:
                self.links[schedule.transfers[last].link] += seconds
        found = {cause: float(seconds.sum()) for cause, seconds in parts.items()}
        found["transfer"] += fetched
        found["overhead"] += float(in_runtime.sum())
        found["compiling"] += float(((schedule.end - schedule.start)[steps] - self.took).sum())
        return found | {"program": float((in_program - in_runtime).sum())}

    def idleness(self) -> Blame:
        """The time of each task, times the share of the workers that were idle meanwhile."""
        schedule, steps, blame = self.schedule, self.steps, Blame()
        starts, ends = schedule.start[steps], schedule.end[steps]
        before, after = schedule.busy_seconds(np.stack([starts, ends]))
        idle = np.maximum(0.0, ends - starts - (after - before) / self._workers)
        for gate, cause in _CAUSES.items():
            blame[cause] += float(idle[schedule.gate[steps] == gate].sum())
        # On a device that is slower than another, a task was placed badly however soon it began.
        if (moved := min(self._regret_seconds, blame.total)) > 0:
            blame.update({cause: x * (1 - moved / blame.total) for cause, x in blame.items()})
        blame["placement"] += self._regret_seconds
        return blame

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
                if rival.fitness is not None and (rival.transfer or 0.0) > seconds:
                    self.avoided[f"{chosen.node} to {rival.node}"] += took
                    return
        self._regret_seconds += max(0.0, took - min(seconds for _, seconds in would_take))


def _model(task: TaskRecord, candidate: Candidate, actual: float | None = None) -> str:
    names = nicknames((one.kind, one.device) for one in task.candidates)
    name = f"{task.codelet} on {names.get(candidate.device)}"
    if actual is None:
        return name
    way = "slower" if actual > (candidate.duration or 0.0) else "faster"
    return f"{name} ran far {way} than its {candidate.source} said"
