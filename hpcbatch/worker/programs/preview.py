"""Runs a program on one row up to its first call or step, with no engine."""

import asyncio
import pickle
from typing import Any

from hpcbatch.spec.results import Problem
from hpcbatch.worker.programs.protocol import Ask, Beat, ProgramSetup, StartRollout

_SECONDS = 30


async def first_request(setup: ProgramSetup, values: dict[str, Any] | None) -> Ask | Problem | None:
    """Return None if the program asks for nothing, or there is no row. Raise if it cannot be loaded."""
    process, _ = await setup.start_child()
    try:
        if values is None:
            return None
        process.send(StartRollout(1, 0, 0, 0, pickle.dumps(values)))
        async with asyncio.timeout(_SECONDS):
            while isinstance(message := await process.receive(2 * _SECONDS), Beat):
                pass
        if message is None:
            return Problem("program_failed", await process.explain_end("block"))
        found: Ask | Problem | None = message if isinstance(message, Ask) else message.sample.error
        return found
    except TimeoutError:
        return None
    finally:
        process.close()
