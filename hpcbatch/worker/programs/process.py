"""The replica's handle on one process of a program."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from typing import Any

from msgspec import Struct

from hpcbatch.errors import JobError
from hpcbatch.spec.prompt import Prompt
from hpcbatch.worker.hooks import kill_with_children, surroundings
from hpcbatch.worker.programs import protocol
from hpcbatch.worker.programs.protocol import Setup

_SECONDS_TO_DUMP = 2


class ProgramProcess:
    def __init__(self, setup: Setup, is_in_job: bool = True) -> None:
        self._setup = setup
        self._socket, theirs = socket.socketpair()
        # Both outlast a crash: the run whose code is on the event loop, and the stacks at the end.
        self._marker, self._dump = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._marker.truncate(protocol.NUMBER.size)
        shared = [each.fileno() for each in (theirs, self._marker, self._dump)]
        command = [sys.executable, "-P", "-m", "hpcbatch.worker.programs.host", *map(str, shared)]
        env, folder = surroundings(setup.job, is_in_job)
        env.setdefault("PYTHONHASHSEED", "0")  # So that a set has the same order in a replay.
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=shared, env=env, cwd=folder
            )
        self._writer: asyncio.StreamWriter | None = None

    async def load(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        self.send(self._setup)
        ready = await self.receive(self._setup.job.timeouts.load)
        if failure := ready.failure if ready else await self.explain_end("timeouts.load"):
            raise JobError(f"The program cannot be loaded: {failure}. Fix {self._setup.home}.")
        self.probes: dict[str, Prompt | None] = ready.probes

    def send(self, message: Struct) -> None:
        if self._writer:
            protocol.send(self._writer, message)

    async def receive(self, seconds: float) -> Any:
        """Return None if the process has died, or has been silent for so long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await protocol.receive(self._reader)
        return None

    async def explain_end(self, limit: str) -> str:
        """Call it after `receive` has returned None. `limit` is the key that a silent process has exceeded."""
        is_silent = not (self._reader.at_eof() or self._reader.exception())
        if is_silent:
            self._process.send_signal(protocol.DUMP_SIGNAL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _SECONDS_TO_DUMP)
        stacks = os.pread(self._dump.fileno(), 1 << 20, 0).decode(errors="replace")
        pattern = rf'{re.escape(os.path.basename(self._setup.source))}", line (\d+)'
        line = re.search(pattern, stacks.partition("Current thread")[2]) or re.search(pattern, stacks)
        status = self._process.returncode
        is_frozen = is_silent and status in (None, -protocol.DUMP_SIGNAL)
        cause = f"its process froze for longer than {limit}" if is_frozen else f"its process died, with status {status}"
        return cause + (f" (line {line[1]} of the program's file)" if line else "")

    @property
    def marked_run(self) -> int:
        """Return 0 if no run's code is on the event loop."""
        return int(protocol.NUMBER.unpack(os.pread(self._marker.fileno(), protocol.NUMBER.size, 0))[0])

    def close(self) -> None:
        kill_with_children(self._process)
        (self._writer or self._socket).close()
        self._marker.close()
        self._dump.close()
