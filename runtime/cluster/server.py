"""The program that a local scheduler or worker runs. It opens one port, on loopback, and no HTTP.

It ends when the client does, even one that was killed.
"""

import asyncio
import logging
import os
import pickle
import select
import shutil
import sys
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import dask
import distributed
from dask.utils import parse_bytes, parse_timedelta
from distributed.system import MEMORY_LIMIT

import startile.runtime.cluster.agent  # noqa: F401, so that the handshake is quick.
from startile.runtime.cluster import authentication
from startile.runtime.cluster.spill import spill_buffer

_HELD_SHARE = 0.75
"""Of `memory_limit`, for Dask's keys and the agent's buffers. The rest is for data on its way."""


@dataclass(frozen=True)
class ServerSettings:
    workers: int
    threads: int
    limit_bytes: int | None
    folder: str
    protocol: str
    security: Any
    secret: bytes = field(repr=False)
    timeout_seconds: float
    """The runtime's `cluster_timeout`. A busy peer has at least so long to accept a connection."""
    name: str | None = None
    scheduler: str | None = None
    """The address that a worker joins. None for the scheduler itself."""


class _WithoutHttp:
    """Dask has no setting that keeps a server from opening an HTTP port."""

    services: dict[str, Any]

    def start_http_server(self, *_: Any, **__: Any) -> None:
        # A `Client` needs this entry to show itself in a notebook.
        self.services["dashboard"] = SimpleNamespace(port=0, stop=lambda: None)


class Scheduler(_WithoutHttp, distributed.Scheduler):  # type: ignore[misc]
    pass


class Worker(_WithoutHttp, distributed.Worker):  # type: ignore[misc]
    pass


def main() -> None:
    asyncio.run(_serve())


async def _serve() -> None:
    try:
        settings: ServerSettings = pickle.load(sys.stdin.buffer)
    except EOFError:  # The client has ended already.
        return
    authentication.secret = settings.secret
    threading.Thread(target=_end_with_the_client, args=[settings.folder], daemon=True).start()
    logging.disable(logging.CRITICAL)  # Faults are expected, and told of in the trace.
    share = MEMORY_LIMIT // settings.workers
    target = min(0.6, _HELD_SHARE * (settings.limit_bytes or MEMORY_LIMIT) / share)
    connect_seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    dask.config.set({
        "distributed.comm.timeouts.connect": max(connect_seconds, settings.timeout_seconds),
        "distributed.worker.profile.enabled": False,
        "distributed.worker.http.routes": [],
        "distributed.scheduler.http.routes": [],
        "distributed.worker.memory.target": target,
    })  # fmt: skip
    common = {
        "host": "127.0.0.1", "protocol": settings.protocol, "security": settings.security,
        "local_directory": settings.folder, "dashboard": False,
    }  # fmt: skip
    if settings.scheduler is None:
        server = await Scheduler(port=0, **common)
        print(server.address, flush=True)
    else:
        most = dask.config.get("distributed.worker.memory.max-spill")
        spilling = {"target_bytes": int(share * target), "most_bytes": most and parse_bytes(most)}
        server = await Worker(
            settings.scheduler, name=settings.name, nthreads=settings.threads,
            memory_limit=share, data=(spill_buffer, spilling), **common,
        )  # fmt: skip
    await server.finished()
    os._exit(0)


def _end_with_the_client(folder: str) -> None:
    """Standard input ends when the client does, unless a process that it forked has the pipe."""
    parent = os.getppid()
    while not select.select([0], [], [], 1.0)[0] and os.getppid() == parent:
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
