"""The three things that `cluster=` takes, and that each is left as it was found."""

import contextlib
import gc
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import psutil
import pytest
import trustme

import startile
from clusters import hoard, import_dask_array, until
from harness import ROOT, increment, python
from startile.cli import main
from startile.runtime.cluster import handshake


@contextlib.contextmanager
def stock_cluster(folder, *flags):
    """`dask scheduler` and `dask worker`, and a function that starts another worker."""
    started, file = [], folder / "scheduler.json"
    common = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]

    def start(*arguments, **environment):
        line = [Path(sys.executable).with_name("dask"), *arguments, *common, *flags]
        line += ["--scheduler-file", file]
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "DASK_TEMPORARY_DIRECTORY": folder}
        started.append(psutil.Popen(line, env=os.environ | environment, stderr=subprocess.DEVNULL))

    try:
        start("scheduler", "--port", "0")
        start("worker", "--nthreads", "2", "--name", "first")
        until(lambda: file.exists() and file.read_text().endswith("}"))
        yield json.loads(file.read_text())["address"], start
    finally:
        for process in [p for parent in started for p in (parent, *parent.children(True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in started:
            process.wait()


def state_of(client):
    def on_scheduler(dask_scheduler):
        s = dask_scheduler
        return [*s.tasks], [*s.plugins], [*s.worker_plugins], [*s.workers], [*s.task_metadata]

    def on_worker(dask_worker):
        threads = [t.name for t in threading.enumerate() if t.name.startswith("startile")]
        return [*dask_worker.data], [*dask_worker.plugins], threads

    return client.run_on_scheduler(on_scheduler), client.run(on_worker), [*client.futures]


def test_a_stock_cluster_with_tls_and_a_worker_that_joins(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(pem := str(tmp_path / "both.pem"))
    security = distributed.Security(tls_ca_file=ca, tls_client_cert=pem, require_encryption=True)
    flags = "--protocol", "tls", "--tls-ca-file", ca, "--tls-cert", pem

    with (
        stock_cluster(tmp_path, *flags) as (address, start),
        distributed.Client(address, security=security, timeout=60) as client,
    ):
        client.wait_for_workers(1)
        theirs = client.submit(np.ones, 3)
        theirs.result()
        with startile.Runtime(cluster=client, home=False, policy="eager") as rt:
            assert [(device.name, device.workers) for device in rt.devices] == [("first/cpu", 2)]
            start("worker", "--nthreads", "1", "--name", "second", "--no-nanny")
            until(lambda: len(rt.devices) == 2)
            before = state_of(client)
            q = np.random.default_rng(0).standard_normal((1, 6, 1024, 64), np.float32)
            out = startile.attention(q, q, q, causal=True)
            kept = rt.register(da.ones(5, chunks=2)).to_dask(2)
        assert {task.worker.split("/")[0] for task in rt.trace.tasks} == {"first", "second"}
        np.testing.assert_allclose(out, startile.attention(q, q, q, causal=True), atol=1e-5)
        assert kept.sum().compute() == 5  # It outlives the runtime.
        del kept
        untouched = {
            address: (keys, [name for name in plugins if not name.startswith("startile")], [])
            for address, (keys, plugins, _) in before[1].items()
        }
        until(lambda: state_of(client) == (before[0], untouched, before[2]))
        assert theirs.result().sum() == 3


def test_local_processes_listen_on_loopback_only_and_leave_nothing(tmp_path):
    def threads():  # Dask keeps one pool for the whole process.
        return {thread for thread in threading.enumerate() if "Offload" not in thread.name}

    me = psutil.Process()
    before = threads(), set(me.children(True)), me.net_connections()
    with startile.Runtime(
        cluster=2, cpu=2, memory_limit="1GiB", spill_dir=tmp_path, cluster_timeout=3
    ) as rt:
        assert repr(rt) == "<Runtime 4 cpu, dmdas>"
        rt.client.run_on_scheduler(import_dask_array)
        rt.client.run(import_dask_array)
        rt.submit(increment, x := rt.register(da.zeros(3)))
        assert x.to_dask().compute().tolist() == [1, 1, 1]
        children = set(me.children(True)) - before[1]
        sockets = [s for process in (me, *children) for s in process.net_connections()]
        listening = [s.laddr.ip for s in sockets if s.status == "LISTEN" and s not in before[2]]
        assert (len(children), set(listening)) == (3, {"127.0.0.1"})
        assert len(listening) == 3
        rt.client.run(hoard, 1 << 50, workers=[rt.devices[0].ws.address])
        until(lambda: "worker0#2/cpu" in [device.name for device in rt.devices])  # It is replaced.
    assert threads() <= before[0]
    assert set(me.children(True)) <= before[1]
    assert [*tmp_path.iterdir()] == []


@pytest.mark.parametrize("way", ["number", "address"])
def test_a_result_says_why_it_ended_with_the_runtimes_own_client(cluster, forked, way):
    with startile.Runtime(cluster=1 if way == "number" else cluster.processes.address) as rt:
        rt.submit(increment, x := rt.register(da.arange(200, chunks=70)))
        result, derived, kept = x[:6].to_dask(4), x[6:9].to_dask(2) * 2, x.to_dask().persist()
        (optimized,) = dask.optimize(result)
        assert len(distributed.futures_of(result)) == 2
        assert (result.sum().compute(), derived.sum().compute()) == (21, 48)
    for array in (result, derived):
        with pytest.raises(startile.StateError, match="compute or store it before close"):
            array.compute()
    for array in (kept, optimized):
        with pytest.raises(ValueError, match="needs-its-client-to-be-open"):
            array.compute()
    with cluster.runtime() as rt:
        with pytest.raises(startile.ArgumentError, match="whose Client has been closed"):
            rt.register(kept)
        with distributed.Client(cluster.processes.address, set_as_default=False) as client:
            orphaned = client.persist(da.ones(2))
        with pytest.raises(startile.ArgumentError, match="whose Client has been closed"):
            rt.register(orphaned)


def test_a_script_needs_no_guard_and_may_end_without_closing():
    result = python("""
        import atexit, numpy as np, startile

        class Step:
            size = 2

        @startile.codelet(modes=("rw",))
        def step(x):
            x += Step.size

        array = np.zeros(2)
        atexit.register(lambda: print(array))
        rt = startile.Runtime(cluster=1)
        handle = rt.register(array)
        rt.submit(step, handle)
    """)
    assert (result.stdout, result.stderr) == ("[2. 2.]\n", "")


def test_the_build_is_every_file_that_can_change_a_result(tmp_path, monkeypatch):
    in_package = {"api": "startile"} | {
        f: f"startile/{f}" for f in ("codelets", "kernels", "runtime")
    }
    assert set(handshake.source_files()) == {
        f"{name}/{path.relative_to(ROOT / folder)}"
        for folder, name in in_package.items()
        for path in (ROOT / folder).rglob("*.*")
        if {"__pycache__", "assets", "py.typed"}.isdisjoint(path.parts)
    }
    build, ours = handshake._source_hash.__wrapped__, handshake.versions()["Startile"]
    for folder, name in in_package.items():  # Elsewhere, apart, and with the line ends of Windows.
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc"))
        module = importlib.import_module(name.replace("/", "."))
        monkeypatch.setattr(module, "__path__", [str(tmp_path / folder)])
    for path in handshake.source_files().values():
        assert path.is_relative_to(tmp_path)
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    builds = [build()]
    assert ours == f"build {builds[0]}"
    for pattern in ("api/*.py", "codelets/*.py", "kernels/cpu/*.py", "runtime/*.py", "**/*.toml"):
        with min(tmp_path.glob(pattern)).open("a") as file:
            file.write("#")
        builds.append(build())
    min(tmp_path.glob("**/*.toml")).rename(tmp_path / "runtime" / "renamed.toml")
    assert len({*builds, build()}) == 7


def test_addresses_that_lead_nowhere():
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        closed.bind(("127.0.0.1", 0))
        for listener in (closed, mute):
            address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
            with pytest.raises(
                startile.ClusterError, match=f"cannot reach a scheduler at {address}"
            ):
                startile.Runtime(cluster=address, cluster_timeout=0.3)
    with pytest.raises(ValueError, match="is not a scheduler's address"):
        startile.Runtime(cluster="pigeon://127.0.0.1:1", cluster_timeout=0.3)


def test_the_commands_take_a_cluster(cluster, tmp_path, capsys):
    q = np.random.default_rng(0).standard_normal((1, 2, 64, 16), np.float32)
    np.savez(source := tmp_path / "in.npz", q=q, k=q, v=q)
    where = ["--cluster", cluster.processes.address, "--trace", str(trace := tmp_path / "t.json")]
    out = tmp_path / "out.npz"
    assert main(["run", str(source), "-o", str(out), *where]) == 0
    np.testing.assert_allclose(np.load(out)["out"], startile.attention(q, q, q), atol=1e-6)
    assert startile.Trace.load(trace).tasks[0].worker.startswith("worker")
    capsys.readouterr()
    assert main(["demo", "--json", *where]) == 0
    used = json.loads(capsys.readouterr().out)["runs"]["fused"]["tasks_per_worker"]
    assert {name[:6] for name in used} == {"worker"}  # Which of them follows from their timings.
    assert main(["demo", "--cluster", "0", *where[2:]]) == 2
    assert "cluster must be" in capsys.readouterr().err
    assert cluster.keys() == []


def test_memory_is_flat_over_100000_tasks(cluster, monkeypatch):
    monkeypatch.setattr("startile.runtime.data.usage.HISTORY", 1000)

    def on_scheduler(dask_scheduler):
        return len(dask_scheduler.tasks), psutil.Process().memory_info().rss

    gc.collect()
    gc.freeze()  # Or each collection would go through all that earlier tests have left.
    samples = []
    with cluster.runtime(trace_limit=100) as rt:
        chains = [rt.zeros(4), rt.zeros(4)]
        for _ in range(10):
            for i in range(10_000):
                rt.submit(increment, chains[i % 2])
            rt.wait()
            gc.collect()
            samples.append(
                (sys.getallocatedblocks(), *cluster.client.run_on_scheduler(on_scheduler))
            )
        assert [chain.read()[0] for chain in chains] == [50_000] * 2
    blocks, keys, resident = np.array(samples).T
    assert blocks[5:].min() - blocks[1:5].max() < 2000  # Less than one for 20 tasks.
    assert keys.max() <= 2 * 3 * 49
    assert resident[-1] - resident[4] < 8 << 20


def test_a_worker_that_was_silent_for_a_while_is_still_told_of_the_end(cluster):
    with cluster.runtime() as rt:
        membership = rt._engine.membership
        membership._update = lambda address, *_: setattr(
            membership._seen[address], "silent_seconds", 5.0
        )
        polls = membership.polls
        until(lambda: membership.polls > polls)
    assert [threads for *_, threads in state_of(cluster.client)[1].values()] == [[], []]
