"""Probing: an option whose model is short of samples gets a task regardless of its prediction.

An option is given only as many probes at once as its model lacks samples. However many footprints
are new, only a few probes of one implementation are queued for one model of device.
"""

from collections import Counter
from collections.abc import Sequence

from startile.runtime.scheduler.policies.policy import Option, ReadyTask

_MOST_QUEUED = 3
_HOPELESS = {"regression": 4.0, "prior": 32.0}
"""An option that is predicted to be this many times slower is probed only once it is starved."""


class Probes:
    def __init__(self) -> None:
        self._queued: dict[ReadyTask, Option] = {}
        self._counts: Counter[object] = Counter()
        """The number of queued probes, both by model and by `_family`."""

    def __contains__(self, task: ReadyTask) -> bool:
        return task in self._queued

    def wanted(self, among: Sequence[Option]) -> Option | None:
        """The first of these that should be probed."""
        counts = self._counts
        short = [o for o in among if o.samples_wanted > counts[o.model]]
        if not short:
            return None
        shortest = min([s for o in among if (s := o.predict()[0]) is not None], default=0.0)
        for option in short:
            seconds, source = option.predict()
            hopeless = source in _HOPELESS and (seconds or 0.0) > _HOPELESS[source] * shortest
            if counts[_family(option)] < _MOST_QUEUED and (option.is_starved or not hopeless):
                return option
        return None

    def add(self, task: ReadyTask, option: Option) -> None:
        self._queued[task] = option
        self._counts.update((option.model, _family(option)))

    def take(self, task: ReadyTask) -> bool:
        """Note that a worker is taking the task. Return True if it is a probe."""
        if (option := self._queued.pop(task, None)) is not None:
            self._counts -= Counter((option.model, _family(option)))
        return option is not None


def _family(option: Option) -> object:
    return option.implementation, option.device.model
