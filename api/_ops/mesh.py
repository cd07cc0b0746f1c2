"""The arguments of a pass through a mesh, checked in the same way for NumPy and for JAX."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from startile.runtime import ArgumentError, ArgumentTypeError
from startile.runtime.base import checks


class Mesh(NamedTuple):
    """The settings of a rectangular mesh of Mach-Zehnder interferometers (MZIs).

    N guides pass through N layers. Even layers join guides (0, 1), (2, 3), ... and odd ones (1, 2),
    (3, 4), ... Each field is one number for all the MZIs, or `mzi_count(N)` numbers, layer by
    layer. An MZI's transfer matrix is

        10^(-loss_db / 20)  C(kappa_out)  diag(e^(i theta), 1)  C(kappa_in)  diag(e^(i phi), 1)

    with C(kappa) = [[t, i r], [i r, t]], t^2 = 1 - kappa and r^2 = kappa.
    """

    theta: Any
    """The phase between the couplers, in radians. At 0 the light crosses, and at pi it stays."""
    phi: Any = 0.0
    """The phase before the first coupler, in radians."""
    kappa_in: Any = 0.5
    """The share of the power that crosses over in the first coupler."""
    kappa_out: Any = 0.5
    loss_db: Any = 0.0


_PHASE = -math.inf, math.inf, "finite"
_RATIO = 0.0, 1.0, "between 0 and 1"
_LIMITS = Mesh(_PHASE, _PHASE, _RATIO, _RATIO, (0.0, math.inf, "finite and not negative"))


def mzi_count(guides: int) -> int:
    """How many MZIs a mesh of so many guides has."""
    return math.comb(checks.integer("guides", guides, at_least=1), 2)


def numbers(name: str, value: Any, asarray: Callable[[Any], Any], may_be_complex: bool) -> Any:
    wanted = f"{name} must be {'' if may_be_complex else 'real '}numbers"
    try:
        array = asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{wanted}: {error}") from None
    if not np.can_cast(array.dtype, complex if may_be_complex else float, "same_kind"):
        raise ArgumentTypeError(f"{wanted}, not {array.dtype}")
    return array


def arrays(mesh: Any, fields: Any, asarray: Callable[[Any], Any]) -> tuple[Mesh, Any]:
    """Return the settings and the fields as arrays. Only their types and shapes are checked, since
    JAX knows those even while it traces."""
    if not isinstance(mesh, Mesh):
        raise ArgumentTypeError(f"mesh must be a startile.photonic.Mesh, not {type(mesh).__name__}")
    fields = numbers("fields", fields, asarray, may_be_complex=True)
    if not fields.ndim or not fields.shape[-1]:
        raise ArgumentError(f"fields is {fields.shape}, and must be (..., guides), with 1 or more")
    count, settings = mzi_count(guides := fields.shape[-1]), []
    for name, value in mesh._asdict().items():
        settings.append(array := numbers(f"mesh.{name}", value, asarray, may_be_complex=False))
        if array.shape not in ((), (count,)):
            raise ArgumentError(
                f"mesh.{name} is {array.shape}, and fields has {guides} guides: "
                f"give one number, or one for each of the {count} MZIs"
            )
    return Mesh(*settings), fields


def check_setting(name: str, values: np.ndarray) -> None:
    least, most, rule = getattr(_LIMITS, name)
    is_valid = np.isfinite(values) & (values >= least) & (values <= most)
    if not is_valid.all():
        raise ArgumentError(f"mesh.{name} holds {values[~is_valid][0]}, and must be {rule}")
