"""The size of a task, in terms that hold for every device."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Work:
    """What a task asks of any device. Peak rates turn it into a first guess at its duration."""

    flops: float = 0.0
    bytes: float = 0.0
