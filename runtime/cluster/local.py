"""A scheduler and workers on this machine, as child processes that listen on loopback only.

`distributed.LocalCluster` would import the user's main module again in each worker, so that every
script needed a `__main__` guard, and would run its scheduler under the user's interpreter lock.

This module is also what the children run. Each ends when its standard input does, so none outlives
a client that was killed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from startile.runtime.errors import ClusterError

START_SECONDS = 60.0
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}


class LocalProcesses:
    def __init__(
        self,
        count: int,
        threads: int,
        limit_bytes: int | None,
        spill_dir: Path | None,
        home: Path | None,
    ) -> None:
        """`limit_bytes` is what each worker holds before it spills."""
        if spill_dir is not None:
            spill_dir.mkdir(parents=True, exist_ok=True)
        self._folder = tempfile.mkdtemp(prefix="startile-", dir=spill_dir)
        self._environment = (
            _ONE_THREAD
            | dict(os.environ)
            | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        )
        self._environment |= {} if home is None else {"STARTILE_HOME": str(home)}
        self._settings = {
            "count": count,
            "threads": threads,
            "limit": limit_bytes,
            "folder": self._folder,
        }
        self._lock = threading.Lock()
        self.scheduler: subprocess.Popen[bytes] | None = None
        self.workers: list[subprocess.Popen[bytes]] = []
        try:
            self.scheduler = self._spawn(stdout=subprocess.PIPE)
            self._tell(self.scheduler, None)
            for _ in range(count):  # They import while the scheduler starts.
                self.workers.append(self._spawn())
            assert self.scheduler.stdout is not None
            self.address = self.scheduler.stdout.readline().decode().strip()
            if not self.address:
                raise ClusterError("the local scheduler did not start: its own message is above")
            for number, worker in enumerate(self.workers):
                self._tell(worker, number)
        except BaseException:
            self.close()
            raise

    def replace_the_dead(self) -> None:
        with self._lock:
            for number, worker in enumerate(self.workers):
                if worker.poll() is not None:
                    _end(worker)
                    self.workers[number] = self._spawn()
                    self._tell(self.workers[number], number)

    def kill(self, name: str) -> None:
        with self._lock:
            for number, worker in enumerate(self.workers):
                if name == f"worker{number}":
                    _end(worker)

    def close(self) -> None:
        with self._lock:
            while self.workers:
                _end(self.workers.pop())
            if self.scheduler is not None:
                _end(self.scheduler)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self, **streams: Any) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,  # Ctrl-C is for the client to handle.
            **streams,
        )

    def _tell(self, process: "subprocess.Popen[bytes]", number: int | None) -> None:
        role = {} if number is None else {"name": f"worker{number}", "address": self.address}
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(self._settings | role).encode() + b"\n")
            process.stdin.flush()


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
    for stream in filter(None, (process.stdin, process.stdout)):
        with suppress(BrokenPipeError):
            stream.close()


async def _serve() -> None:
    import logging

    import dask
    import distributed
    from distributed.system import MEMORY_LIMIT

    import startile.runtime.cluster.agent  # noqa: F401, so that the greeting is quick.

    settings = json.loads(sys.stdin.readline() or "null") or sys.exit()

    def end_with_the_client() -> None:
        os.read(0, 1)
        shutil.rmtree(settings["folder"], ignore_errors=True)
        os._exit(0)

    threading.Thread(target=end_with_the_client, daemon=True).start()
    logging.disable(logging.CRITICAL)  # Faults are expected, and told of in the trace.
    share = MEMORY_LIMIT // settings["count"]
    dask.config.set({
        "distributed.worker.profile.enabled": False,
        "distributed.worker.http.routes": [],
        "distributed.scheduler.http.routes": [],
        "distributed.worker.memory.target": min(0.6, (settings["limit"] or share) / share),
    })  # fmt: skip
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    if "address" in settings:
        server = await distributed.Worker(
            settings["address"], name=settings["name"], nthreads=settings["threads"],
            memory_limit=share, local_directory=settings["folder"], dashboard=False, **loopback,
        )  # fmt: skip
    else:
        server = await distributed.Scheduler(
            port=0, local_directory=settings["folder"], dashboard=False, **loopback
        )
        print(server.address, flush=True)
    await server.finished()
    os._exit(0)


if __name__ == "__main__":
    import asyncio

    asyncio.run(_serve())
