"""What is known of durations or energies: each footprint's history, and a regression over them.

Every task has a *size* (see `Option.size`), and a sample is seconds per unit of size. Tasks that
share a footprint but differ a little in work can therefore share a history.
"""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

WINDOW = 15
"""A history is the median of this many latest samples: it ignores spikes, and follows change."""

CALIBRATED = 3
"""The number of samples from which a history is trusted above the regression."""


STARVATION = 100
"""An option is tried again once others have run for this many times its own predicted duration.
So trying costs 1% at most."""


class ModelKey(NamedTuple):
    """The key of a regression. The models that share one differ only in footprint."""

    codelet: str
    implementation: str
    version: str
    device: str
    dtypes: str
    unit: str = "seconds"


class Regression:
    """seconds = a * size^b, by least squares on logarithms, with one point for each footprint."""

    def __init__(self) -> None:
        self._n = self._x = self._y = self._xx = self._xy = 0.0

    def add(self, size: float, seconds: float, weight: int) -> None:
        """Add a point to the regression, or with a weight of -1 remove it again."""
        x, y = math.log(size), math.log(seconds)
        self._n += weight
        self._x += weight * x
        self._y += weight * y
        self._xx += weight * x * x
        self._xy += weight * x * y

    def predict(self, size: float) -> float | None:
        """The predicted seconds for a task of this size. None until there are three footprints
        whose sizes differ enough to show a slope."""
        if self._n < 3:
            return None
        x, y = self._x / self._n, self._y / self._n
        variance = self._xx / self._n - x * x
        if variance < 0.01:
            return None
        slope = min(3.0, max(0.0, (self._xy / self._n - x * y) / variance))
        return math.exp(y + slope * (math.log(size) - x))


class Model:
    """The durations of one footprint."""

    def __init__(self, key: ModelKey, footprint: str, description: str, regression: Regression):
        self.key, self.footprint, self.description = key, footprint, description
        self.regression = regression
        self.samples: deque[float] = deque(maxlen=WINDOW)
        self.calibrated = self.frozen = False
        self.count = 0
        self.stored_count = 0
        self.in_flight = 0
        """The number of tasks that have been given to a worker and will each bring a sample."""
        self.neglected_seconds = 0.0
        """The seconds for which tasks of this footprint have run elsewhere since the last
        sample."""
        self.size = self.rate = self.seconds = 0.0
        """A recent task's size, the history's seconds per unit of size, and their product."""

    @property
    def starved(self) -> bool:
        return self.neglected_seconds > STARVATION * self.seconds > 0

    def learn(self, size: float, seconds: float, runs: int = 1) -> None:
        """Add one sample. `seconds` is the mean duration of `runs` tasks of this size."""
        sample, samples = (seconds or 1e-9) / size, self.samples
        if self.neglected_seconds:
            if self.starved and sample < self.rate / 1.5:  # What it knew no longer holds.
                samples.clear()
            self.neglected_seconds = 0.0
        samples.append(sample)
        self.count += runs
        if self.count % WINDOW < runs or len(samples) < WINDOW:
            self._estimate(size)

    def restore(self, size: float, samples: Iterable[float], count: int) -> None:
        self.samples.extend(samples)
        self.count = self.stored_count = count
        self._estimate(size)

    def _estimate(self, size: float) -> None:
        if self.seconds:
            self.regression.add(self.size, self.seconds, weight=-1)
        self.size, self.rate = size, median(self.samples)
        self.seconds, self.calibrated = size * self.rate, len(self.samples) >= CALIBRATED
        self.regression.add(size, self.seconds, weight=1)
