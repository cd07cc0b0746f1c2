"""Devices: each brings workers, a memory node, a link, and the kind of implementation it runs."""

from startile.runtime.devices.device import HOST, Device, Link, Worker

__all__ = ["HOST", "Device", "Link", "Worker"]
