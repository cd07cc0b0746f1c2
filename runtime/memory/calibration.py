"""Measuring a link, and refusing a measurement that no link could have given."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from startile.runtime.devices import Device, Link
from startile.runtime.memory.disk import SpillFile

Timings = Mapping[int, float]
"""The seconds that a copy in one direction took, by its size in bytes."""

_SIZES = [1 << bits for bits in (8, 12, 16, 20, 22, 24)]
_REPEATS = 5
_MISFIT = 5.0
"""The most by which a timing may differ from the fitted link. Caches make small copies faster than
the fit says, but not by this factor."""
_SURPRISE = 50.0
_BYTE = np.dtype(np.uint8)


def time_device(device: Device) -> Timings:
    assert device.memory_bytes is not None

    def round_trip(host: np.ndarray) -> Callable[[], None]:
        view = device.view(device.allocate(host.nbytes), _BYTE, host.shape, (1,), 0)

        def there_and_back() -> None:
            device.copy_in(view, host)
            device.copy_out(host, view)

        return there_and_back

    sizes = [min(size, device.memory_bytes) for size in _SIZES]
    return {size: _best(round_trip(np.ones(size, _BYTE))) / 2 for size in sizes}


def time_disk(folder: Path) -> Timings:
    """Time the disk as spilling uses it, through the system's cache."""
    spill = SpillFile(folder)

    def there_and_back(host: np.ndarray) -> None:
        place = 0, host.shape, ((0, host.size),), _BYTE
        spill.write(*place, lambda box, array: np.copyto(array, host[slice(*box[0])]))
        spill.read(*place, lambda box, array: np.copyto(host[slice(*box[0])], array))

    try:
        return {size: _best(partial(there_and_back, np.ones(size, _BYTE))) / 2 for size in _SIZES}
    finally:
        spill.close()


def fit(timings: Timings, declared: Link | None) -> Link | str:
    """Fit a link to the smallest and the largest timing, or return why they are implausible."""
    (small, quick), (large, slow) = min(timings.items()), max(timings.items())
    if slow <= quick:
        return f"{large:,} bytes took no longer than {small:,}: do its copies wait until they end?"
    rate = (large - small) / (slow - quick)
    link = Link(max(0.0, quick - small / rate), rate)
    for size, seconds in timings.items():
        if not 1 / _MISFIT < seconds / link.seconds(size) < _MISFIT:
            expected = link.seconds(size)
            return f"{size:,} bytes took {seconds:.2g} s, where the other sizes say {expected:.2g}"
    if declared is not None and not 1 / _SURPRISE < rate / declared.bytes_per_second < _SURPRISE:
        return f"it gave {rate:.2g} bytes a second, and declares {declared.bytes_per_second:.2g}"
    return link


def _best(action: Callable[[], None]) -> float:
    seconds = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
