"""From a coupler's geometry to its response, with no geometry solved twice.

The supermodes' phases turn quickly with wavelength and cost little, so every channel gets its own.
What a solver adds to them changes slowly, and is interpolated from a few wavelengths.
"""

import functools
import math
from pathlib import Path

import numpy as np
from numpy.polynomial import chebyshev

from startile.kernels.cache import cached, source_version
from startile.kernels.photonic.coupler import Coupler, Response
from startile.kernels.photonic.waves.choice import Choice, choose
from startile.kernels.photonic.waves.design import design
from startile.kernels.photonic.waves.section import Section

_SMOOTH_NODES = 9  # Enough, over an octave, for what does not oscillate with wavelength.


def characterise(
    coupler: Coupler, wavelengths: np.ndarray, centre: float, cache: Path | None
) -> Response:
    """The response at `coupler_gap` of a coupler that splits `centre` evenly at `design_gap`.

    Wavelengths are in metres. Slow solves are kept in the folder `cache`, if there is one. The
    arrays are shared between callers, and so read-only. Raises ValueError for a coupler that cannot
    be, or an accuracy that cannot be had.
    """
    return _characterise(coupler, wavelengths.astype(float).tobytes(), float(centre), cache)


@functools.lru_cache(maxsize=64)
def _characterise(coupler: Coupler, channels: bytes, centre: float, cache: Path | None) -> Response:
    wavelengths = np.frombuffer(channels)
    section = design(coupler, wavelengths, centre)
    nodes, solves = _nodes(wavelengths, _SMOOTH_NODES), _solves(section, wavelengths)
    choice = choose(section, nodes, solves, coupler.coupler_accuracy)
    if choice is None:
        solver, envelopes = "modes", 1 - section.stray(nodes)
    else:
        nodes = _nodes(wavelengths, solves)
        solver, envelopes = choice.solver, _solve(section, nodes, choice, cache)
    even, odd = _interpolate(nodes, envelopes, wavelengths) * _carriers(section, wavelengths)
    return _response(even, odd, solver)


def _solve(section: Section, nodes: np.ndarray, choice: Choice, cache: Path | None) -> np.ndarray:
    """The ports' envelopes: their transmissions over their carriers."""

    def run() -> bytes:
        return np.array(
            [choice.transmission(section, node, choice.cell) for node in nodes]
        ).tobytes()

    key = source_version("photonic/waves"), section, nodes.tolist(), choice.cell
    stored = cached(cache, f"coupler-{choice.solver}", key, run)
    return np.asarray(np.frombuffer(stored, complex).reshape(-1, 2).T / _carriers(section, nodes))


def _carriers(section: Section, wavelengths: np.ndarray) -> np.ndarray:
    betas = np.stack([mode.beta for mode in section.supermodes(wavelengths)])
    return np.asarray(np.exp(1j * betas * section.length))


def _solves(section: Section, wavelengths: np.ndarray) -> int:
    """One for each radian that stray light may slip against the supermodes over the band."""
    guide, shortest, longest = section.guide, float(wavelengths.min()), float(wavelengths.max())
    if shortest == longest:
        return 1
    delay = section.length * guide.aperture**2 / guide.cladding_index
    slip = 2 * np.pi * (1 / shortest - 1 / longest) * delay
    return 2 + math.ceil(slip + _SMOOTH_NODES * math.log2(longest / shortest))


def _nodes(wavelengths: np.ndarray, count: int) -> np.ndarray:
    """Chebyshev's, from end to end of the band. In frequency, in which a slip is linear."""
    low, high = 1 / wavelengths.max(), 1 / wavelengths.min()
    return np.unique(1 / (low + (high - low) * np.sin(np.linspace(0, np.pi / 2, count)) ** 2))


def _interpolate(nodes: np.ndarray, values: np.ndarray, wavelengths: np.ndarray) -> np.ndarray:
    if len(nodes) == 1:
        return values
    fits = (chebyshev.Chebyshev.fit(1 / nodes, row, len(nodes) - 1) for row in values)
    return np.stack([fit(1 / wavelengths) for fit in fits])


def _response(even: np.ndarray, odd: np.ndarray, solver: str) -> Response:
    through, cross = (even + odd) / 2, (even - odd) / 2
    power = np.abs(through) ** 2 + np.abs(cross) ** 2
    beat = cross * through.conj()
    kappa = np.abs(cross) ** 2 / power
    # Past full transfer the outputs lie in the opposite quadrature, which is as good.
    phase = np.arctan2(-beat.real, np.abs(beat.imag))
    # Where next to nothing strays, interpolation may overshoot into gain.
    loss_db = np.maximum(-10 * np.log10(power), 0)
    for array in kappa, phase, loss_db:
        array.flags.writeable = False
    return Response(kappa, phase, loss_db, solver)
