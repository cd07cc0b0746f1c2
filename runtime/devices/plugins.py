"""Devices that other packages offer through the entry-point group `startile.devices`."""

from collections.abc import Sequence
from typing import Any

from startile.runtime.base.errors import ArgumentError
from startile.runtime.devices import cuda
from startile.runtime.devices.device import Device


def installed() -> dict[str, Any]:
    """The installed devices' entry points by name, without loading any of them."""
    from importlib.metadata import entry_points  # Slow to import.

    return {entry.name: entry for entry in entry_points(group="startile.devices")}


def load(name: str) -> Sequence[Device]:
    """An entry point is a class or function that takes nothing, and gives one device or a list.
    The name "cuda" is built in, and gives every usable GPU."""
    if name == "cuda":
        gpus, reasons = cuda.usable()
        if not gpus:
            raise ArgumentError(f"no GPU can be used: {'; '.join(reasons)}")
        return gpus
    entries = installed()
    if name == "photonic" and name not in entries:
        raise ArgumentError("for a simulated chip, pass startile.Photonic(preset) and not a name")
    if name not in entries:
        known = ", ".join(sorted(entries)) or "none"
        raise ArgumentError(f"no package offers a device called {name!r} (installed: {known})")
    try:
        made = entries[name].load()()
    except Exception as error:
        raise ArgumentError(f"the device {name!r} could not start: {error!r}") from error
    devices = made if isinstance(made, list | tuple) else [made]
    if not all(isinstance(device, Device) for device in devices):
        raise ArgumentError(f"the entry point of {name!r} gave {made!r}, which is not a Device")
    return devices
