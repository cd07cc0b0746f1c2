"""Running a recorded program again on the virtual clock, with no data and no kernels."""

from startile.runtime.engines.simulation.rerun import seconds_with, simulate

__all__ = ["seconds_with", "simulate"]
