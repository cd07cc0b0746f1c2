"""An option: one way to run a task, and what that is predicted to take."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from startile.runtime.devices import Device
from startile.runtime.models import CALIBRATED, Model, ModelKey
from startile.runtime.models.model import STARVATION, Regression
from startile.runtime.tasks.codelet import Implementation

Prediction = tuple[float | None, str | None]
"""Seconds, and their source."""


@dataclass(slots=True, eq=False)
class Option:
    """An implementation on a device.

    Policies may use `index`, `implementation`, `device`, `predict`, `joules`, `model`, `is_starved`
    and `samples_wanted`. The other members are the runtime's own.
    """

    index: int
    """Among the task's options."""
    implementation: Implementation
    device: Device
    history: Model
    """The durations of its footprint."""
    _prior: tuple[float | None, str | None]
    size: float
    """What durations are taken to scale with: the prior, or without one the bytes touched."""
    _declared_joules: float | None = None
    energy_history: Model | None = None
    """The metered energies of its footprint, on a device that has a meter."""
    function: Callable[..., Any] | None = None
    """What to call. None until `prepare` has run."""
    overloads: Sized = ()
    """What a Numba function has compiled so far."""
    correct: Callable[[Prediction], Prediction] | None = None
    """Adjusts its model's predictions for this one device, as a cluster does for a slow worker."""

    def predict(self) -> Prediction:
        """Seconds, and their source: "history", "regression" or "prior". Or (None, None)."""
        model = self.history
        if model.calibrated:
            prediction: Prediction = model.rate * self.size, "history"
        elif seconds := model.regression.predict(self.size):
            prediction = seconds, "regression"
        else:
            prediction = (model.rate * self.size, "history") if model.samples else self._prior
        return prediction if self.correct is None else self.correct(prediction)

    def joules(self, seconds: float | None) -> float | None:
        """The energy of a run that lasts so long: as metered before, else as declared, else from
        the device's power. None if there is none of these."""
        if self.energy_history is not None and self.energy_history.samples:
            return self.energy_history.rate * self.size
        if self._declared_joules is None and self.device.watts is not None and seconds is not None:
            return self.device.watts * seconds
        return self._declared_joules

    @property
    def model(self) -> object:
        """Equal for the options that learn from the same runs."""
        return self.history

    @property
    def is_starved(self) -> bool:
        """Whether its rivals have run for so long that trying it would cost little."""
        return self.history.neglected_seconds > STARVATION * (self.predict()[0] or 0.0)

    @property
    def samples_wanted(self) -> int:
        """How many runs its model is short of, beyond those that workers have taken."""
        model = self.history
        if model.frozen:
            return 0
        return max(CALIBRATED - len(model.samples), model.starved) - model.in_flight

    def prepare(self, dtypes: tuple[Any, ...], cache: Path | None) -> Callable[..., Any]:
        function = self.implementation.function
        if self.implementation.compiles:
            function = function(dtypes, cache)
        self.overloads = getattr(function, "overloads", ())
        self.function = function
        return function


def option_taking(
    seconds: float, index: int, implementation: Implementation, device: Device
) -> Option:
    """For a simulation in which the duration is given, and nothing is learned."""
    key = ModelKey("", implementation.name, "", device.model, "")
    model = Model(key, "", "", Regression())
    model.frozen = True
    return Option(index, implementation, device, model, (seconds, "prior"), 1.0)
