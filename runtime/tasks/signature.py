"""All that follows from a task's codelet, shapes, dtypes and args, worked out once and cached.

That is its footprint, its cost features, and the options for running it. A task that nothing can
run is refused here, at submission.
"""

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np

from startile.runtime.base import footprint
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError, StartileError
from startile.runtime.base.modes import Mode
from startile.runtime.base.work import Work
from startile.runtime.data.root import View
from startile.runtime.devices import Device
from startile.runtime.devices.device import SIMULATED
from startile.runtime.devices.pins import is_named, worker_named
from startile.runtime.models import ModelKey, Models
from startile.runtime.tasks.codelet import Codelet, Description, Implementation, kind_for
from startile.runtime.tasks.option import Option, Prediction

Spec = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and dtype of a view."""

Place = tuple[str, str, str | None, str | None]
"""An implementation's name, and the kind, model and memory node of a device, if there is one."""

_CACHED_OPTIONS = 1 << 15


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    codelet: Codelet
    dtypes: tuple[Any, ...]
    modes: tuple[Mode, ...]
    """Of each view, with lists of views laid flat."""
    list_lengths: tuple[int | None, ...]
    """For each argument, its length if it is a list. Empty if none is."""
    options: tuple[Option, ...]
    outline: tuple[Any, ...]
    """What the trace keeps of all this. See `trace/entries.py`."""
    devices: Sequence[Device] = ()
    """All those that were considered. A cluster's change."""
    pinned: int | None = None
    """The index of the one worker that may run it, if `on` names one."""

    @property
    def on(self) -> str | None:
        kind: str | None = self.outline[-1]
        return kind

    def without(self, dropped: Option, reason: str) -> "Signature":
        kept = [option for option in self.options if option is not dropped]
        *head, places, refusals, on = self.outline
        refusal = places[dropped.index], reason
        outline = *head, tuple(places[option.index] for option in kept), (refusal, *refusals), on
        options = tuple(replace(option, index=i) for i, option in enumerate(kept))
        return replace(self, options=options, outline=outline)


class SpecList(tuple[Spec, ...]):
    """The specs of a list of views."""


Misfits = tuple[tuple[str, str], ...]
"""The memory nodes that are too small for a task, each with the reason in words."""


class Signatures:
    """The cache of signatures for one runtime's devices and models."""

    def __init__(
        self,
        devices: Sequence[Device],
        models: Models,
        described: bool = False,
        corrections: Mapping[Device, Callable[[Prediction], Prediction]] | None = None,
    ) -> None:
        """On a `described` machine, only CPU implementations can really be called."""
        self.devices, self._models, self._described = devices, models, described
        self._corrections = corrections or {}
        self.absent: Sequence[Device] = ()
        """Devices that have left a cluster, and may return. Tasks may still be pinned to them."""
        self._cache: dict[Any, Signature] = {}
        self._cache_limit = max(256, _CACHED_OPTIONS // max(4, len(devices)))
        self._barred: dict[tuple[Implementation, Device], str] = {}

    def bar(self, option: Option, reason: str) -> None:
        """No later task gets this implementation on this device."""
        self._barred[option.implementation, option.device] = reason
        self._cache.clear()

    def get(
        self,
        codelet: Codelet,
        specs: list[Any],
        args: dict[str, Any] | None,
        on: str | None,
        misfits: Misfits = (),
    ) -> Signature:
        """`specs` has a `Spec` or a `SpecList` for each argument."""
        key: tuple[Any, ...] = (codelet.implementations, on, misfits, *specs)
        if args and not codelet.looks_at_args:
            key += (*args,)
        elif args:
            types = (*map(type, args.values()),)
            if not footprint.PLAIN.issuperset(types):
                return self._build(_Question(codelet, specs, args), on, misfits)
            key += (*args, *args.values(), types)
        signature = self._cache.get(key)
        if signature is None:
            if len(self._cache) >= self._cache_limit:
                self._cache.clear()
            question = _Question(codelet, specs, args or {})
            signature = self._cache[key] = self._build(question, on, misfits)
        return signature

    def again(
        self,
        old: Signature,
        views: Sequence[View],
        args: dict[str, Any] | None,
        misfits: Misfits = (),
    ) -> Signature:
        """The signature, for these devices, of a task that has one for others."""
        specs = (view.spec for view in views)
        nested = [
            next(specs) if length is None else SpecList(itertools.islice(specs, length))
            for length in old.list_lengths or [None] * len(views)
        ]
        return self.get(old.codelet, nested, args, old.on, misfits)

    def explained(self, signature: Signature, why_not: Mapping[Device, str]) -> Signature:
        """With these reasons, in place of any others, why the devices cannot run its tasks."""
        key = signature, *why_not.items()
        if (known := self._cache.get(key)) is None:
            *head, refusals, on = signature.outline
            able = {option.device for option in signature.options}
            stated = {(d.kind, d.model, d.node): why for d, why in why_not.items() if d not in able}
            names = {place[1:]: place[0] for place, _ in refusals}
            refusals = (
                *(((names.get(where, where[0]), *where), why) for where, why in stated.items()),
                *(refusal for refusal in refusals if refusal[0][1:] not in stated),
            )
            known = self._cache[key] = replace(signature, outline=(*head, refusals, on))
        return known

    def _build(self, question: "_Question", on: str | None, misfits: Misfits) -> Signature:
        codelet, specs = question.codelet, question.specs
        eligible, refusals = self._sift(question, on, dict(misfits))
        question.describe()
        options = tuple(self._option(question, i, *pair) for i, pair in enumerate(eligible))
        lengths = tuple(len(spec) if isinstance(spec, SpecList) else None for spec in specs)
        declared = [
            mode
            for mode, length in zip(codelet.modes, lengths, strict=True)
            for _ in range(1 if length is None else length)
        ]
        outline = (
            codelet.name, question.footprint, question.text, tuple(mode.name for mode in declared),
            (*question.cost(codelet.cost).items(),), tuple(place_of(*pair) for pair in eligible),
            refusals, on,
        )  # fmt: skip
        nested = lengths if lengths.count(None) < len(lengths) else ()
        modes = (*declared,)
        given = codelet, question.dtypes, modes, nested, options, outline, self.devices
        return Signature(*given, worker_named(options[0].device, on))

    def _option(
        self, question: "_Question", index: int, implementation: Implementation, device: Device
    ) -> Option:
        codelet, models = question.codelet, self._models
        # How long its simulator took says nothing of a simulated device.
        version = "" if models.frozen and SIMULATED in device.features else implementation.version
        key = ModelKey(
            codelet.name, implementation.name, version, device.model, question.dtype_names
        )
        about = functools.partial(_about, implementation, device)
        cost = question.cost(implementation.cost or codelet.cost, **about("cost"))
        seconds = device.prior_seconds(Work(**cost)) if "flops" in cost else cost.get("seconds")
        size = max(1.0, question.nbytes) if seconds is None else max(1e-9, seconds)
        prior: tuple[float | None, str | None] = (None, None)
        if seconds is not None:
            prior = seconds, "prior"
        elif models.frozen:  # Nothing will ever be measured, and the clock must advance.
            prior = device.prior_seconds(Work(bytes=size)), "guess"
        joules = question.joules(implementation.energy or codelet.energy, **about("energy"))
        option = Option(
            index, implementation, device, models.get(key, question.footprint, question.text),
            prior, size, joules, correct=self._corrections.get(device),
        )  # fmt: skip
        if type(device).read_meter is not Device.read_meter:
            key = key._replace(unit="joules")
            option.energy_history = models.get(key, question.footprint, question.text)
        is_on_paper = self._described or (models.frozen and device.kind == "cuda")
        if is_on_paper and type(device) is Device and implementation.kind != "cpu":
            option.function = _on_the_cpu(question, device)
        return option

    def _sift(
        self, question: "_Question", on: str | None, misfits: dict[str, str]
    ) -> tuple[list[tuple[Implementation, Device]], tuple[tuple[Place, str], ...]]:
        """The (implementation, device) pairs that can run the task, and why the others cannot."""
        codelet = question.codelet
        eligible: list[tuple[Implementation, Device]] = []
        refusals: list[tuple[Place, str]] = []
        runners: dict[str | None, list[Device]] = {}
        devices = self.devices
        if on is not None and not any(is_named(device, on) for device in devices):
            devices = [*devices, *[device for device in self.absent if is_named(device, on)][-1:]]
        for device in devices:
            runners.setdefault(kind_for(codelet, device), []).append(device)
        for implementation in codelet.implementations:
            if (kind := implementation.kind) not in runners:
                runners[kind] = []  # One refusal stands for all of its kind.
                is_alone = sum([one.kind == kind for one in codelet.implementations]) == 1
                name = implementation.name if is_alone else kind
                refusals.append(((name, kind, None, None), f"no {kind} worker"))
            said: set[tuple[str, str]] = set()
            for device in runners[kind]:
                reason = None if is_named(device, on) else f"on={on!r}"
                if reason := reason or question.objection(implementation, device):
                    if (device.model, reason) not in said:  # The first speaks for its model.
                        refusals.append((place_of(implementation, device), reason))
                    said.add((device.model, reason))
                elif reason := self._barred.get((implementation, device), misfits.get(device.node)):
                    refusals.append((place_of(implementation, device), reason))
                else:
                    eligible.append((implementation, device))
        if not eligible:
            names: dict[str, dict[str, None]] = {}
            for (name, *_), reason in refusals:
                names.setdefault(reason, {})[name] = None
            reasons = [f"{', '.join(these)}: {reason}" for reason, these in names.items()]
            raise ArgumentError(
                f"nothing can run {codelet.name} "
                f"({'; '.join(reasons[:8]) or 'it has no implementation'})"
            )
        return eligible, tuple(refusals)


class _Question:
    """One task's shapes, dtypes and args, put to the functions that its codelet declares."""

    def __init__(self, codelet: Codelet, specs: Sequence[Any], args: Mapping[str, Any]) -> None:
        self.codelet, self.specs, self.args = codelet, specs, MappingProxyType(args)
        self.shapes, self.dtypes = _column(specs, 0), _column(specs, 1)
        self.dtype_names, self.nbytes = footprint.dtype_names(self.dtypes), _bytes(specs)
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._checked: set[Implementation] = set()

    def describe(self) -> None:
        """Sets `text` and `footprint`. Only a task that can run may be asked for them."""
        declared = self.ask("footprint", self.codelet.footprint)
        self.text = footprint.describe(self.shapes, self.dtype_names, declared)
        self.footprint = footprint.hash64(self.text)

    def ask(self, what: str, function: Callable[..., Any] | None, **about: Device) -> Any:
        key = what, id(function), *[(device.model, device.features) for device in about.values()]
        try:
            if function is not None and key not in self._answers:
                self._answers[key] = function(self.shapes, self.dtypes, self.args, **about)
            return self._answers.get(key)
        except StartileError:
            raise
        except Exception as error:
            raise ArgumentError(
                f"the {what} function of {self.codelet.name}, called with (shapes, dtypes, args), "
                f"raised {error!r}"
            ) from error

    def objection(self, implementation: Implementation, device: Device) -> str | None:
        if not implementation.compiles and implementation not in self._checked:
            self._check_parameters(implementation)
            self._checked.add(implementation)
        about = _about(implementation, device, "can_run")
        for can_run, given in ((self.codelet.can_run, {}), (implementation.can_run, about)):
            verdict = self.ask("can_run", can_run, **given) if can_run else True
            if isinstance(verdict, str) or not verdict:
                return verdict or f"can_run returned {verdict!r}"
        return None

    def cost(self, function: Description | None, **about: Device) -> dict[str, float]:
        cost = self.ask("cost", function, **about)
        if isinstance(cost, Work):
            return {name: self._amount(name, getattr(cost, name)) for name in ("flops", "bytes")}
        return {} if cost is None else {"seconds": self._amount("a cost", cost)}

    def joules(self, function: Description | None, **about: Device) -> float | None:
        joules = self.ask("energy", function, **about)
        return None if joules is None else self._amount("an energy", joules)

    def _amount(self, what: str, value: Any) -> float:
        if not isinstance(value, Real) or not 0 <= float(value) < 1e30:
            raise ArgumentError(
                f"{self.codelet.name} declares {what} of {value!r}: it must be a finite number >= 0"
            )
        return float(value)

    def _check_parameters(self, implementation: Implementation) -> None:
        if (parameters := _parameters(implementation)) is None:
            return
        try:
            parameters.bind(*self.specs, **self.args)
        except TypeError as error:
            raise ArgumentTypeError(
                f"{self.codelet.name}{parameters} cannot take {len(self.specs)} array(s) "
                f"and args {list(self.args)}: {error}"
            ) from None


@functools.lru_cache(maxsize=64)
def _parameters(implementation: Implementation) -> inspect.Signature | None:
    try:
        return inspect.signature(implementation.function)
    except ValueError:  # Some functions written in C do not say what they take.
        return None


def _about(implementation: Implementation, device: Device, what: str) -> dict[str, Device]:
    return {"device": device} if what in implementation.asks_device else {}


def nest(arrays: list[Any], lengths: tuple[int | None, ...]) -> list[Any]:
    """Group a flat list of arrays by argument, so that a list argument gets a list."""
    return [*_gatherer(lengths)(arrays)] if len(lengths) > 1 else [arrays]


@functools.lru_cache(maxsize=256)
def _gatherer(lengths: tuple[int | None, ...]) -> Callable[[list[Any]], tuple[Any, ...]]:
    starts = itertools.accumulate([1 if n is None else n for n in lengths], initial=0)
    pairs = zip(starts, lengths, strict=False)
    return operator.itemgetter(
        *[start if n is None else slice(start, start + n) for start, n in pairs]
    )


def place_of(implementation: Implementation, device: Device) -> Place:
    return implementation.name, device.kind, device.model, device.node


def _on_the_cpu(question: _Question, device: Device) -> Callable[..., Any] | None:
    known, dtypes = question.codelet.implementations, question.dtypes
    one = next((x for x in known if x.kind == "cpu" and not question.objection(x, device)), None)
    if one is None or not one.compiles:
        return None if one is None else one.function
    return lambda *arrays, **args: one.function(dtypes, None)(*arrays, **args)


def _column(specs: Sequence[Any], index: int) -> tuple[Any, ...]:
    return tuple([_column(s, index) if isinstance(s, SpecList) else s[index] for s in specs])


def _bytes(specs: Sequence[Any]) -> float:
    return sum(
        _bytes(s) if isinstance(s, SpecList) else math.prod(s[0]) * s[1].itemsize for s in specs
    )
