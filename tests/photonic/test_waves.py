"""The solvers that turn a coupler's geometry into its response, and the choice among them."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from harness import python
from startile.kernels.photonic.coupler import Coupler
from startile.kernels.photonic.waves import beam, fdtd, yee
from startile.kernels.photonic.waves.characterise import _characterise, characterise
from startile.kernels.photonic.waves.choice import modes_error
from startile.kernels.photonic.waves.section import Section
from startile.kernels.photonic.waves.slab import PARITIES, Slab

NM, UM = 1e-9, 1e-6
CENTRE = 1550 * NM
BAND = np.array([CENTRE])
CHANNELS = CENTRE + 0.4 * NM * np.arange(-6, 6)

SILICON = Slab(500 * NM, 2.8478, 1.444)
USUAL = Coupler(200 * NM, 200 * NM, 500 * NM, 2.8478, 1.444, coupler_accuracy=0.01)
NARROW = replace(USUAL, coupler_gap=50 * NM, design_gap=50 * NM)
WEAK = Coupler(200 * NM, 200 * NM, 1 * UM, 1.6, 1.444, coupler_accuracy=0.003)


def even_split(guide, gap):
    return Section(guide, gap, float(guide.transfer_length(CENTRE, gap)) / 2)


def section_of(coupler):
    guide = Slab(coupler.guide_width, coupler.core_index, coupler.cladding_index)
    return replace(even_split(guide, coupler.design_gap), gap=coupler.coupler_gap)


def kappa(transmission):
    even, odd = transmission
    return abs(even - odd) ** 2 / (2 * abs(even) ** 2 + 2 * abs(odd) ** 2)


def expansion(section, wavelength=CENTRE, waves=300):
    """The oracle: transmission by all the modes of a wide box, found in a basis of plane waves."""
    k, guide = 2 * np.pi / wavelength, section.guide
    box = section.half_width + 5 * UM + section.length / 2
    q = (np.arange(waves) + 0.5) * np.pi / box
    x = (np.arange(2048) + 0.5) * box / 2048

    def over_core(q):
        outer, inner = section.half_width, section.gap / 2
        return (outer * np.sinc(q * outer / np.pi) - inner * np.sinc(q * inner / np.pi)) / box

    for parity, wave, port in zip(
        PARITIES, (np.cos, np.sin), section.ports(wavelength, x), strict=True
    ):
        cores = over_core(q[:, None] - q) + parity * over_core(q[:, None] + q)
        cladding = np.diag((k * guide.cladding_index) ** 2 - q**2)
        squares, modes = np.linalg.eigh(cladding + (k * guide.aperture) ** 2 * cores)
        powers = (modes.T @ (wave(q[:, None] * x) @ port)) ** 2
        yield powers @ np.exp(1j * np.sqrt(squares + 0j) * section.length) / powers.sum()


# Modes


@pytest.mark.parametrize(("polarisation", "index"), [("TE", 2.847782), ("TM", 2.053320)])
def test_the_modes_of_a_silicon_film(polarisation, index):
    mode = Slab(220 * NM, 3.476, 1.444).mode(CENTRE, polarisation)
    assert mode.effective_index == pytest.approx(index, abs=5e-7)


def test_the_transfer_length_of_a_pair():
    assert SILICON.transfer_length(CENTRE, 200 * NM) / UM == pytest.approx(20.381, abs=5e-4)


@pytest.mark.parametrize("parity", PARITIES)
def test_a_supermode_solves_the_wave_equation_across_every_wall(parity):
    gap, step = 100 * NM, 0.1 * NM
    mode = SILICON.mode(CENTRE, gap=gap, parity=parity)
    x = (np.arange(10_000) + 0.5) * step
    field = SILICON.pair_field(mode, gap, parity, x)
    index = np.where((x > gap / 2) & (x < gap / 2 + SILICON.width), 2.8478, 1.444)
    curvature = np.diff(field, 2, prepend=parity * field[0]) / (2 * np.pi * step / CENTRE) ** 2
    # A kink at a wall would be thousands, where the curvature's own jump there is of order 1.
    assert curvature == pytest.approx(((mode.effective_index**2 - index**2) * field)[:-1], abs=1)


# Beam propagation


def test_a_beam_crosses_over_in_the_transfer_length():
    even, odd = beam.transmission(Section(SILICON, 200 * NM, 20.381 * UM), CENTRE, 2 * NM)
    assert kappa((even, odd)) > 0.9999
    assert abs(np.angle(-even / odd)) < 2e-3


def test_a_beam_loses_no_light_but_what_strays():
    section = Section(SILICON, 400 * NM, 50 * UM)
    amplitudes = np.abs(beam.transmission(section, CENTRE, 5 * NM))
    assert np.all(amplitudes <= 1)
    assert np.all(amplitudes >= 1 - 2 * section.stray(BAND)[:, 0] - 1e-6)


# FDTD


def interface(cells_per_wavelength):
    """The reflectance and transmittance of silicon, met head on from oxide."""
    cells = cells_per_wavelength // 2
    permittivity = np.repeat([1.444**2, 3.476**2], cells)[:, None]
    field = yee.steady_field(permittivity, np.ones(1), np.zeros(3), cells_per_wavelength, 30)

    def powers(before, here, after):
        """Of the forward and backward waves through three cells, with the grid's own wavenumber."""
        sine = np.sqrt(1 - ((before + after) / (2 * here)).real ** 2)
        difference = (after - before) / (2j * sine)
        return sine * np.abs([here + difference, here - difference]) ** 2

    sent, reflected = powers(*field[cells // 2 :, 0][:3])
    passed, _ = powers(*field[cells + 1 :, 0][:3])
    return reflected / sent, passed / sent


def test_fresnel_reflectance():
    reflectance, transmittance = interface(800)
    assert reflectance == pytest.approx(0.1706, abs=1e-4)
    assert reflectance + transmittance == pytest.approx(1, abs=1e-5)


def test_fdtd_converges_at_second_order():
    fresnel = ((3.476 - 1.444) / (3.476 + 1.444)) ** 2
    errors = np.array([interface(cells)[0] - fresnel for cells in (50, 100, 200)])
    assert np.log2(errors[:-1] / errors[1:]) == pytest.approx(2, abs=0.1)


def test_fdtd_agrees_with_beam_propagation_on_a_short_coupler():
    # Every wall lies on a face of both grids, so that the two errors have one constant.
    section = Section(SILICON, 50 * NM, 2699.9 * NM)
    coarse, fine = (fdtd.transmission(section, CENTRE, cell * NM) for cell in (25, 12.5))
    marched = beam.transmission(section, CENTRE, 2 * NM)
    assert kappa(fine) == pytest.approx(kappa(marched), abs=3e-3)
    assert np.abs(fine) == pytest.approx(np.abs(marched), abs=3e-3)
    assert np.all(np.abs(fine) < 1)
    # In two dimensions too the error is of second order, and so can be extrapolated away.
    extrapolated = (4 * kappa(fine) - kappa(coarse)) / 3
    assert extrapolated == pytest.approx(kappa(expansion(section)), abs=2e-4)


# The errors that the solvers own to


@pytest.mark.parametrize(
    ("guide", "gap"),
    [
        (SILICON, 30 * NM),
        (SILICON, 120 * NM),
        (Slab(200 * NM, 3.476, 1.0), 60 * NM),
        (Slab(700 * NM, 2.0, 1.444), 150 * NM),
        (Slab(1 * UM, 1.6, 1.444), 200 * NM),
    ],
)
def test_each_solver_is_within_its_stated_error(guide, gap):
    section = even_split(guide, gap)
    exact = kappa(expansion(section))
    assert abs(0.5 - exact) <= modes_error(section, BAND)
    for solver, refinement in (beam, 1), (beam, 10), (fdtd, 1):
        forecast = solver.forecast(section, BAND)
        cell = forecast.coarsest / refinement
        error = abs(kappa(solver.transmission(section, CENTRE, cell)) - exact)
        assert error <= forecast.floor + forecast.curvature * cell**2


@pytest.mark.parametrize(
    ("coupler", "solver"),
    [
        (USUAL, "modes"),
        (replace(WEAK, coupler_accuracy=0.02), "modes"),
        (WEAK, "beam"),
        (replace(WEAK, coupler_gap=300 * NM), "beam"),
        (replace(NARROW, coupler_accuracy=0.005), "fdtd"),
    ],
)
def test_the_cheapest_solver_that_meets_the_accuracy_is_chosen(coupler, solver):
    response = characterise(coupler, BAND, CENTRE, None)
    even, odd = expansion(section_of(coupler))
    assert response.solver == solver
    assert response.kappa == pytest.approx(kappa((even, odd)), abs=coupler.coupler_accuracy)
    power = (abs(even) ** 2 + abs(odd) ** 2) / 2
    assert 10 ** (-response.loss_db / 10) == pytest.approx(power, abs=coupler.coupler_accuracy)
    phase = np.angle((even - odd) / (even + odd)) - np.pi / 2
    assert response.phase == pytest.approx(phase, abs=coupler.coupler_accuracy)


# The response


def test_the_usual_coupler_follows_the_textbook():
    response = characterise(USUAL, CHANNELS, CENTRE, None)
    lengths = SILICON.transfer_length(CHANNELS, 200 * NM)
    assert response.kappa[6] == pytest.approx(0.5, abs=1e-12)
    assert response.kappa == pytest.approx(np.sin(np.pi / 4 * lengths[6] / lengths) ** 2, abs=1e-9)
    assert np.all(np.diff(response.kappa) > 0)


def test_a_wider_gap_couples_less():
    made = [replace(USUAL, coupler_gap=gap * NM) for gap in (180, 200, 220, 2000)]
    ratios = [characterise(coupler, BAND, CENTRE, None).kappa[0] for coupler in made]
    assert np.all(np.diff(ratios) < 0)
    assert ratios[-1] < 1e-9


@pytest.mark.parametrize(
    ("coupler", "spacing"), [(USUAL, 0.4 * NM), (replace(WEAK, coupler_accuracy=0.01), 0.1 * NM)]
)
def test_many_channels_are_interpolated_from_a_few_solves(coupler, spacing):
    wavelengths = CENTRE + spacing * np.arange(-2048, 2048)
    with mock.patch.object(beam, "transmission", wraps=beam.transmission) as solve:
        response = characterise(coupler, wavelengths, CENTRE, None)
    assert solve.call_count < 20
    for channel in 700, 3333:
        exact = kappa(expansion(section_of(coupler), wavelengths[channel]))
        assert response.kappa[channel] == pytest.approx(exact, abs=3e-3)


def test_the_usual_coupler_needs_neither_scipy_nor_numba():
    result = python(f"""
        import sys, numpy as np
        from startile.kernels.photonic.waves.characterise import Coupler, characterise
        response = characterise({USUAL!r}, np.array({CHANNELS.tolist()}), {CENTRE}, None)
        print(response.solver, "scipy" in sys.modules, "numba" in sys.modules)
    """)
    assert result.stdout == "modes False False\n", result.stderr


# The cache


def test_a_geometry_is_solved_once_unless_its_file_is_damaged(tmp_path):
    def solved(coupler=WEAK):
        with mock.patch.object(beam, "transmission", wraps=beam.transmission) as solve:
            return characterise(coupler, CHANNELS, CENTRE, tmp_path), solve.called

    first, ran = solved()
    assert ran
    assert solved()[0] is first
    assert not first.kappa.flags.writeable

    (file,) = tmp_path.iterdir()
    for is_damaged in False, True, False:
        _characterise.cache_clear()
        if is_damaged:
            file.write_bytes(file.read_bytes()[:-8] + bytes(8))
        again, ran = solved()
        assert ran == is_damaged
        np.testing.assert_array_equal(again[:3], first[:3])

    assert solved(replace(WEAK, coupler_gap=210 * NM))[1]


# Refusals


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"design_gap": 2 * UM}, "design_gap is 2e-06 m.*longer than any chip"),
        ({"guide_width": 50 * NM}, "design_gap is 2e-07 m and guide_width is 5e-08 m"),
        ({"guide_width": 120 * NM, "coupler_gap": 20 * NM}, "coupler_gap is 2e-08 m.*no odd"),
        # A millimetre long, which only a grid could solve so well, and none in time.
        ({"design_gap": 750 * NM, "coupler_accuracy": 1e-4}, "coupler_accuracy is 0.01%.*minute"),
    ],
)
def test_an_impossible_coupler_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        characterise(replace(USUAL, **changes), CHANNELS, CENTRE, None)


def test_the_accuracy_that_a_refusal_offers_is_the_best_that_can_be_had():
    def ask(accuracy):
        return characterise(replace(USUAL, coupler_accuracy=accuracy), CHANNELS, CENTRE, None)

    with pytest.raises(ValueError, match="coupler_accuracy") as refusal:
        ask(1e-9)
    offered = float(re.search(r"ask for (\S+)%", str(refusal.value))[1]) / 100
    assert ask(offered).solver == "beam"
    with pytest.raises(ValueError, match="coupler_accuracy"):
        ask(0.9 * offered)
