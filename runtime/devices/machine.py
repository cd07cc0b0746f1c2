"""A machine file: TOML that describes identical hosts, and the devices in each."""

import difflib
import re
import unicodedata
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from startile.runtime.base import checks
from startile.runtime.base.errors import ArgumentError, FileError, StartileWarning
from startile.runtime.devices.device import HOST, NETWORK, Device, Link
from startile.runtime.devices.documents import check_keys, check_placement, read, within
from startile.runtime.devices.photonic.device import Photonic

FORMAT_VERSION = 1
TASK_OVERHEAD_SECONDS = 15e-6
"""What the virtual clock charges a worker for each task, unless a machine file says otherwise."""

_MAX_DEVICES, _MAX_WORKERS_IN_ALL = 4096, 1 << 16
_HOST_BYTES = 1 << 62

_BUILT_IN_KINDS = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "photonic": "photonic"}
"""The built-in kind of device for each name that people commonly use for it."""

_MACHINE_KEYS = ("format_version", "nodes", "network", "task_overhead_seconds", "device")
_LINK_KEYS = ("latency_seconds", "bytes_per_second")
_RATES = ("flops_per_second", "bytes_per_second")
_DEVICE_KEYS = (
    "name", "kind", "model", "count", "workers", *_RATES,
    "memory_bytes", "link", "peer_link", "watts", "idle_watts", "stand_in", "features", "chip",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Machine:
    devices: tuple[Device, ...]
    overhead_seconds: float

    @classmethod
    def load(cls, path: Path) -> "Machine":
        document = read(path, "machine", FORMAT_VERSION, _MACHINE_KEYS)
        with within(path, FileError):
            return cls._parse(document, path.parent)

    @classmethod
    def _parse(cls, document: dict[str, Any], folder: Path) -> "Machine":
        check_keys(document, _MACHINE_KEYS, required=("device",))
        nodes = checks.integer("nodes", document.get("nodes", 1), 1, _MAX_DEVICES)
        if nodes > 1 and "network" not in document:
            raise ArgumentError(f"{nodes} nodes need a [network], with {' and '.join(_LINK_KEYS)}")
        network = _link("network", document["network"]) if "network" in document else None
        if not isinstance(document["device"], list) or not document["device"]:
            raise ArgumentError("each device is a table that starts with [[device]]")

        one_host: list[Device] = []
        for number, table in enumerate(document["device"], 1):
            with within(f"device {number}"):
                one_host += _devices(table, folder)
            workers = nodes * sum(device.workers for device in one_host)
            if nodes * len(one_host) > _MAX_DEVICES or workers > _MAX_WORKERS_IN_ALL:
                raise ArgumentError(
                    f"a machine has up to {_MAX_DEVICES:,} devices "
                    f"and {_MAX_WORKERS_IN_ALL:,} workers"
                )
        one_host.sort(key=lambda device: device.link is not None)
        if len({device.name for device in one_host}) < len(one_host):
            raise ArgumentError("two devices have the same name")
        if nodes > 1 and one_host[0].link is not None:
            raise ArgumentError("each node needs a device without memory_bytes, such as its CPU")

        if len(peers := [device for device in one_host if device.peer_link]) == 1:
            raise ArgumentError(
                f"only {peers[0].name} has a peer_link, which joins the devices of one node: "
                "give another device one, raise count, or leave it out"
            )

        devices = [_on_node(d, i, network) for i in range(nodes) for d in one_host]
        overhead = document.get("task_overhead_seconds", TASK_OVERHEAD_SECONDS)
        return cls(
            tuple(devices if nodes > 1 else one_host),
            checks.amount("task_overhead_seconds", overhead),
        )


def _devices(table: Any, folder: Path) -> list[Device]:
    if isinstance(table, dict):
        first = next((key for key in table if key in ("link", "peer_link")), "link")
        keys = {*_DEVICE_KEYS} - {*_LINK_KEYS}
        check_placement(table, keys, "to the device", f"[device.{first}]")
    is_chip = isinstance(table, dict) and "chip" in table
    if not is_chip:
        check_keys(table, _DEVICE_KEYS, required=("kind", *_RATES))
    count = checks.integer("count", table.pop("count", 1), 1, _MAX_DEVICES)
    device = _chip(table, folder) if is_chip else _on_paper(table)
    copies = (_changed(device, name=f"{device.name}{i}", node="") for i in range(count))
    return [device] if count == 1 else [*copies]


def _chip(table: dict[str, Any], folder: Path) -> Device:
    """Make a photonic device from a table of `Photonic`'s arguments. The chip's file is looked for
    in `folder`, beside the machine file."""
    if "peer_link" in table:
        raise ArgumentError("a chip exchanges data only with its host: leave peer_link out")
    if clash := sorted(table.keys() & {*_DEVICE_KEYS} - {"chip", "name", "link"}):
        raise ArgumentError(f"{clash[0]} follows from chip: leave it out")
    chip = checks.text("chip", table.pop("chip"))
    return Photonic(chip if chip == Path(chip).stem else folder / chip, **table)


def _on_paper(table: dict[str, Any]) -> Device:
    fields = {"name": table["kind"], "workers": 1} | table
    fields.setdefault("model", fields["name"])
    for key in ("link", "peer_link"):
        if key in fields:
            fields[key] = _link(key, fields[key])
    if isinstance(size := fields.get("memory_bytes"), float) and size.is_integer():
        fields["memory_bytes"] = int(size)
    device = Device(**fields)
    _warn_of_slips(device)
    return device


def _warn_of_slips(device: Device) -> None:
    """Warn if the device's kind or a feature looks like a misspelling of a known one. It is no
    error, since any word is allowed."""
    slips = [(key, getattr(device, key), _nearest_kind) for key in ("kind", "stand_in")]
    slips += [("features", word, _nearest_chip) for word in device.features]
    for key, word, nearest in slips:
        meant = word and nearest(unicodedata.normalize("NFKC", word).strip().lower())
        if meant and meant != word:
            warnings.warn(
                f"the device {device.name!r} has {word!r} in {key}, which no built-in codelet "
                f"knows: did you mean {meant!r}?",
                StartileWarning,
                stacklevel=1,
            )


def _nearest_kind(word: str) -> str | None:
    alike = [name for name in _BUILT_IN_KINDS if sorted(name) == sorted(word)]
    alike = alike or difflib.get_close_matches(word, _BUILT_IN_KINDS, cutoff=0.75)
    return _BUILT_IN_KINDS[alike[0]] if alike else None


def _nearest_chip(word: str) -> str | None:
    match = re.fullmatch(r"sm[ _-]?(\d+)[a-z]?", word)
    return f"sm_{match[1]}" if match else None


def _link(name: str, table: Any) -> Link:
    with within(name):
        check_keys(table, (*_LINK_KEYS, "joules_per_byte"), required=_LINK_KEYS)
        return Link(**table)


def _on_node(device: Device, index: int, network: Link | None) -> Device:
    """The device as it appears on host number `index`. Host 0 runs the program and has its data."""
    name, host = f"node{index}/{device.name}", f"node{index}" if index else HOST
    if device.link is not None:
        return _changed(device, name=name, node=name, upstream=host)
    if not index:
        return _changed(device, name=name)
    return _changed(
        device, name=name, node=host, upstream=NETWORK, link=network, memory_bytes=_HOST_BYTES
    )


def _changed(device: Device, **fields: Any) -> Device:
    """A copy of the device with some fields changed. `dataclasses.replace` would call a chip's
    constructor, which takes other arguments."""
    other = object.__new__(type(device))
    vars(other).update(vars(device), **fields)
    other.__post_init__()
    return other
