"""Devices: each brings workers, a memory node, a link, and the kind of implementation it runs."""

from startile.runtime.devices.device import DISK, HOST, NETWORK, Device, Link, Worker

__all__ = ["DISK", "HOST", "NETWORK", "Device", "Link", "Worker"]
