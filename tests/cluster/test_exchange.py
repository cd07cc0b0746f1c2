"""Messages between workers, on each kind of connection that Dask has."""

import asyncio
import socket

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import trustme

import startile
from oracle import assert_accurate
from startile.runtime.cluster.sockets import Receiver, Sender

pytestmark = pytest.mark.filterwarnings("error::startile.StartileWarning")


@pytest.mark.parametrize("ends", [True, False])
def test_sending_never_waits_and_a_break_is_not_an_end(ends):
    sent, received = [np.arange(n) for n in (0, 3, 1 << 20, 8191, 8193)], []

    async def talk():
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        theirs.setblocking(False)
        sender = Sender(asyncio.get_running_loop(), pytest.fail)
        receiver = Receiver(theirs, received.append)
        sender.send(sent[0])
        sender.start(ours)
        for array in sent[1:]:
            sender.send(array)
        while len(received) < len(sent):
            receiver.read()
            await asyncio.sleep(0)
        sender.end() if ends else sender.close()
        try:
            receiver.read()
        except ConnectionResetError:
            return False
        finally:
            theirs.close()
        return receiver.has_ended

    assert asyncio.run(talk()) == ends
    assert [x.tolist() for x in received] == [x.tolist() for x in sent]


@startile.codelet(("r", "w"))
def successor(x, y):
    y[...] = x + 1


def exchange_data(rt):
    first, second = dict.fromkeys([device.node for device in rt.devices])
    x, y = rt.zeros(1 << 19), rt.zeros(1 << 19)
    with rt.capture() as graph:
        rt.submit(successor, x, y, on=first)
        rt.submit(successor, y, x, on=second)
    graph.run(times=5)
    assert (x.read() == 10).all()
    inputs = np.random.default_rng(0).standard_normal((3, 1, 2, 512, 64), np.float32)
    handles = [rt.register(da.from_array(x, (1, 2, 256, 64))) for x in inputs]
    assert_accurate(startile.attention(*handles).read(), None, *inputs)
    assert {x.reason for x in rt.trace.transfers} >= {"exchange"}
    assert not rt.trace.recoveries


def test_over_tls(forked, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(pem := str(tmp_path / "both.pem"))
    tls = {f"{role}.cert": pem for role in ("scheduler", "worker", "client")} | {"ca-file": ca}
    with (
        dask.config.set({f"distributed.comm.tls.{name}": x for name, x in tls.items()}),
        startile.Runtime(cluster=2, cpu=1) as rt,
    ):
        assert rt.client.scheduler.address.startswith("tls://")
        exchange_data(rt)


def test_within_one_process(monkeypatch):
    monkeypatch.setattr(distributed.comm.inproc.global_manager, "_ip", "127.0.0.1")
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, processes=False, memory_limit=0,
            protocol="inproc://", dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as dasks,
        distributed.Client(dasks, set_as_default=False) as client,
        startile.Runtime(cluster=client) as rt,
    ):  # fmt: skip
        exchange_data(rt)
