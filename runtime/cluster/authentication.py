"""Keeping other programs out of a local cluster.

Dask's own means is TLS, which in Python moves data several times slower. Loopback traffic needs no
encryption, since only root can read or alter it. So this module gives Dask a `private://` protocol:
plain TCP, on which both ends first prove that they have this program's secret, by an HMAC challenge
like that of `multiprocessing`. Nothing is unpickled before that, and the secret is never sent.
"""

import asyncio
import hmac
import secrets
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed.comm.core import FatalCommClosedError
from distributed.comm.registry import backends
from distributed.comm.tcp import TCPBackend, TCPConnector, TCPListener

from startile.runtime.base.errors import ClusterError

PRIVATE = "private"
_HELLO = b"startile"
_NONCE_BYTES = 32
_ROLES = ("scheduler", "worker", "client")

secret = secrets.token_bytes(32)
"""A local scheduler or worker replaces its own with that of the program which started it."""


def local_protocol(security: Any) -> str:
    """TLS if the user has set it up in Dask's configuration, and otherwise `PRIVATE`."""
    files = {"ca-file": security.tls_ca_file}
    files |= {f"{role}.cert": getattr(security, f"tls_{role}_cert") for role in _ROLES}
    missing = [f"distributed.comm.tls.{name}" for name, file in files.items() if not file]
    if missing and security.require_encryption:
        raise ClusterError(
            "Dask's configuration has distributed.comm.require-encryption, but lacks "
            f"{', '.join(missing)}: add them, or do not require encryption"
        )
    return PRIVATE if missing else "tls"


class _Connector(TCPConnector):  # type: ignore[misc]
    prefix = f"{PRIVATE}://"

    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Any:
        comm = await super().connect(address, deserialize, **arguments)
        try:
            stream, ours = comm.stream, secrets.token_bytes(_NONCE_BYTES)
            await stream.write(_HELLO + ours)
            nonces = ours + await stream.read_bytes(_NONCE_BYTES)
            ends = stream.socket.getsockname(), stream.socket.getpeername()
            await stream.write(_proof(b"connector", nonces, ends))
            await _expect(stream, _proof(b"listener", nonces, ends))
        except BaseException as error:
            comm.abort()
            if isinstance(error, OSError):
                raise FatalCommClosedError(
                    f"{self.prefix}{address} has ended, or belongs to another program"
                ) from None
            raise
        return comm


class _Listener(TCPListener):  # type: ignore[misc]
    prefix = f"{PRIVATE}://"

    async def on_connection(self, comm: Any, handshake_overrides: Any = None) -> None:
        seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        try:
            stream, ours = comm.stream, secrets.token_bytes(_NONCE_BYTES)
            ends = stream.socket.getpeername(), stream.socket.getsockname()
            async with asyncio.timeout(seconds):
                await _expect(stream, _HELLO)
                nonces = await stream.read_bytes(_NONCE_BYTES) + ours
                await stream.write(ours)
                await _expect(stream, _proof(b"connector", nonces, ends))
                await stream.write(_proof(b"listener", nonces, ends))
        except OSError as error:
            comm.abort()
            raise FatalCommClosedError("the peer did not prove itself") from error
        await super().on_connection(comm, handshake_overrides)


class _Backend(TCPBackend):  # type: ignore[misc]
    _connector_class, _listener_class = _Connector, _Listener


backends[PRIVATE] = _Backend()


def _proof(role: bytes, nonces: bytes, ends: tuple[Any, Any]) -> bytes:
    """It holds for one connection only, since it covers the addresses of both ends. So a process
    that takes over a dead worker's port cannot pass it on to the scheduler."""
    return hmac.digest(secret, role + nonces + repr(ends).encode(), "sha256")


async def _expect(stream: Any, expected: bytes) -> None:
    if not hmac.compare_digest(await stream.read_bytes(len(expected)), expected):
        raise PermissionError
