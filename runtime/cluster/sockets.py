"""One-way streams of messages on sockets that Dask has connected, authenticated and encrypted.

Once Dask's handshake is over, the socket is taken off its event loop. Any thread can then send or
receive with one system call. Through the loop, a small message takes several times as long.

A message is the length of its pickle, the number and the lengths of its large buffers, the pickle,
and those buffers. An empty pickle ends the stream, so a break is never mistaken for the end.
"""

import asyncio
import pickle
import select
import socket
import ssl
import struct
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from distributed.comm.inproc import InProc
from distributed.comm.tcp import TCP

from startile.runtime.cluster.program import PartFailed

_HEADER = struct.Struct("<QQ")
_COPIED_BYTES = 1 << 16
"""A larger array is sent from where it lies."""
_NOT_NOW = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError


async def offer_socket(comm: Any, hello: dict[str, Any]) -> socket.socket:
    """Call a handler that uses `accept_socket`, and return this end of the connection."""
    if isinstance(comm, InProc):
        ours, theirs = socket.socketpair()
        await comm.write(hello)
        await comm.write(theirs)
        ours.setblocking(False)
        return ours
    if not isinstance(comm, TCP):
        raise PartFailed(f"workers exchange data over TCP or TLS, and not {type(comm).__name__}")
    await comm.write(hello)
    await comm.stream.read_bytes(1)  # From now on the other end's loop reads nothing.
    return _detached(comm)


async def accept_socket(comm: Any) -> socket.socket:
    if isinstance(comm, InProc):
        ours: socket.socket = await comm.read()
        ours.setblocking(False)
    else:
        (ours := _detached(comm)).send(b"\0")
    return ours


def _detached(comm: Any) -> socket.socket:
    stream = comm.stream
    stream.io_loop.remove_handler(stream.socket)
    taken: socket.socket = stream.socket
    stream.socket = socket.socket()  # For the stream to close.
    comm.abort()
    return taken


class Sender:
    """Sending never waits. What the socket cannot take at once, the event loop sends later."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_break: Callable[[], None]) -> None:
        self._loop, self._on_break, self._lock = loop, on_break, threading.Lock()
        self._socket: socket.socket | None = None
        self._unsent: deque[memoryview] = deque()
        self._is_on_loop, self._is_ending = True, False
        self.closed = asyncio.Event()

    def send(self, message: Any) -> None:
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (data := buffer.raw()).nbytes > _COPIED_BYTES:
                large.append(data)
            return data.nbytes <= _COPIED_BYTES

        data = pickle.dumps(message, protocol=5, buffer_callback=is_small)
        lengths = struct.pack(f"<QQ{len(large)}Q", len(data), len(large), *map(len, large))
        with self._lock:
            self._unsent += memoryview(lengths + data), *large
            if not self._is_on_loop and not self._write():
                self._is_on_loop = True
                self._loop.call_soon_threadsafe(self._go_on)

    # On the event loop

    def start(self, connected: socket.socket) -> None:
        self._socket = connected
        self._go_on()

    def end(self) -> None:
        """Close once all has been sent."""
        with self._lock:
            self._unsent.append(memoryview(_HEADER.pack(0, 0)))
            self._is_ending = True
        self._go_on()

    def close(self) -> None:
        with self._lock:
            if self._socket is not None:
                self._loop.remove_writer(self._socket)
                self._socket.close()
            self._socket, self._is_on_loop = None, True
            self._unsent.clear()
        self.closed.set()

    def _go_on(self) -> None:
        if self._socket is None:
            return
        with self._lock:
            self._is_on_loop = not self._write()
            if self._is_on_loop:
                self._loop.add_writer(self._socket, self._go_on)
                return
            self._loop.remove_writer(self._socket)
        if self._is_ending:
            self.close()

    def _write(self) -> bool:
        """Returns whether nothing is left to send."""
        assert self._socket is not None
        try:
            while self._unsent:
                self._unsent[0] = self._unsent[0][self._socket.send(self._unsent[0]) :]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except _NOT_NOW:
            return False
        except OSError:
            self._unsent.clear()
            self._loop.call_soon_threadsafe(self._on_break)
        return True


class Receiver:
    def __init__(self, connected: socket.socket, deliver: Callable[[Any], None]) -> None:
        self.socket, self._deliver, self._lock = connected, deliver, threading.Lock()
        self._poll = select.poll()
        self._poll.register(connected, select.POLLIN)
        self._gaps = self._parse()
        self._gap: memoryview | None = next(self._gaps)
        """What the next bytes are for. None after the end."""

    @property
    def has_ended(self) -> bool:
        return self._gap is None

    def wait(self, seconds: float) -> None:
        self._poll.poll(1000 * seconds)

    def read(self) -> None:
        """Deliver the messages that have come. Raises `OSError` if the connection has broken."""
        with self._lock:
            while self._gap is not None:
                try:
                    count = self.socket.recv_into(self._gap)
                except _NOT_NOW:
                    return
                if not count:
                    raise ConnectionResetError
                self._gap = self._gap[count:] or next(self._gaps, None)

    def close(self) -> None:
        with self._lock:
            self._gap = None
            self._gaps.close()
            self.socket.close()

    def _parse(self) -> Generator[memoryview, None, None]:
        """Yield each buffer that has to be filled."""
        header = bytearray(_HEADER.size)
        while True:
            yield memoryview(header)
            length, count = _HEADER.unpack(header)
            if not length:
                return
            yield (data := memoryview(bytearray(8 * count + length)))
            large = [np.empty(n, np.uint8).data for n in struct.unpack_from(f"<{count}Q", data)]
            yield from large
            self._deliver(pickle.loads(data[8 * count :], buffers=large))
