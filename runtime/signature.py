"""All that follows from a task's codelet, shapes, dtypes and args, worked out once and cached.

That is its footprint, its cost features, and the options for running it. A task that nothing can
run is refused here, at submission.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from startile.runtime import footprint
from startile.runtime.codelet import Codelet, Description, Implementation, Mode, Work
from startile.runtime.devices import Device
from startile.runtime.errors import ArgumentError, ArgumentTypeError, StartileError
from startile.runtime.models import CALIBRATED, Model, ModelKey, Models

Spec = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and dtype of a view."""

Place = tuple[str, str, str | None, str | None]
"""An implementation's name and kind, and the model and memory node of a device, if there is one."""

_CACHED = 8192


@dataclass(slots=True, eq=False)
class Option:
    """One way to run a task: an implementation on a device."""

    index: int
    """Among the signature's options."""
    implementation: Implementation
    device: Device
    model: Model
    prior_seconds: float | None
    size: float
    """What durations are taken to scale with: the prior, or without one the bytes touched."""
    function: Callable[..., Any] | None
    """None until an implementation that compiles has done so."""
    overloads: Sized
    """What a Numba function has compiled so far."""

    def predict(self) -> tuple[float | None, str | None]:
        """Seconds, and their source: "history", "regression" or "prior". Or (None, None)."""
        model = self.model
        if model.count < CALIBRATED and (seconds := model.regression.predict(self.size)):
            return seconds, "regression"
        if model.count:
            return model.rate * self.size, "history"
        return self.prior_seconds, None if self.prior_seconds is None else "prior"

    def prepare(self, dtypes: tuple[Any, ...], cache: Path | None) -> Callable[..., Any]:
        function: Callable[..., Any] = self.implementation.function(dtypes, cache)
        self.function = function
        return function


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    codelet: Codelet
    dtypes: tuple[Any, ...]
    modes: tuple[Mode, ...]
    """Of each view, with lists of views laid flat."""
    list_lengths: tuple[int | None, ...]
    """For each argument, its length if it is a list. Empty if none is."""
    joules: float | None
    options: tuple[Option, ...]
    outline: tuple[Any, ...]
    """What the trace keeps of all this. See `trace/entries.py`."""


class SpecList(tuple[Spec, ...]):
    """The specs of a list of views."""


class Signatures:
    """The cache of signatures for one runtime's devices and models."""

    def __init__(self, devices: Sequence[Device], models: Models) -> None:
        self._devices, self._models = devices, models
        self._cache: dict[Any, Signature] = {}

    def get(
        self, codelet: Codelet, specs: list[Any], args: dict[str, Any] | None, on: str | None
    ) -> Signature:
        """`specs` has a `Spec` or a `SpecList` for each argument."""
        key: tuple[Any, ...] = (codelet.implementations, on, *specs)
        if args and not codelet.looks_at_args:
            key += (*args,)
        elif args:
            types = (*map(type, args.values()),)
            if not footprint.PLAIN.issuperset(types):
                return self._build(_Question(codelet, specs, args), on)
            key += (*args, *args.values(), types)
        signature = self._cache.get(key)
        if signature is None:
            if len(self._cache) >= _CACHED:
                self._cache.clear()
            signature = self._cache[key] = self._build(_Question(codelet, specs, args or {}), on)
        return signature

    def _build(self, question: "_Question", on: str | None) -> Signature:
        codelet, specs = question.codelet, question.specs
        eligible, refusals = self._sift(question, on)
        dtypes = footprint.dtype_names(question.dtypes)
        text = footprint.describe(
            question.shapes, dtypes, question.ask("footprint", codelet.footprint)
        )
        hashed, cost, joules = footprint.hash64(text), question.cost(), question.joules()

        options = []
        for index, (implementation, device) in enumerate(eligible):
            key = ModelKey(
                codelet.name, implementation.name, implementation.version, device.model, dtypes
            )
            model = self._models.get(key, hashed, text)
            prior = device.prior_seconds(Work(**cost)) if "flops" in cost else cost.get("seconds")
            size = max(1.0, _bytes(specs)) if prior is None else max(1e-9, prior)
            function = None if implementation.compiles else implementation.function
            overloads = getattr(function, "overloads", ())
            options.append(
                Option(index, implementation, device, model, prior, size, function, overloads)
            )

        lengths = tuple(len(spec) if isinstance(spec, SpecList) else None for spec in specs)
        modes = tuple(
            mode
            for mode, length in zip(codelet.modes, lengths, strict=True)
            for _ in range(1 if length is None else length)
        )
        places = tuple(_place(*pair) for pair in eligible)
        mode_names = tuple(mode.name for mode in modes)
        outline = codelet.name, hashed, text, mode_names, (*cost.items(),), joules, places, refusals
        nested = lengths if lengths.count(None) < len(lengths) else ()
        return Signature(codelet, question.dtypes, modes, nested, joules, (*options,), outline)

    def _sift(
        self, question: "_Question", on: str | None
    ) -> tuple[list[tuple[Implementation, Device]], tuple[tuple[Place, str], ...]]:
        """The (implementation, device) pairs that can run the task, and why the others cannot."""
        eligible: list[tuple[Implementation, Device]] = []
        refusals: list[tuple[Place, str]] = []
        for implementation in question.codelet.implementations:
            devices = [device for device in self._devices if device.kind == implementation.kind]
            if not devices:
                refusals.append((_place(implementation, None), f"no {implementation.kind} worker"))
            elif on not in (None, implementation.kind):
                refusals += [(_place(implementation, device), f"on={on!r}") for device in devices]
            elif reason := question.objection(implementation):
                refusals += [(_place(implementation, device), reason) for device in devices]
            else:
                eligible += [(implementation, device) for device in devices]
        if not eligible:
            reasons = "; ".join(f"{place[0]}: {reason}" for place, reason in refusals)
            raise ArgumentError(
                f"nothing can run {question.codelet.name} ({reasons or 'it has no implementation'})"
            )
        return eligible, tuple(refusals)


class _Question:
    """One task's shapes, dtypes and args, put to the functions that its codelet declares."""

    def __init__(self, codelet: Codelet, specs: Sequence[Any], args: Mapping[str, Any]) -> None:
        self.codelet, self.specs, self.args = codelet, specs, MappingProxyType(args)
        self.shapes, self.dtypes = _column(specs, 0), _column(specs, 1)

    def ask(self, what: str, function: Description | None) -> Any:
        try:
            return function(self.shapes, self.dtypes, self.args) if function else None
        except StartileError:
            raise
        except Exception as error:
            raise ArgumentError(
                f"the {what} function of {self.codelet.name}, called with (shapes, dtypes, args), "
                f"raised {error!r}"
            ) from error

    def objection(self, implementation: Implementation) -> str | None:
        if not implementation.compiles:
            self._check_parameters(implementation.function)
        verdict = self.ask("can_run", implementation.can_run) if implementation.can_run else True
        if isinstance(verdict, str) or not verdict:
            return verdict or f"can_run returned {verdict!r}"
        return None

    def cost(self) -> dict[str, float]:
        cost = self.ask("cost", self.codelet.cost)
        if isinstance(cost, Work):
            return {name: self._amount(name, getattr(cost, name)) for name in ("flops", "bytes")}
        return {} if cost is None else {"seconds": self._amount("a cost", cost)}

    def joules(self) -> float | None:
        joules = self.ask("energy", self.codelet.energy)
        return None if joules is None else self._amount("an energy", joules)

    def _amount(self, what: str, value: Any) -> float:
        if not isinstance(value, Real) or not 0 <= float(value) < 1e30:
            raise ArgumentError(
                f"{self.codelet.name} declares {what} of {value!r}: it must be a finite number >= 0"
            )
        return float(value)

    def _check_parameters(self, function: Callable[..., Any]) -> None:
        try:
            parameters = inspect.signature(function)
        except ValueError:  # Some functions written in C do not say what they take.
            return
        try:
            parameters.bind(*self.specs, **self.args)
        except TypeError as error:
            raise ArgumentTypeError(
                f"{self.codelet.name}{parameters} cannot take {len(self.specs)} array(s) "
                f"and args {list(self.args)}: {error}"
            ) from None


def _place(implementation: Implementation, device: Device | None) -> Place:
    model, node = (device.model, device.node) if device else (None, None)
    return implementation.name, implementation.kind, model, node


def _column(specs: Sequence[Any], index: int) -> tuple[Any, ...]:
    return tuple([_column(s, index) if isinstance(s, SpecList) else s[index] for s in specs])


def _bytes(specs: Sequence[Any]) -> float:
    return sum(
        _bytes(s) if isinstance(s, SpecList) else math.prod(s[0]) * s[1].itemsize for s in specs
    )
