"""The agent's end of its ZeroMQ connection: a DEALER socket, spoken over a plain one (ZMTP 3.0).

libzmq itself stays out of the job. It aborts the process when a descriptor of its own is closed, or
when it cannot get one.
"""

from __future__ import annotations

import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.msgpack import Decoder

from steptop.debug_log import log
from steptop.protocol.codec.packing import Malformed, decode
from steptop.protocol.commands import Command
from steptop.system import paths, threads
from steptop.system.descriptors import SEND_FLAGS, Socket

QUEUED_MESSAGES = 120  # half a minute of a collector that does not read
BUFFER_BYTES = 1 << 20
READ_BYTES = 1 << 14
RETRY_S = 0.005

_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
_READY = b"\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER"
_LONG, _HANDSHAKE = 0x02, 0x04  # a frame's flags
_HELLO = _GREETING + bytes([_HANDSHAKE, len(_READY)]) + _READY
_COMMANDS = Decoder(Command)


class AgentSocket:
    """Sends messages and receives commands, never blocking. It connects when it has to send."""

    def __init__(self, folder: Path) -> None:
        self._path = paths.agent_address(folder).removeprefix("ipc://")
        self._socket: Socket | None = None
        self._queue: deque[bytes] = deque()
        self._sent = 0  # bytes of the oldest message
        self._received = bytearray()
        self._greeted = False

    @property
    def is_full(self) -> bool:
        return len(self._queue) >= QUEUED_MESSAGES

    def send(self, message: bytes) -> None:
        self._queue.append(bytes([_LONG]) + len(message).to_bytes(8, "big") + message)
        self.push()

    def push(self) -> None:
        try:
            while self._queue and (ready := self._ready_socket()):
                rest = memoryview(self._queue[0])[self._sent :]
                self._sent += ready.send(rest, SEND_FLAGS)
                if self._sent == len(self._queue[0]):
                    self._queue.popleft()
                    self._sent = 0
        except BlockingIOError:
            pass
        except OSError:  # no collector yet, or no descriptor to spare
            self.close()

    def commands(self) -> Iterator[Command]:
        with suppress(OSError):  # the next send finds out what is wrong
            if self._greeted and self._socket and self._socket.descriptor.is_ours():
                self._read(self._socket)
        while self._greeted and (frame := self._take_frame()):
            try:
                yield decode(_COMMANDS, frame)
            except Malformed:
                log.exception("a command from another version of steptop is ignored")

    def drain(self, timeout_s: float) -> bool:
        """Whether all has been sent."""
        deadline = time.monotonic() + timeout_s
        while self._queue and time.monotonic() < deadline:
            threads.wait(threads.call(time.sleep, RETRY_S))
            self.push()
        return not self._queue

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._sent = None, 0

    def _ready_socket(self) -> Socket | None:
        if self._socket and not self._socket.descriptor.is_ours():
            self.close()
        if self._socket is None:
            self._socket, self._received, self._greeted = Socket(), bytearray(), False
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
            if self._socket.connect_ex(self._path):
                raise ConnectionError
            self._socket.send(_HELLO, SEND_FLAGS)
        if not self._greeted:  # libzmq refuses a message that comes before its own hello has left
            self._read(self._socket)
            self._greeted = bool(self._take_frame(after=len(_GREETING)))
        return self._socket if self._greeted else None

    def _read(self, source: Socket) -> None:
        data = source.recv(READ_BYTES, socket.MSG_DONTWAIT)
        if not data:
            raise ConnectionError
        self._received += data

    def _take_frame(self, after: int = 0) -> bytes:
        """Empty until all of it has come."""
        data = self._received
        start = after + (9 if len(data) > after and data[after] & _LONG else 2)
        end = start + int.from_bytes(data[after + 1 : start], "big")
        if len(data) < end:
            return b""
        frame, self._received = bytes(data[start:end]), data[end:]
        return frame
