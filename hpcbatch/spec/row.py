"""The one object that stands for a row, from the input file to its commit."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct

from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem, Sample

MAX_ROW_BYTES = 64 << 20


class Row(Struct, gc=False):
    """A row has one part or several, such as its choices or its windows of audio. Each has a prompt, and n samples.

    A row that leaves the preparer without prompts, a program's input or a problem is skipped.
    """

    index: int
    file: int  # its position among the plan's files
    location: str  # as in "rows.jsonl, line 7"
    values: dict[str, Any] | None  # its input columns. After preparation, only a postprocess hook needs them.
    problem: Problem | None = None  # why it cannot go to the engine

    # Set by the preparer.
    hook_columns: dict[str, Any] | None = None  # what the preprocess hook added to the output
    num_parts: int = 1
    samples_per_part: int = 1
    prompts: list[Prompt] = []  # one for each part
    seeds: list[int | None] = []  # one for each sample
    program_input: dict[str, Any] | None = None  # in place of those two
    program_key: int = 0  # identifies those values

    # Set in the replica.
    samples: list[Sample] = []  # the finished ones
    max_concurrency: int | None = None  # after a crash: the most requests that may be in the engine with it

    @property
    def num_samples(self) -> int:
        return self.num_parts * self.samples_per_part

    def prompt_of(self, sample_index: int) -> Prompt | None:
        part = sample_index // self.samples_per_part
        return self.prompts[part] if part < len(self.prompts) else None

    def missing_samples(self) -> Collection[int]:
        indexes = range(self.num_samples)
        return sorted(set(indexes) - {sample.sample_index for sample in self.samples}) if self.samples else indexes

    def add(self, sample: Sample) -> bool:
        """Record a finished sample. Return whether it was the last, and the samples are now in order."""
        self.samples.append(sample)
        if is_last := len(self.samples) == self.num_samples:
            self.samples.sort(key=lambda each: each.sample_index)
        return is_last
