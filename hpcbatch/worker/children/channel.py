"""The one channel between a child and its parent: pickled messages over a socket, each after its length."""

import asyncio
import pickle
import signal
import struct
from typing import Any, BinaryIO, NamedTuple

NUMBER = struct.Struct("q")
DUMP_SIGNAL = signal.SIGVTALRM  # The child writes its stacks, and dies without a core file.


class Ready(NamedTuple):
    """The child's first message."""

    failure: str | None  # why the user's code cannot be loaded
    details: Any = None


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return NUMBER.pack(len(data)) + data


def send(writer: asyncio.StreamWriter, message: object) -> None:
    if not writer.is_closing():
        writer.write(framed(message))


async def receive(reader: asyncio.StreamReader) -> Any:
    """Return None once the other process is gone."""
    try:
        [size] = NUMBER.unpack(await reader.readexactly(NUMBER.size))
        return pickle.loads(await reader.readexactly(size))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


def read(file: BinaryIO) -> Any:
    """Like `receive`, for a hook's process, whose main thread the hook may want for an event loop of its own."""
    head = file.read(NUMBER.size)
    return pickle.loads(file.read(NUMBER.unpack(head)[0])) if len(head) == NUMBER.size else None
