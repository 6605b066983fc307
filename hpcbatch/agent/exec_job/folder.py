"""An exec job is a Slurm job without a run: `exec`, or `doctor --nodes`. Its nodes share this folder."""

import functools
from pathlib import Path
from typing import Any

from msgspec import Struct

from hpcbatch.errors import HpcbatchError
from hpcbatch.spec.job import Resources
from hpcbatch.store import files
from hpcbatch.store.attempts import Attempt


class ExecRecord(Struct, frozen=True):
    resources: dict[str, Any]
    gpus: int  # for each node
    command: list[str] | None  # None: the nodes report on themselves


class CommandResult(Struct, frozen=True):
    exit_code: int
    failure: str | None = None  # ours, and not the command's


class ExecJob:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.output = path / "output.log"

    @classmethod
    def create(cls, path: Path, record: ExecRecord) -> "ExecJob":
        path.mkdir(parents=True)
        files.write(path / "errand.json", files.encode(record), mode=files.PRIVATE)
        return cls(path)

    @functools.cached_property
    def record(self) -> ExecRecord:
        if (record := files.read_record(self.path / "errand.json", ExecRecord)) is None:
            raise HpcbatchError(f"Cannot see {self.path}. Choose a folder that the nodes share, with --output.")
        return record

    @functools.cached_property
    def resources(self) -> Resources:
        return Resources(**self.record.resources)

    def attempt(self, number: int) -> Attempt:
        """Slurm may requeue an exec job too."""
        attempt = Attempt(self.path, 0, number)
        files.make_folder(attempt.path)
        return attempt

    def finish(self, outcome: CommandResult) -> None:
        """The first outcome holds."""
        files.create(self.path / "outcome.json", files.encode(outcome))

    def outcome(self) -> CommandResult | None:
        return files.read_if_listed(self.path / "outcome.json", CommandResult)
