"""Links between the devices of one host."""

import json

import numpy as np
import pytest

import startile
from harness import device, fill, increment, look
from startile.cli import main
from startile.runtime.devices import Device, Link
from startile.runtime.devices.machine import Machine
from startile.runtime.memory.nodes import Topology

RATES = "flops_per_second = 1e9\nbytes_per_second = 1e9\n"
NETWORK = "nodes = 2\nnetwork = { latency_seconds = 0, bytes_per_second = 100 }\n"
CPU = f'[[device]]\nkind = "cpu"\n{RATES}'
PEER = "peer_link = { latency_seconds = 0.5, bytes_per_second = 8000, joules_per_byte = 2 }\n"


def card(name, peer=PEER):
    return (
        f'[[device]]\nkind = "{name}"\nstand_in = "cpu"\n{RATES}watts = 0\nmemory_bytes = 100000\n'
        f"link = {{ latency_seconds = 0, bytes_per_second = 1000 }}\n{peer}"
    )


def cards(peer=PEER):
    return card("left", peer) + card("right", peer)


@pytest.fixture
def machine(tmp_path):
    def machine(text):
        (path := tmp_path / "machine.toml").write_text(text)
        return path

    return machine


def runtime(path):
    return startile.Runtime(machine=path, clock="virtual", home=False)


@startile.codelet(modes=("rw",), cost=lambda *_: 1.0)
def step(x):
    x += 1


@startile.codelet(modes=("r",), cost=lambda *_: 1.0)
def read(x):
    pass


def hop(path, source, destination):
    """Update 8,000 bytes on one device and then on another, and return the trace."""
    array = np.zeros(1000)
    with runtime(path) as rt:
        x = rt.register(array)
        for name in (source, destination):
            rt.submit(step, x, on=name)
    assert (array == 2).all()
    return rt.trace


@pytest.mark.parametrize(
    ("text", "source", "destination", "seconds", "joules"),
    [
        (CPU + cards(), "left", "right", 1.5, 16000),
        (CPU + cards(peer=""), "left", "right", 8, 0),
        (CPU + cards() + card("plain", ""), "left", "plain", 8, 0),
        (CPU + cards() + card("old", PEER.replace("8000", "4000")), "left", "old", 2.5, 16000),
    ],
    ids=["peers", "none", "one end", "unequal"],
)
def test_transfers_and_predictions_use_it_if_both_ends_have_it(
    machine, text, source, destination, seconds, joules
):
    trace = hop(machine(text), source, destination)
    (moved,) = [t for t in trace.transfers if (t.source, t.destination) == (source, destination)]
    assert (moved.end - moved.start, moved.energy) == pytest.approx((seconds, joules))
    (chosen,) = [c for c in trace.tasks[1].candidates if c.chosen]
    assert (chosen.transfer, chosen.energy) == pytest.approx((seconds, joules))


def test_it_joins_the_devices_of_each_host_and_no_others(machine):
    devices = Machine.load(machine(NETWORK + CPU + card("x") + "count = 2")).devices
    topology = Topology(devices, None, {})
    routes = [
        topology.route(topology.nodes["node1/x0"], topology.nodes[name])
        for name in ("node1/x1", "node1", "node0/x1")
    ]
    assert [route.link.bytes_per_second for route in routes] == [8000, 1000, 100]


def test_a_peer_is_a_better_source_than_the_host_and_has_lanes_of_its_own(machine):
    with runtime(machine(CPU + cards())) as rt:
        x, y = rt.register(np.zeros(1000)), rt.register(np.zeros(1000))
        rt.submit(read, x, on="left").wait()
        rt.submit(read, y, on="right")
        rt.submit(read, x, on="right", priority=-1)
    _, *later = sorted(rt.trace.transfers, key=lambda t: (t.start, t.source))
    assert [(t.source, t.destination) for t in later] == [("host", "right"), ("left", "right")]
    assert later[0].start == later[1].start


def test_stored_traces_and_simulations_keep_it(machine, tmp_path):
    def seconds(trace):
        return [t.end - t.start for t in trace.transfers if "host" not in t.link]

    hop(machine(CPU + cards()), "left", "right").save(tmp_path / "trace.json")
    trace = startile.Trace.load(tmp_path / "trace.json")
    assert [d.peer_link for d in trace.devices] == [None, *[Link(0.5, 8000, 2)] * 2]
    assert seconds(trace.simulate()) == pytest.approx([1.5])
    slower = machine(CPU + cards(peer=PEER.replace("8000", "4000")))
    assert seconds(trace.simulate(machine=slower)) == pytest.approx([2.5])


def test_the_command_shows_it(machine, capsys):
    path = str(machine(CPU + cards(peer=PEER.replace("8000", "300e9"))))
    assert main(["machine", path]) == 0
    assert ["right", "host", "500000", "300"] in map(str.split, capsys.readouterr().out.split("\n"))
    assert main(["machine", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["devices"][1]["peer_link"]["joules_per_byte"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CPU + PEER, "device 1: peer_link is for a device with memory of its own"),
        (CPU + card("left"), "only left has a peer_link"),
        (CPU + card("x", "peer_link = 3"), "peer_link: expected a table"),
        (CPU + card("x", "peer_link = {latency_seconds = 0}"), "bytes_per_second is missing"),
        (CPU + cards(peer=PEER.replace("8000", "0")), "peer_link: bytes_per_second"),
        (CPU + f'[[device]]\nchip = "ring-bank"\n{PEER}', "leave peer_link out"),
    ],
)
def test_bad_files(machine, text, message):
    with pytest.raises(startile.FileError, match=message):
        runtime(machine(text))


LINKS = {"memory_bytes": 1000, "link": Link(0, 1e9), "peer_link": Link(0, 1e10)}


def test_bad_devices():
    class Opaque(Device):
        def copy_in(self, destination, source):
            raise NotImplementedError

    with pytest.raises(startile.ArgumentError, match="Opaque has its own kind of memory"):
        Opaque("a", "a", "a", 1, 1e9, 1e9, **LINKS)
    with pytest.raises(TypeError, match="peer_link must be a Link"):
        device("a", **LINKS | {"peer_link": 5})
    sharing = [device("a", node="n", **LINKS), device("b", node="n", **LINKS | {"peer_link": None})]
    with pytest.raises(startile.ArgumentError, match="differ in peer_link"):
        startile.Runtime(cpu=1, devices=sharing, home=False)


def test_devices_with_the_stock_memory_use_it_on_the_wall_clock():
    devices = [device(name, stand_in="cpu", **LINKS) for name in "ab"]
    with startile.Runtime(cpu=1, devices=devices, home=False) as rt:
        x = rt.empty(10)
        rt.submit(fill, x, args={"value": 1}, on="a")
        rt.submit(increment, x, on="b")
        rt.submit(look, x, on="b")
        assert (x.read() == 2).all()
    assert rt.trace.transfers[0].predicted == pytest.approx(80 / 1e10)
