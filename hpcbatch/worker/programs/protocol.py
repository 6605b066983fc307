"""The messages between a replica and a program's process. A run is one sample of one row, and has a serial number."""

import asyncio
import pickle
import signal
import struct
from typing import Any

from msgspec import Struct

from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Inputs, Plan
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Sample
from hpcbatch.spec.work import Model

NUMBER = struct.Struct("q")
SECONDS_BETWEEN_BEATS = 0.5
DUMP_SIGNAL = signal.SIGVTALRM  # The process writes its stacks, and dies without a core file.


class Setup(Struct, frozen=True):
    job: Job
    plan: Plan
    model: Model
    inputs: Inputs
    source: str  # the file to run
    home: str  # where the user's own copy of it lies
    most_steps: int  # at once
    is_preview: bool = False  # It then tokenizes nothing, and reads no image.
    modules: str = ""  # the folder with the run's copy of those that it imports


class Start(Struct, frozen=True):
    run: int
    row: int
    number: int
    file: int
    values: bytes  # pickled, so that each run gets its own copy


class Answer(Struct, frozen=True):
    run: int
    call: str
    sample: Sample | None  # None: the step has no saved result, and is to be run


class Abort(Struct, frozen=True):
    run: int


class Ready(Struct, frozen=True):
    failure: str | None
    probes: dict[str, Prompt | None] = {}  # a harmless request for each model


class Ask(Struct, frozen=True):
    run: int
    call: str
    label: str
    prompt: Prompt | None = None  # None for a step
    seed: int | None = None
    model: str = ""


class Done(Struct, frozen=True):
    """A step has ended, or the program no longer waits for a call."""

    run: int
    call: str
    result: str | None = None  # a step's, as JSON


class Finished(Struct, frozen=True):
    run: int
    sample: Sample


class Beat(Struct, frozen=True):
    busy_seconds: float  # since the last


def send(writer: asyncio.StreamWriter, message: Struct) -> None:
    if not writer.is_closing():
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        writer.write(NUMBER.pack(len(data)) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """Return None once the other process is gone."""
    try:
        [size] = NUMBER.unpack(await reader.readexactly(NUMBER.size))
        return pickle.loads(await reader.readexactly(size))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
