"""Probing: an option whose model is short of samples gets a task regardless of its prediction, but
only as many at once as the model is short of."""

from collections import Counter
from collections.abc import Sequence

from startile.runtime.policies.policy import Option, ReadyTask

_HOPELESS = 4.0
"""An option that a regression predicts to be this many times slower is not worth a probe."""


class Probes:
    def __init__(self) -> None:
        self._queued: dict[ReadyTask, object] = {}
        self._counts: Counter[object] = Counter()

    def __contains__(self, task: ReadyTask) -> bool:
        return task in self._queued

    def wanted(self, among: Sequence[Option]) -> Option | None:
        """The first of these that should be probed."""
        short = [o for o in among if o.samples_wanted > self._counts[o.model]]
        if not short:
            return None
        shortest = min([s for o in among if (s := o.predict()[0]) is not None], default=0.0)
        for option in short:
            seconds, source = option.predict()
            if source != "regression" or (seconds or 0.0) <= _HOPELESS * shortest:
                return option
        return None

    def add(self, task: ReadyTask, option: Option) -> None:
        self._queued[task] = option.model
        self._counts[option.model] += 1

    def take(self, task: ReadyTask) -> bool:
        """A worker is taking the task. True if it is a probe."""
        if task not in self._queued:
            return False
        self._counts -= Counter([self._queued.pop(task)])
        return True
