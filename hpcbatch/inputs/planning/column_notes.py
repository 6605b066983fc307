"""Notes on columns that the job may not use as the user means them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcbatch.errors import some_of
from hpcbatch.inputs.planning.output_schema import wanted_columns
from hpcbatch.inputs.prompts.media import looks_like_audio, looks_like_image
from hpcbatch.inputs.prompts.messages import CONVERSATION_COLUMNS, as_turns, is_message
from hpcbatch.inputs.prompts.templates import plain_name
from hpcbatch.inputs.sources import format_by_name
from hpcbatch.spec.job import GENERATING, Job
from hpcbatch.spec.plan import Plan

_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_SAMPLING_COLUMNS = (
    *("max_tokens", "max_new_tokens", "max_completion_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "stop", "json_schema", "response_format"),
)
_WORDS_OF_A_SENTENCE = 5
_YEAR = re.compile(r"(19|20)\d\d")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")


def table_notes(job: Job, file: Path, columns: list[str], values: dict[str, Any]) -> Iterator[str]:
    """For a table that has no header, or that is read as plain text. `values` holds one value of each column."""
    read, example = job.read, "--set 'read.columns=[id, text]'"
    kind = format_by_name(file.name)
    if read.format is None and kind == "text" and "\t" in str(values.get("text")):
        yield (
            f"Each line of {file.name} is one text, tabs included. If it is a table, pass --set read.format=csv. "
            f"If it also has no header, name its columns, as in {example}."
        )
    if (read.format or kind) != "csv" or read.columns or read.header_line:
        return
    named = [name for name in columns if name != "column_1"]  # pandas leaves the index column without a name.
    if named == list(map(str, range(len(named)))):  # These are pandas' default names.
        return
    if cell := next(filter(_looks_like_a_value, named), None):
        yield (
            f"The first line of {file.name} is taken as the header, but '{cell[:60]}' looks like a value. If there is "
            f"no header, that row is left out until you name the columns, as in {example}. If it is the header, "
            "--set read.header_line=1 says so."
        )


def _looks_like_a_value(cell: str) -> bool:
    return len(cell.split()) >= _WORDS_OF_A_SENTENCE or bool(_NUMBER.fullmatch(cell) and not _YEAR.fullmatch(cell))


def unused_column_notes(job: Job, plan: Plan, values: dict[str, Any]) -> Iterator[str]:
    """`values` holds one value of each column."""
    if plan.is_batch or plan.task not in GENERATING:
        return
    wanted = wanted_columns(job)
    unused = {name: value for name, value in values.items() if plain_name(name) not in wanted}
    if settings := [f"'{name}'" for name in unused if plain_name(name) in _SAMPLING_COLUMNS]:
        yield (
            f"The column(s) {some_of(settings)} do not change the sampling. To use them, put them in a column "
            """sampling_params, as in {"max_tokens": 50, "temperature": 0}."""
        )
    if plan.task != "chat":
        return
    for name in (name for name in unused if plain_name(name) in _SYSTEM_COLUMNS):
        template = f"{{{{ {plain_name(name)} }}}}"
        yield f"The column '{name}' is not sent to the model. To send it, pass --system '{template}'."
    if job.image_column is None and "images" not in plan.features:
        for name in (name for name, value in unused.items() if looks_like_image(value, strictly=True)):
            yield f"The column '{name}' holds images, which are not sent. To send them, set image_column: {name}."
    if not plan.audio_columns:
        for name in (name for name, value in unused.items() if looks_like_audio(value)):
            yield f"The column '{name}' holds audio, which is not sent. To send it, set audio_column: {name}."
    has_prompt = any(plain_name(name) == "prompt" for name in values)
    if job.prompt is None and has_prompt and "messages" not in map(plain_name, values):
        for name, value in values.items():
            if plain_name(name) in CONVERSATION_COLUMNS and is_message(as_turns(value)[0]):
                yield f"The column '{name}' is not sent, as 'prompt' comes first. To send it, rename it to messages."
