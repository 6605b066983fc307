"""Calls to another process, over a socket that requires a key: to an object on this node, or with bytes over TCP."""

import contextlib
import os
import secrets
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from multiprocessing.managers import BaseManager
from typing import Any

from msgspec import Struct

GONE = (EOFError, ConnectionError, FileNotFoundError)  # what a call raises if nobody serves the address
_NO_ANSWER = (OSError, EOFError, AuthenticationError, AssertionError)  # Python 3.11 asserts that a challenge is one.


class Address(Struct, frozen=True):
    socket: str
    key: bytes


def new_address() -> Address:
    name = f"hpcbatch-{secrets.token_hex(8)}"
    # An abstract socket has no path, so TMPDIR cannot make it too long.
    path = f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
    return Address(path, secrets.token_bytes(32))


def serve(target: object, address: Address | None = None) -> Address:
    """Each caller gets a thread of its own."""
    address = address or new_address()
    manager = _manager(address)
    manager.register("target", lambda: target)
    threading.Thread(target=manager.get_server().serve_forever, name="server", daemon=True).start()
    return address


def connect(address: Address) -> Any:
    """Return a proxy with the target's public methods."""
    manager = _manager(address)
    manager.register("target")
    manager.connect()
    return manager.target()


def _manager(address: Address) -> Any:
    class Manager(BaseManager):
        """`register` changes the class, so each target needs its own."""

    return Manager(address.socket, address.key)


def ask(host: str, port: int, key: bytes, request: bytes, seconds: float) -> bytes | None:
    """Return None if nobody answers. Both sides first prove that they hold the key, without sending it."""
    with (
        contextlib.suppress(*_NO_ANSWER),
        socket.create_connection((host, port), seconds) as opened,
        _timed(opened, seconds) as connection,
    ):
        answer_challenge(connection, key)
        deliver_challenge(connection, key)
        connection.send_bytes(request)
        return connection.recv_bytes()
    return None


def answer(accepted: socket.socket, key: bytes, reply_to: Callable[[bytes], bytes], seconds: float) -> None:
    """The other side of `ask`."""
    with contextlib.suppress(*_NO_ANSWER), _timed(accepted, seconds) as connection:
        deliver_challenge(connection, key)
        answer_challenge(connection, key)
        connection.send_bytes(reply_to(connection.recv_bytes()))


def _timed(opened: socket.socket, seconds: float) -> "Connection[bytes, bytes]":
    """A Connection has no time-out of its own, so the kernel gets one."""
    opened.setblocking(True)
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        opened.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))
    return Connection(opened.detach())
