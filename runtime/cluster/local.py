"""Starting and ending a scheduler and workers on this machine. Each runs `server.py`.

`distributed.LocalCluster` would import the user's main module again in each worker, so that every
script needed a `__main__` guard, and would run its scheduler under the user's interpreter lock.

A child gets its settings on its standard input, where other processes do not see the secret.
"""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import distributed

from startile.runtime.base.errors import ClusterError
from startile.runtime.cluster import authentication, server
from startile.runtime.cluster.spill import ScratchFolder

START_SECONDS = 60.0
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
_GIVE_BACK_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 18)}
"""Otherwise glibc keeps freed arrays of up to 32 MiB, and a worker grows to twice its limit."""


class LocalProcesses:
    def __init__(
        self,
        count: int,
        threads: int,
        limit_bytes: int | None,
        spill_dir: Path | None,
        home: Path | None,
        timeout_seconds: float = 0.0,
        protocol: str | None = None,
    ) -> None:
        """`limit_bytes` is what each worker holds before it spills. The default `protocol` lets
        in only this program, or else whom the user's TLS settings do."""
        self.security = distributed.Security()
        protocol = protocol or authentication.local_protocol(self.security)
        self._folder = ScratchFolder(spill_dir)
        self._environment = (
            _ONE_THREAD
            | (_GIVE_BACK_MEMORY if limit_bytes else {})
            | dict(os.environ)
            | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        )
        self._environment |= {} if home is None else {"STARTILE_HOME": str(home)}
        self._settings = server.ServerSettings(
            count, threads, limit_bytes, str(self._folder.path),
            protocol, self.security, authentication.secret, timeout_seconds,
        )  # fmt: skip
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
        self._folder.remove()

    def _spawn(self, **streams: Any) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {server.__name__} import main; main()"],
            stdin=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,  # Ctrl-C is for the client to handle.
            **streams,
        )

    def _tell(self, process: "subprocess.Popen[bytes]", number: int | None) -> None:
        settings = self._settings
        if number is not None:
            settings = replace(settings, name=f"worker{number}", scheduler=self.address)
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            pickle.dump(settings, process.stdin)
            process.stdin.flush()


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
    for stream in filter(None, (process.stdin, process.stdout)):
        with suppress(BrokenPipeError):
            stream.close()
