"""Samples rows from all over the input, and builds their prompts."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from hpcbatch.inputs.reader import Reader
from hpcbatch.prompts.builder import PromptBuilder
from hpcbatch.spec.job import Job
from hpcbatch.spec.prompt import Attachment, Prompt
from hpcbatch.spec.results import Problem, ProblemError
from hpcbatch.spec.row import Row
from hpcbatch.tasks import parts_of_row

_ROWS = 1000
SAMPLED_SHARDS = 20
_CHARACTERS = 4_000_000
_SECONDS_FOR_CHILDREN = 10  # a hook, or the renderer
Preprocess = Callable[[dict[str, Any]], dict[str, Any] | Problem | None]
FirstPrompt = Callable[
    [PromptBuilder, Row, dict[str, Any]], Prompt
]  # of a row with parts, from its values after the hook


@dataclass
class RowSample:
    prompts: list[Prompt | Problem] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # the first value of each column that is not empty


def sample_rows(
    job: Job, reader: Reader, preprocess: Preprocess | None = None, first_prompt: FirstPrompt | None = None
) -> RowSample:
    """The sample is fixed, and starts with the first row. An input of up to 1,000 rows is taken whole."""
    # A larger input leaves room for the first row, and for rounding up in each shard.
    shards, rows = (_ROWS, _ROWS) if reader.plan.rows <= _ROWS else (SAMPLED_SHARDS, _ROWS - SAMPLED_SHARDS)
    chosen = dict(reader.sample(shards, rows, random.Random(0)))
    chosen[0] = sorted({0, *chosen.get(0, ())})
    builder, found = PromptBuilder(job, reader.plan), RowSample()
    deadline = time.monotonic() + _SECONDS_FOR_CHILDREN
    for shard, positions in sorted(chosen.items()):
        room = _CHARACTERS // len(chosen)
        for row in reader.read_shard(shard, positions)[0]:
            if (preprocess or first_prompt) and time.monotonic() > deadline:
                return found
            values, prompt = row.values, cast(Prompt | Problem | None, row.problem)
            if preprocess and values is not None:
                made = preprocess(values)
                values, prompt = (made, None) if isinstance(made, dict) else (None, made)
            filled = {name: value for name, value in (values or {}).items() if value not in (None, "", [])}
            found.values = filled | found.values
            try:
                if values is not None:
                    prompt = first_prompt(builder, row, values) if first_prompt else parts_of_row(builder, values)[0]
            except ProblemError as error:
                prompt = error.problem
            if isinstance(prompt, Prompt):
                prompt.attachments = [Attachment("", each.kind) for each in prompt.attachments]  # Content is large.
                room -= len(prompt.text or str(prompt.messages))
            if prompt is not None:
                found.prompts.append(prompt.at(row.location) if isinstance(prompt, Problem) else prompt)
            if room < 0 or (isinstance(prompt, Problem) and prompt.kind == "too_large"):  # Such a row is slow.
                break
    return found
