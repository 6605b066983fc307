"""Calls to an object in another process of this node, over a socket that requires a key."""

import os
import secrets
import sys
import tempfile
import threading
from multiprocessing.managers import BaseManager
from typing import Any

from msgspec import Struct

GONE = (EOFError, ConnectionError, FileNotFoundError)  # what a call raises if nobody serves the address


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
