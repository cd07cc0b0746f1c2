"""What work costs on one device: its chip's estimates, with the loss of its own couplers."""

from typing import NamedTuple

from startile.kernels.photonic import estimate
from startile.kernels.photonic.chip import Chip
from startile.kernels.photonic.core import Effort
from startile.kernels.photonic.coupler import Response
from startile.kernels.photonic.estimate import Estimate

Price = tuple[float, float]
"""Seconds and joules."""


class Prices(NamedTuple):
    chip: Chip
    couplers_loss_db: float
    """Of all those between a laser and a detector, at their worst wavelength."""

    @classmethod
    def of(cls, chip: Chip, coupler: Response) -> "Prices":
        return cls(chip, chip.couplers_on_path * float(coupler.loss_db.max()))

    def product(
        self, sizes: tuple[int, int, int, int], effort: Effort, is_signed: bool = True
    ) -> Estimate:
        """`sizes` are (m, k, n, batch)."""
        loss_db = self.couplers_loss_db
        return estimate.product(self.chip, *sizes, effort, loss_db, is_signed=is_signed)

    def digital(self, operations: float, nbytes: float) -> Estimate:
        return estimate.digital(self.chip, operations, nbytes)

    def softmax(self, elements: int) -> Estimate:
        return estimate.softmax(self.chip, elements)

    def task(self, work: Estimate, host_elements: int = 0) -> Price:
        """The chip draws its idle power during a task too. If it shares the host's memory, the
        task itself reads or writes so many float32s there."""
        seconds, joules, chip = work.seconds, work.joules, self.chip
        if chip.shares_memory and (nbytes := 4 * host_elements):
            seconds += chip.link_latency_seconds + nbytes / chip.link_bytes_per_second
            joules += nbytes * chip.link_joules_per_byte
        return seconds, joules + chip.costs.idle_power * seconds
