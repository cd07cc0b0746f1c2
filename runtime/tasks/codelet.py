"""Codelets: what a task does to its data, and the implementations that can do it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from startile.runtime.base import checks
from startile.runtime.base.checks import shown
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError
from startile.runtime.base.footprint import code_version
from startile.runtime.base.modes import Reduce, parse_mode

if TYPE_CHECKING:
    from startile.runtime.devices import Device

Function = TypeVar("Function", bound=Callable[..., Any])
Description = Callable[[tuple[Any, ...], tuple[Any, ...], Mapping[str, Any]], Any]
"""A function of a task's (shapes, dtypes, args). A list of views gives a tuple of each."""


@dataclass(frozen=True, slots=True, eq=False)
class Implementation:
    name: str
    kind: str
    version: str
    function: Callable[..., Any]
    can_run: Callable[..., Any] | None
    compiles: bool
    cost: Callable[..., Any] | None = None
    energy: Callable[..., Any] | None = None
    reports: bool = False
    asks_device: frozenset[str] = frozenset()
    """Which of "can_run", "cost" and "energy" take the device too."""


class Codelet:
    """A named operation: an access mode for each handle, and one or more implementations.

    The optional functions take (shapes, dtypes, args):

    - `can_run` returns True, or the reason why no implementation may be given the task;
    - `footprint` returns whatever besides shapes and dtypes changes the duration, or a `Bucket`;
    - `cost` returns `Work`, or seconds: the prediction until tasks have been measured;
    - `energy` returns joules, likewise.

    With `returns`, what an implementation returns is its task's result.
    """

    def __init__(
        self,
        name: str,
        modes: Sequence[str | Reduce],
        *,
        can_run: Description | None = None,
        footprint: Description | None = None,
        cost: Description | None = None,
        energy: Description | None = None,
        returns: bool = False,
    ) -> None:
        if not isinstance(modes, tuple | list):
            raise ArgumentTypeError(f"modes must be a tuple such as ('r', 'w'), not {shown(modes)}")
        self.name = checks.text("name", name)
        self.modes = tuple(map(parse_mode, modes))
        self.can_run = _description("can_run", can_run)
        self.footprint = _description("footprint", footprint)
        self.cost = _description("cost", cost)
        self.energy = _description("energy", energy)
        if not isinstance(returns, bool):
            raise ArgumentTypeError(f"returns must be True or False, not {shown(returns)}")
        self.returns = returns
        self.implementations: tuple[Implementation, ...] = ()
        self.looks_at_args = any((can_run, footprint, cost, energy))
        self.reduces = any(mode.reduction for mode in self.modes)
        self.skips_unwritten = False
        """Whether its views may have elements that nothing has written, which it does not use.
        Whoever submits it then checks the elements that it does use."""
        self.outlives_cancel = False
        """Whether its tasks run even after a cancellation, since the program already counts on
        them. Closing the runtime still ends them."""
        self.is_final = False
        """Whether what it writes then stays as it is for long. A cluster keeps a second copy of
        that, and forgets how it was made."""

    def implementation(
        self,
        kind: str,
        *,
        name: str | None = None,
        can_run: Callable[..., Any] | None = None,
        cost: Callable[..., Any] | None = None,
        energy: Callable[..., Any] | None = None,
        version: str | None = None,
        compiles: bool = False,
        reports: bool = False,
    ) -> Callable[[Function], Function]:
        """Decorate a function that does this codelet's work on devices of `kind`.

        `can_run(shapes, dtypes, args)` returns True, or the reason why not. `cost` and `energy`
        replace the codelet's. Any of the three that has a parameter called `device` is asked for
        each model of device. `version` keys the stored timings, and is by default a hash of the
        function's code. With `compiles`, the function is called once, untimed, with
        (dtypes, cache folder) and returns the real one. With `reports`, it may return a `Report`.
        """
        checks.text("kind", kind)
        described = {"can_run": can_run, "cost": cost, "energy": energy}
        asks = frozenset(x for x in described if _takes_device(_description(x, described[x])))

        def add(function: Function) -> Function:
            if not callable(function) or isinstance(function, Codelet):
                raise ArgumentTypeError(
                    f"an implementation must be a function, not {shown(function)}"
                )
            own_name = _name_of(function)
            chosen = checks.text("name", name or (kind if own_name == "_" else own_name))
            if any((known.kind, known.name) == (kind, chosen) for known in self.implementations):
                raise ArgumentError(
                    f"{self.name} already has a {kind} implementation called {chosen!r}: "
                    "give this one another name="
                )
            stamp = code_version(function) if version is None else checks.text("version", version)
            given = function, can_run, compiles, cost, energy, reports, asks
            self.implementations += (Implementation(chosen, kind, stamp, *given),)
            self.looks_at_args |= any((can_run, cost, energy))
            return function

        return add

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"{self.name} is a codelet: run it with rt.submit({self.name}, *handles, args=...)"
        )

    def __repr__(self) -> str:
        return f"<Codelet {self.name}({', '.join(mode.name for mode in self.modes)})>"


def codelet(
    modes: Sequence[str | Reduce],
    *,
    name: str | None = None,
    footprint: Description | None = None,
    cost: Description | None = None,
    energy: Description | None = None,
    can_run: Description | None = None,
    returns: bool = False,
) -> Callable[[Callable[..., Any]], Codelet]:
    """Make a `Codelet` of a function, which becomes its first CPU implementation."""
    if callable(modes):
        raise ArgumentTypeError("codelet needs the access modes: write @codelet(modes=('r', 'w'))")

    def declare(function: Callable[..., Any]) -> Codelet:
        called = name or _name_of(function)
        declared = Codelet(
            called, modes, footprint=footprint, cost=cost, energy=energy, returns=returns
        )
        declared.implementation("cpu", can_run=can_run)(function)
        declared.__doc__ = inspect.getdoc(function)
        return declared

    return declare


def kind_for(codelet: Codelet, device: "Device") -> str | None:
    """The kind of the codelet's implementations that `device` runs, if there are any."""
    kinds = [implementation.kind for implementation in codelet.implementations]
    return next((kind for kind in (device.kind, device.stand_in) if kind in kinds), None)


def _takes_device(function: Callable[..., Any] | None) -> bool:
    try:
        return function is not None and "device" in inspect.signature(function).parameters
    except ValueError:  # Some functions written in C do not say what they take.
        return False


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _description(name: str, value: Description | None) -> Description | None:
    if value is not None and not callable(value):
        raise ArgumentTypeError(
            f"{name} must be a function of (shapes, dtypes, args), not {shown(value)}"
        )
    return value
