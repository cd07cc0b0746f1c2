"""What `on=` may name: a kind of device, a host, a memory node, a device, or one of its workers."""

import re

from startile.runtime.devices.device import Device

_RETURN = re.compile(r"#\d+(?=/|$)")
"""What a cluster adds to the name of a worker that has taken the place of an earlier one."""


def is_named(device: Device, on: str | None) -> bool:
    """Whether a task with this `on` may run on the device."""
    if on is None or on == device.kind:
        return True
    name, on = (_RETURN.sub("", x) for x in (device.name, on))
    is_whole = on in (name, name.rpartition("/")[0], _RETURN.sub("", device.node))
    return is_whole or worker_named(device, on) is not None


def worker_named(device: Device, on: str | None) -> int | None:
    """The index of the device's worker that `on` names, if it names one."""
    name, _, index = _RETURN.sub("", on or "").rpartition(":")
    is_there = index.isdecimal() and int(index) < device.workers
    return int(index) if is_there and name == _RETURN.sub("", device.name) else None
