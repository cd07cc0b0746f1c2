"""StarPU's dmda and dmdas: place each ready task where it is predicted to end first.

For each option, in seconds from now,

    end     = max(wait, transfer) + duration + the rest of its group
    fitness = time weight * end + transfer weight * transfer + energy weight * joules

and the lowest fitness wins. A device's workers are alike, so a task is placed on a device and
taken by whichever of them is idle first. A group gets one of them as its home, until an idle
worker steals it.

An option that has not been measured is *probed*: it gets a task regardless of fitness, but only
as many as it needs to be calibrated.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from numbers import Real

from startile.runtime.devices import Device, Worker
from startile.runtime.errors import ArgumentError
from startile.runtime.job import Score, TaskJob
from startile.runtime.models import CALIBRATED, Model
from startile.runtime.policies.policy import MachineView
from startile.runtime.signature import Option

_GUESS_SECONDS = 1e-4
"""What a task of unknown duration weighs in a queue."""

_HOPELESS = 4.0
"""An option that a regression predicts to be this many times slower is not worth a probe."""

_Heap = list[tuple[int, int, int, TaskJob, Option, float]]
"""Three numbers that order the tasks, then each task, its option, and its predicted seconds."""


class _Queues:
    """The tasks placed on one device."""

    def __init__(self) -> None:
        self.shared: _Heap = []
        self.own: dict[Worker, _Heap] = {}
        """The tasks of the groups at home on each worker. No heap here is empty."""
        self.seconds = 0.0
        self.own_seconds: dict[Worker, float] = defaultdict(float)


class Dmda:
    """Data-aware placement, with tasks taken in order of arrival.

    `time` and `transfer` weigh seconds. `energy` is in seconds per joule.
    """

    _sorted = False

    def __init__(self, time: float = 1.0, transfer: float = 1.0, energy: float = 0.001) -> None:
        for name, weight in (("time", time), ("transfer", transfer), ("energy", energy)):
            if not isinstance(weight, Real) or not 0 <= weight < math.inf:
                raise ArgumentError(f"the weight {name} must be a number >= 0, not {weight!r}")
        self.time, self.transfer, self.energy = float(time), float(transfer), float(energy)
        self._queues: dict[Device, _Queues] = defaultdict(_Queues)
        self._probes: dict[TaskJob, Model] = {}
        self._arrivals = itertools.count()

    def push(self, job: TaskJob, view: MachineView) -> None:
        options, group = job.signature.options, job.group
        home = None if group is None else group.home
        if len(options) == 1:
            option, job.reason = options[0], "only option"
            job.scores = (self._score(job, option, view, 0.0),)
        else:
            option = self._choose(job, options, view, home.device if home else None)
            if job.reason == "probe":
                self._probes[job] = option.model

        device, seconds = option.device, job.scores[option.index][0] or _GUESS_SECONDS
        if self._sorted:
            missing = 0 if device.link is None else view.missing_bytes(job, device)
            entry = (-job.priority, missing, job.id, job, option, seconds)
        else:
            entry = (0, 0, next(self._arrivals), job, option, seconds)
        queues = self._queues[device]
        queues.seconds += seconds
        if group is not None and home is None:
            home = group.home = self._least_loaded(device, view)
        if home is not None and home.device is device:
            heappush(queues.own.setdefault(home, []), entry)
            queues.own_seconds[home] += seconds
        else:
            heappush(queues.shared, entry)

    def pop(self, worker: Worker, view: MachineView) -> tuple[TaskJob, Option] | None:
        queues = self._queues[worker.device]
        shared, own = queues.shared, queues.own
        if shared and not (worker in own and own[worker][0] < shared[0]):
            _, _, _, job, option, seconds = heappop(shared)
        elif owner := worker if worker in own else self._victim(queues, view):
            _, _, _, job, option, seconds = heappop(own[owner])
            queues.own_seconds[owner] -= seconds
            if not own[owner]:
                del own[owner], queues.own_seconds[owner]
            if job.group:
                job.group.home = worker
        else:
            return None
        queues.seconds = queues.seconds - seconds if shared or own else 0.0

        if len(job.scores) > 1 and self._probes.pop(job, None) is None:
            option = self._reconsider(job, option, view)
        return job, option

    def _score(self, job: TaskJob, option: Option, view: MachineView, rest: float) -> Score:
        device = option.device
        duration, source = option.predict()
        wait = min(view.busy_until[device]) - view.now
        wait = (wait if wait > 0.0 else 0.0) + self._queues[device].seconds / device.workers
        transfer = 0.0 if device.link is None else view.transfer_seconds(job, device)
        if duration is None:
            return None, None, wait, transfer, rest, None
        end = (wait if wait > transfer else transfer) + duration + rest
        joules = job.signature.joules or 0.0
        fitness = self.time * end + self.transfer * transfer + self.energy * joules
        return duration, source, wait, transfer, rest, fitness

    def _choose(
        self, job: TaskJob, among: Sequence[Option], view: MachineView, home: Device | None
    ) -> Option:
        """Score all the job's options, and return the best of `among`, with the reason set."""
        job.scores = scores = tuple(
            self._score(job, option, view, view.group_seconds(job, option.device))
            for option in job.signature.options
        )
        shortest = min([score[0] for score in scores if score[0] is not None], default=0.0)
        for option in among:
            (duration, source, *_), model = scores[option.index], option.model
            needed = CALIBRATED - model.count - model.in_flight
            hopeless = source == "regression" and (duration or 0.0) > _HOPELESS * shortest
            if needed > 0 and not hopeless and [*self._probes.values()].count(model) < needed:
                job.reason = "probe"
                return option

        def fitness(option: Option) -> float:
            known = scores[option.index][-1]
            return math.inf if known is None else known

        best = min(among, key=fitness)
        job.reason = "lowest fitness" if fitness(best) < math.inf else "nothing measured"
        if best.device is not home and (at_home := [o for o in among if o.device is home]):
            best, job.reason = min(at_home, key=fitness), "with its group"
        return best

    def _reconsider(self, job: TaskJob, placed: Option, view: MachineView) -> Option:
        """A burst of tasks is placed before its probes return. Choose again among the device's
        implementations, with what they have shown since."""
        rivals = [option for option in job.signature.options if option.device is placed.device]
        if len(rivals) == 1 or all(job.scores[o.index][1] == "history" for o in rivals):
            return placed
        return self._choose(job, rivals, view, None)

    def _least_loaded(self, device: Device, view: MachineView) -> Worker:
        busy_until, queued = view.busy_until[device], self._queues[device].own_seconds

        def free_at(worker: Worker) -> tuple[float, bool]:
            when = max(view.now, busy_until[worker.index]) + queued.get(worker, 0.0)
            return when, worker not in view.idle

        return min(view.workers[device], key=free_at)

    def _victim(self, queues: _Queues, view: MachineView) -> Worker | None:
        """The busy worker with the most work waiting. An idle one is about to take its own."""
        busy = [worker for worker in queues.own if worker not in view.idle]
        return max(busy, key=queues.own_seconds.__getitem__, default=None)


class Dmdas(Dmda):
    """`Dmda` with sorted queues: highest priority first, then fewest missing bytes, then the
    task submitted first. Following the program's order finishes temporaries before it starts more.
    """

    _sorted = True
