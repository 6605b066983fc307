"""The parent's handle on one child: it starts it, waits for it no longer than a limit, and says why it ended."""

import asyncio
import contextlib
import mmap
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from hpcbatch.errors import JobError
from hpcbatch.host.gpus import mask_for
from hpcbatch.spec.job import Job, job_variables
from hpcbatch.store.launches import Launch
from hpcbatch.worker.children import channel

_SECONDS_TO_DUMP = 2


@dataclass(frozen=True)
class UserCode:
    """What a child runs: a hook or a program, or with the key `renderer` and no source our renderer of pages."""

    job: Job
    key: str  # that names its function
    source: str  # the copy of its file
    home: str  # where the original lay
    modules: str = ""  # the folder with the run's copy of those that it imports. A check has none.
    is_in_job: bool = False

    @classmethod
    def of(cls, launch: Launch, key: str) -> "UserCode":
        folder = launch.folder
        source, home = folder.hook_file(folder.manifest.plan, key), folder.manifest.hook_homes[key]
        return cls(launch.job, key, str(source), home, str(folder.code() / key), not launch.is_unsaved)

    @classmethod
    @contextlib.contextmanager
    def for_a_check(cls, job: Job, key: str, content: bytes, home: Path) -> Iterator["UserCode"]:
        with tempfile.NamedTemporaryFile(suffix=".py") as copy:
            Path(copy.name).write_bytes(content)
            yield cls(job, key, copy.name, str(home))

    @property
    def kind(self) -> str:
        return self.key if self.key in ("program", "renderer") else "hook"

    @property
    def limit(self) -> str:
        """The key of `timeouts` for one request."""
        return "render" if self.key == "renderer" else "hook"


class LoadError(JobError):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


class Child:
    """It gets no GPU, and counts as one CPU. Use it from one event loop."""

    def __init__(self, code: UserCode, host: str, variables: Mapping[str, str] | None = None) -> None:
        """`host` is the module that it runs. `variables` are defaults for its environment."""
        self._code, job = code, code.job
        self._socket, theirs = socket.socketpair()
        # Both outlast a crash: the number of the work at hand, and the stacks at the end.
        self._marker, self._dump = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._marker.truncate(channel.NUMBER.size)
        self._memory_file = tempfile.TemporaryFile()  # noqa: SIM115
        shared = [each.fileno() for each in (theirs, self._marker, self._dump, self._memory_file)]
        function = getattr(job, code.key, "").rpartition(":")[2]
        env = {**(variables or {}), **os.environ, **({} if code.is_in_job else job_variables(job))}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", host, *map(str, shared), code.source, code.home, function, code.modules],
                stdin=subprocess.DEVNULL,
                stdout=2,  # A command's own output may be JSON.
                pass_fds=shared,
                env=env | mask_for([], env) | {"OMP_NUM_THREADS": "1"},
                cwd=job.workdir if job.workdir.is_dir() else None,
            )
        self._writer: asyncio.StreamWriter | None = None
        self._orphans: list[psutil.Process] = []
        self._memory: mmap.mmap | None = None

    async def load(self, setup: object = None) -> Any:
        """Wait until it has loaded the user's code, and return the details that it gives. If it fails, it is closed."""
        code = self._code
        with contextlib.ExitStack() as failing:
            failing.callback(self.close)
            self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
            if setup:
                self.send(setup)
            ready = await self.receive(code.job.timeouts.load)
            if failure := ready.failure if ready else await self.explain_end("load"):
                if code.kind == "renderer":
                    raise LoadError(f"The renderer of pages cannot start: {failure}", "Install hpcbatch again.")
                if code.kind == "program":
                    raise LoadError(f"The program cannot be loaded: {failure}", f"Fix {code.home}.")
                raise LoadError(
                    f"the {code.key} hook cannot be loaded: {failure}", "Fix it, and start the job with --reuse"
                )
            failing.pop_all()
        return ready.details

    def send(self, message: object) -> None:
        if self._writer:
            channel.send(self._writer, message)

    async def receive(self, seconds: float) -> Any:
        """Return None if the process has died, or has been silent for so long. It must then be closed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await channel.receive(self._reader)
        return None

    @property
    def is_silent(self) -> bool:
        """After `receive` has returned None: whether that was its time limit, and not the end of the process."""
        return not (self._reader.at_eof() or self._reader.exception())

    async def explain_end(self, limit: str) -> str:
        """Call it after `receive` has returned None. `limit` is the key of `timeouts` that applied."""
        if is_silent := self.is_silent:
            self._orphans = self._descendants()  # Once it has died, they cannot be found.
            self._process.send_signal(channel.DUMP_SIGNAL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _SECONDS_TO_DUMP)
        stacks = os.pread(self._dump.fileno(), 1 << 20, 0).decode(errors="replace")
        pattern = rf'{re.escape(os.path.basename(self._code.source))}", line (\d+)'
        line = re.search(pattern, stacks.partition("Current thread")[2]) or re.search(pattern, stacks)
        if is_silent and self._process.returncode in (None, -channel.DUMP_SIGNAL):
            what = "its process froze for" if limit == "block" else "it took"
            cause = f"{what} more than {getattr(self._code.job.timeouts, limit):g} s (timeouts.{limit})"
        else:
            cause = f"its process died, with status {self._process.returncode}"
        return cause + (f" (line {line[1]} of the {self._code.kind}'s file)" if line and self._code.source else "")

    @property
    def marked(self) -> int:
        """The number of the work that it had at hand, or 0."""
        return int(channel.NUMBER.unpack(os.pread(self._marker.fileno(), channel.NUMBER.size, 0))[0])

    def shared_memory(self, size: int) -> mmap.mmap:
        """The child may map it from now on. The first call fixes its size."""
        if self._memory is None:
            os.posix_fallocate(self._memory_file.fileno(), 0, size)  # Else a full disk would kill the child.
            self._memory = mmap.mmap(self._memory_file.fileno(), size)
        return self._memory

    def _descendants(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._process.returncode is None:  # Else its id may be another's by now.
                return psutil.Process(self._process.pid).children(recursive=True)
        return []

    def close(self) -> None:
        for process in (*self._orphans, *self._descendants()):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.kill()
        self._process.wait()
        (self._writer or self._socket).close()
        for file in (self._marker, self._dump, self._memory_file):
            file.close()
