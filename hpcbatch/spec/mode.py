"""What a command does with a run that is already in its output folder. By default it resumes it."""

from dataclasses import dataclass

from hpcbatch.errors import JobError


@dataclass(frozen=True)
class Mode:
    restart: bool = False
    reuse: bool = False
    limit: int | None = None
    ignores_edits: bool = False  # A resume goes on with the run's own copy of the user's modules.

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise JobError(f"--limit takes a number of rows, at least 1, not {self.limit}.")
        if self.reuse and (self.restart or self.limit is not None):
            raise JobError(f"--reuse does not go with {'--restart' if self.restart else '--limit'}. Pass one of them.")

    @property
    def starts_afresh(self) -> bool:
        return self.restart or self.reuse or self.limit is not None
