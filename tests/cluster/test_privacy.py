"""A local cluster lets in only the program that started it, and leaves no data on disk."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import subprocess
import threading

import dask
import dask.array as da
import distributed
import numpy as np
import psutil
import pytest
import trustme

import startile
from clusters import until
from harness import command, fill, increment
from startile.runtime.cluster import authentication
from startile.runtime.cluster.spill import ScratchFolder, UnnamedFile


def processes_of(rt):
    local = rt._engine.connection.processes
    return [psutil.Process(process.pid) for process in (local.scheduler, *local.workers)]


def ports_of(rt):
    sockets = [s for process in processes_of(rt) for s in process.net_connections("all")]
    return [s.laddr.port for s in sockets if s.status == "LISTEN"]


def identity(address, **connection_args):
    async def ask():
        async with distributed.rpc(address, timeout=5, connection_args=connection_args) as server:
            return await server.identity()

    return asyncio.run(ask())["type"]


def test_every_port_refuses_those_without_the_secret(forked):
    with startile.Runtime(cluster=2, home=False) as rt:
        ports, secret = ports_of(rt), authentication.secret
        kinds = sorted(identity(f"private://127.0.0.1:{port}") for port in ports)
        assert kinds == ["Scheduler", "Worker", "Worker"]
        for port in ports:
            with pytest.raises(distributed.comm.CommClosedError):
                identity(f"tcp://127.0.0.1:{port}")
            with socket.create_connection(("127.0.0.1", port)) as browser:
                browser.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                with contextlib.suppress(ConnectionResetError):
                    assert browser.recv(1) == b""
        for process in processes_of(rt):
            shown = repr([process.cmdline(), process.environ()])
            assert secret.hex() not in shown
            assert repr(secret)[2:-1] not in shown

        with distributed.Client(rt.client.scheduler.address, set_as_default=False) as second:
            assert second.submit(sum, [1, 2]).result() == 3
        assert "127.0.0.1" in rt.client._repr_html_()
        rt.submit(increment, x := rt.register(da.arange(4, chunks=2)))
        assert x.to_dask(1).sum().compute(scheduler=rt.client) == 10


def test_another_program_with_startile_is_refused(forked):
    program = """
        import asyncio, sys, distributed, startile.runtime.cluster.authentication

        for port in sys.argv[1:]:
            try:
                asyncio.run(distributed.comm.connect(f"private://127.0.0.1:{port}"))
            except OSError as error:
                print(error)
    """
    with startile.Runtime(cluster=1, home=False) as rt:
        said = subprocess.check_output(command(program, *ports_of(rt)), text=True)
    assert said.count("belongs to another program") == 2


def test_a_connection_through_a_relay_is_refused(forked):
    """As one would be through a process that had taken the port of a dead worker."""

    def forward(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay(listener, port):
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            (back := threading.Thread(target=forward, args=(far, near))).start()
            forward(near, far)
            back.join()

    with startile.Runtime(cluster=1, home=False) as rt, socket.create_server(("127.0.0.1", 0)) as s:
        (thread := threading.Thread(target=relay, args=(s, ports_of(rt)[0]))).start()
        with pytest.raises(OSError, match="belongs to another program"):
            asyncio.run(distributed.comm.connect(f"private://127.0.0.1:{s.getsockname()[1]}"))
        thread.join()


def test_a_listener_that_lacks_the_secret_is_not_believed():
    def pretend(listener):
        with listener.accept()[0] as connection:
            connection.sendall(bytes(64))
            while connection.recv(4096):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=pretend, args=[listener])).start()
        with pytest.raises(startile.ClusterError, match="belongs to another program"):
            startile.Runtime(cluster=f"private://127.0.0.1:{listener.getsockname()[1]}")
        thread.join()


def test_the_users_tls_settings_are_used(forked, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(pem := str(tmp_path / "both.pem"))
    tls = {f"{role}.cert": pem for role in ("scheduler", "worker", "client")}
    tls |= {"ca-file": ca, "max-version": 1.2}

    with dask.config.set({"distributed.comm.require-encryption": True}):
        with pytest.raises(startile.ClusterError, match=r"lacks distributed\.comm\.tls\.ca-file"):
            startile.Runtime(cluster=1)
        with (
            dask.config.set({f"distributed.comm.tls.{name}": x for name, x in tls.items()}),
            startile.Runtime(cluster=1, home=False) as rt,
        ):
            rt.submit(increment, x := rt.zeros(2))
            assert x.read().tolist() == [1, 1]
            assert rt.client.scheduler_comm.comm.extra_info["cipher"][1] == "TLSv1.2"
            theirs = distributed.Security().get_connection_args("client")
            kinds = [identity(f"tls://127.0.0.1:{port}", **theirs) for port in ports_of(rt)]
            assert kinds == ["Scheduler", "Worker"]


def named_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_spilled_data_has_no_name_and_comes_back(forked, tmp_path):
    with startile.Runtime(cluster=1, home=False, memory_limit="16MiB", spill_dir=tmp_path) as rt:
        handles = [rt.empty(300_000) for _ in range(16)]
        for value, handle in enumerate(handles):
            rt.submit(fill, handle, args={"value": value}).wait()
        (spilled,) = rt.client.run(lambda dask_worker: dask_worker.data.spilled_total.disk).values()
        assert spilled > 16 << 20
        assert named_bytes(tmp_path) == 0
        assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o700]
        assert [np.unique(handle.read()).tolist() for handle in handles] == [[i] for i in range(16)]
    assert [*tmp_path.iterdir()] == []


def test_the_unnamed_file_is_a_mapping_that_reuses_its_room(tmp_path):
    draw, file, expected = random.Random(0), UnnamedFile(tmp_path), {}
    for _ in range(2000):
        if (key := draw.randrange(20)) in expected:
            assert file.pop(key) == expected.pop(key)
        else:
            frames = [draw.randbytes(4 * draw.randrange(100)) for _ in range(3)]
            file[key] = [frames[0], np.frombuffer(frames[1], np.int32).data, bytearray(frames[2])]
            expected[key] = b"".join(frames)
    assert dict(file) == expected
    assert file._file.seek(0, os.SEEK_END) < 20 * 1200
    file.clear()
    assert file._file.seek(0, os.SEEK_END) == 0
    file._file.close()


@pytest.mark.parametrize("whole_job", [False, True])
def test_what_a_kill_leaves_is_removed_by_the_next_run_and_a_live_runs_folder_is_not(
    tmp_path, whole_job
):
    program = """
        import os, pathlib, sys
        from startile.runtime.cluster.local import LocalProcesses

        processes = LocalProcesses(1, 1, None, pathlib.Path(sys.argv[1]), None)
        print(processes.scheduler.pid, processes.workers[0].pid, flush=True)
        if sys.argv[2] == "False":
            os.fork()  # This child outlives the client, and has its pipes.
        sys.stdin.read()
        os._exit(0)
    """

    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    (theirs := tmp_path / "startile-cluster-notes").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen(command(program, tmp_path, whole_job), **pipes) as client:
        children = [psutil.Process(int(pid)) for pid in client.stdout.readline().split()]
        until(lambda: len(client.children()) == 3 - whole_job)
        live = ScratchFolder(tmp_path)
        assert len([*tmp_path.iterdir()]) == 3
        for process in [*children, client] if whole_job else [client]:
            process.send_signal(signal.SIGKILL)
        until(lambda: all(map(has_ended, [*children, client])))
        assert len([*tmp_path.iterdir()]) == 2 + whole_job
    ScratchFolder(tmp_path).remove()
    assert set(tmp_path.iterdir()) == {theirs, live.path}
    live.remove()
