"""From `cluster=` to a Dask client. What was started here is ended here, and nothing else is."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import distributed

from startile.runtime.base.errors import ArgumentError, ClusterError
from startile.runtime.cluster.local import START_SECONDS, LocalProcesses
from startile.runtime.cluster.transport import in_time
from startile.runtime.engines.settings import ClusterSettings


class Connection:
    def __init__(self, settings: ClusterSettings, home: Path | None) -> None:
        given, seconds = settings.target, settings.timeout_seconds
        self.processes: LocalProcesses | None = None
        self.expected_workers = 1, seconds
        """How many workers to wait for at the start, and for how many seconds."""
        with ExitStack() as undo:
            if isinstance(given, int):
                self.processes = LocalProcesses(
                    given, settings.threads, settings.limit_bytes, settings.spill_dir, home, seconds
                )
                undo.callback(self.processes.close)
                self.expected_workers = given, max(seconds, START_SECONDS)
                given = self.processes.address
            self.owns_client = isinstance(given, str)
            if self.owns_client:
                security = self.processes.security if self.processes else None
                self.client = _connect(given, security, seconds)
                undo.callback(_close, self.client)
            else:
                self.client = _check(given)
            self._undo = undo.pop_all()
        self.loop: asyncio.AbstractEventLoop = self.client.loop.asyncio_loop

    def close(self) -> None:
        self._undo.close()


def _connect(address: str, security: Any, seconds: float) -> Any:
    """Open a client. It becomes Dask's default unless there is one, so that `dask.array` uses
    it."""
    is_first = True
    with suppress(ValueError):
        is_first = distributed.default_client() is None
    try:
        security = security or _configured_security(address)
        with ThreadPoolExecutor(1) as pool:  # This thread may have an event loop of its own.
            pool.submit(asyncio.run, _ping_scheduler(address, security, seconds)).result()
        return distributed.Client(
            address, security=security, timeout=seconds, set_as_default=is_first, name="startile"
        )
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"cluster={address!r} is not a scheduler's address: {error}") from None
    except Exception as error:
        cause = error.__cause__ or error
        raise ClusterError(f"cannot reach a scheduler at {address}: {cause}") from error


def _configured_security(address: str) -> Any:
    """The settings that a `Client` of this address takes from Dask's configuration."""
    loaded = distributed.client._maybe_call_security_loader(address) or {}
    return distributed.Security(**loaded) if isinstance(loaded, dict) else loaded


async def _ping_scheduler(address: str, security: Any, seconds: float) -> None:
    """Check that a scheduler answers. A `Client` would wait for ever on a port that is silent."""
    arguments = security.get_connection_args("client")
    async with distributed.rpc(address, timeout=seconds, connection_args=arguments) as server:
        identity = await in_time(1.25 * seconds, server.identity())
    if identity["type"] in ("Worker", "Nanny"):
        raise ValueError(f"it is a {identity['type'].lower()}'s")


def _check(client: Any) -> Any:
    if client.asynchronous:
        raise ArgumentError("cluster is an asynchronous Client, and a runtime needs a blocking one")
    if client.status != "running":
        raise ClusterError(f"cluster is a Client that is {client.status}, not running")
    return client


def _close(client: Any) -> None:
    with suppress(OSError):
        client.close(timeout=3)
