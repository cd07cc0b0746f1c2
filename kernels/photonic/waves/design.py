"""Drawing a coupler: its length, and the refusal of a geometry that would not be one."""

import numpy as np

from startile.kernels.photonic.coupler import Coupler
from startile.kernels.photonic.waves.section import Section
from startile.kernels.photonic.waves.slab import ODD, Slab

_LONGEST_METRES = 0.1


def design(coupler: Coupler, wavelengths: np.ndarray, centre: float) -> Section:
    """The section as made, with the length at which its supermodes would split `centre` evenly."""
    guide = Slab(coupler.guide_width, coupler.core_index, coupler.cladding_index)
    _require_two_modes(guide, "design_gap", coupler.design_gap, centre)
    _require_two_modes(guide, "coupler_gap", coupler.coupler_gap, wavelengths.max())
    length = float(guide.transfer_length(centre, coupler.design_gap)) / 2
    if length > _LONGEST_METRES:
        raise ValueError(
            f"design_gap is {coupler.design_gap:g} m, across which an even split takes more than"
            f" {_LONGEST_METRES:g} m, longer than any chip: narrow it"
        )
    return Section(guide, coupler.coupler_gap, length)


def _require_two_modes(guide: Slab, name: str, gap: float, wavelength: float) -> None:
    if np.isnan(guide.mode(wavelength, gap=gap, parity=ODD).beta):
        raise ValueError(
            f"{name} is {gap:g} m and guide_width is {guide.width:g} m, which leave light of"
            f" {wavelength:g} m no odd supermode to cross by: widen either"
        )
