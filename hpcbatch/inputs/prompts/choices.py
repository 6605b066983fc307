"""The task loglikelihood: one prompt for each of a row's choices, and where the choice begins among its tokens."""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from hpcbatch.inputs.convert import is_encodable
from hpcbatch.inputs.prompts.overrides import structured
from hpcbatch.inputs.prompts.templates import look_up
from hpcbatch.spec.job import Job
from hpcbatch.spec.prompt import Choices, Prompt
from hpcbatch.spec.results import Problem, ProblemError

_MOST_CHOICES = 65536


def prompts_for_choices(job: Job, prompt: Prompt, row: dict[str, Any]) -> list[Prompt]:
    column, context = job.choices or "choices", prompt.text
    if context is None:
        raise ProblemError("bad_prompt", "the choices follow a prompt that is text, and not token ids")
    if (given := structured(look_up(row, column), column)) in (None, []):
        raise ProblemError("missing_column", f"the row has no choices in '{column}'")
    if not (isinstance(given, list) and len(given) <= _MOST_CHOICES and all(map(_is_a_choice, given))):
        raise ProblemError("bad_prompt", f"'{column}' should be a list of texts that are not empty, not {given!r:.80}")
    endings = [_separator(job, context, text) + text for text in map(str, given)]
    choices = Choices(context, endings)
    return [structs.replace(prompt, text=context + ending, choices=choices) for ending in endings]


def _is_a_choice(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and bool(value) and is_encodable(value))


def _separator(job: Job, context: str, choice: str) -> str:
    if job.choice_separator is not None:
        return job.choice_separator
    return "" if not context or context[-1].isspace() or choice[0].isspace() else " "


def after_a_start(prompts: list[Prompt], start: int | None, eos: int | None) -> list[Prompt | Problem]:
    """For an empty prompt. As in lm-eval, the choices follow BOS, or EOS where the model has no BOS."""
    if start is None:
        return [Problem("bad_prompt", "the prompt is empty, and the model has no BOS or EOS token to put there")]
    wholes = [list(prompt.token_ids or ()) for prompt in prompts]
    wholes = [tokens if tokens[0] == start else [start, *tokens] for tokens in wholes]
    context = [start, eos] if eos is not None and all(tokens[-1] == eos for tokens in wholes) else [start]
    started = [
        structs.replace(prompt, token_ids=array("i", each)) for prompt, each in zip(prompts, wholes, strict=True)
    ]
    return with_choice_tokens(started, context, eos if len(context) > 1 else None)


def with_choice_tokens(prompts: list[Prompt], context: Sequence[int], eos: int | None) -> list[Prompt | Problem]:
    """`prompts` are tokenized, and `context` holds the tokens of the prompt without any choice.

    A token may span the prompt's end and a choice's start. All choices are scored from the first token that any of
    them changes, so that their sums are of the same text.
    """
    wholes: list[Any] = [prompt.token_ids or () for prompt in prompts]
    if context and all(tokens[-1] == context[-1] == eos for tokens in wholes):  # The tokenizer has appended it.
        wholes, context = [tokens[:-1] for tokens in wholes], context[:-1]
    places = zip(context, *wholes, strict=False)
    start = sum(1 for _ in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, places))
    if start == 0 or min(map(len, wholes)) == start:
        cause = (
            "has no token of its own before the choices"
            if start == 0
            else "and one of its choices have the same tokens"
        )
        return [Problem("bad_prompt", f"the prompt {cause}")]
    return [
        structs.replace(
            prompt,
            token_ids=tokens,
            spans=[(first, min(end, start)) for first, end in prompt.spans if first < start],
            choice_tokens=len(tokens) - start,
            reserved_tokens=max(map(len, wholes)) - len(tokens),
        )
        for prompt, tokens in zip(prompts, wholes, strict=True)
    ]
