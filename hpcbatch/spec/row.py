"""The one object that stands for a row, from the input file to its commit."""

from typing import Any

from msgspec import Struct

from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem, Sample


class Row(Struct, gc=False):
    """A row with neither values nor a problem is skipped."""

    index: int
    file: int  # its position among the plan's files
    location: str  # as in "rows.jsonl, line 7"
    values: dict[str, Any] | None  # its input columns. After preparation, only a postprocess hook needs them.
    problem: Problem | None = None  # why it cannot go to the engine

    # Set by the preparer.
    hook_columns: dict[str, Any] | None = None  # what the preprocess hook added to the output
    prompts: list[Prompt] = []  # one for each sample
    num_samples: int = 1

    # Set in the replica.
    samples: dict[int, Sample] | None = None  # the finished ones, by number
    max_concurrency: int | None = None  # if it was in flight at a crash

    def missing_samples(self) -> list[int]:
        return [number for number in range(self.num_samples) if number not in (self.samples or ())]

    def add(self, sample: Sample) -> list[Sample] | None:
        """Record a finished sample. If it was the last, return all of them in order."""
        self.samples = samples = self.samples or {}
        samples[sample.number] = sample
        return self.all_samples() if len(samples) == self.num_samples else None

    def all_samples(self) -> list[Sample]:
        return [self.samples[number] for number in range(self.num_samples)] if self.samples else []
