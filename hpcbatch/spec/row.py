"""The one object that stands for a row, from the input file to its commit."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any

from msgspec import Struct

from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem, Sample

_NUMBER = attrgetter("number")


class Row(Struct, gc=False):
    """A row that leaves the preparer without prompts, a program's input or a problem is skipped."""

    index: int
    file: int  # its position among the plan's files
    location: str  # as in "rows.jsonl, line 7"
    values: dict[str, Any] | None  # its input columns. After preparation, only a postprocess hook needs them.
    problem: Problem | None = None  # why it cannot go to the engine

    # Set by the preparer.
    hook_columns: dict[str, Any] | None = None  # what the preprocess hook added to the output
    prompts: list[Prompt] = []  # one for each sample
    seeds: list[int | None] = []  # likewise
    program_input: dict[str, Any] | None = None  # in place of those two
    program_key: int = 0  # identifies those values
    num_samples: int = 1

    # Set in the replica.
    samples: list[Sample] = []  # the finished ones
    max_concurrency: int | None = None  # after a crash: the most requests that may be in the engine with it

    def missing_samples(self) -> Collection[int]:
        numbers = range(self.num_samples)
        return sorted(set(numbers) - {sample.number for sample in self.samples}) if self.samples else numbers

    def add(self, sample: Sample) -> bool:
        """Record a finished sample. Return whether it was the last, and the samples are now in order."""
        self.samples.append(sample)
        if (is_last := len(self.samples) == self.num_samples) and self.num_samples > 1:
            self.samples.sort(key=_NUMBER)
        return is_last
