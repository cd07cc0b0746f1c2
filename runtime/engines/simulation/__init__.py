"""Running a recorded program again on the virtual clock, with no data and no kernels."""

from startile.runtime.engines.simulation.rerun import simulate

__all__ = ["simulate"]
