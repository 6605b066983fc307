"""What a job may need of its engine beyond plain sampling. Most are named after the key that asks for them."""

from collections.abc import Collection, Mapping
from typing import Any

from hpcbatch.errors import JobError
from hpcbatch.spec.job import GENERATING, POOLING, Job, Task
from hpcbatch.spec.sampling import CONSTRAINTS

_IN_SAMPLING = frozenset(
    {*CONSTRAINTS, "logprobs", "prompt_logprobs", "logit_bias", "min_tokens", "stop_token_ids", "skip_special_tokens"}
    | {"include_stop_str_in_output", "thinking_token_budget", "repetition_detection"}
)
_IN_JOB = frozenset(
    {"lora", "chat_template", "chat_template_kwargs", "tools", "tool_parser", "reasoning_parser", "return_token_ids"}
    | {"on_overflow", "add_special_tokens"}
)
ALL_FEATURES = _IN_SAMPLING | _IN_JOB | {*GENERATING, *POOLING, "images", "prompt_token_ids", "nodes", "attention_dp"}
ALL_FEATURES |= {"audio", "transcribe"}
MEDIA_FEATURES = frozenset({"images", "audio", "transcribe"})
# No job needs this one, and an engine must name it itself: it has to go on from the tokens in Request.partial.
CONTINUATION = "continuation"
# hpcbatch does these itself, for any engine that takes token ids.
TOKENIZER_FEATURES = frozenset(
    {"chat_template", "chat_template_kwargs", "tools", "on_overflow", "prompt_token_ids", "add_special_tokens"}
)

_CHAT_KEYS = ("system", "chat_template", "chat_template_kwargs", "tools", "tool_choice", "tool_parser")
_NOT_WITH_A_PROGRAM = {"prompt", "on_overflow", "return_token_ids", "replace_final_message", "system_column"}
_ONLY_WITH_A_PROGRAM = {"models", "max_calls", "max_rows_in_flight", "max_steps_in_flight"}
_CHOICE_KEYS = ("choices", "choice_separator")
_UNUSED_KEYS: dict[Task, tuple[str, ...]] = {
    "chat": ("dimensions", "add_special_tokens", "document", *_CHOICE_KEYS),
    "complete": ("dimensions", "document", *_CHAT_KEYS, *_CHOICE_KEYS),
    "embed": ("reasoning_parser", "document", *_CHAT_KEYS, *_CHOICE_KEYS),
    "classify": ("dimensions", "reasoning_parser", "tools", "tool_choice", "tool_parser", *_CHOICE_KEYS),
    "score": ("dimensions", "reasoning_parser", *_CHAT_KEYS, *_CHOICE_KEYS),
    "loglikelihood": ("dimensions", "reasoning_parser", "return_token_ids", "document", *_CHAT_KEYS),
    "transcribe": (
        *("dimensions", "reasoning_parser", "return_token_ids", "document", "add_special_tokens", "lora"),
        *_CHAT_KEYS,
        *_CHOICE_KEYS,
    ),
}
_USED_ONLY_BY = {"audio_column": ("chat", "transcribe"), "language": ("transcribe",)}
_USED_ONLY_BY |= {"replace_final_message": ("chat",), "system_column": ("chat",)}
_TRANSCRIBING_SETTINGS = ("temperature", "max_tokens", "seed")


def sampling_features(sampling: Mapping[str, Any]) -> set[str]:
    return {key for key in sampling.keys() & _IN_SAMPLING if sampling[key] is not None}


def _given(job: Job) -> dict[str, Any]:
    """A parser that is turned off asks for nothing."""
    given = job.model_dump(exclude_defaults=True)
    return {key: value for key, value in given.items() if not (key.endswith("_parser") and value == "none")}


def job_features(job: Job, task: Task) -> set[str]:
    given = _given(job)
    features = {task} | (given.keys() & _IN_JOB) | sampling_features(given.get("sampling", {}))
    if job.tool_choice not in (None, "auto", "none"):
        features.add("tool_choice")
    return features


def optional_columns(features: Collection[str], has_samples: bool) -> list[str]:
    needs = {
        "reasoning": {"reasoning_parser"},
        "tool_calls": {"tools"},
        "parsed": set(CONSTRAINTS),
        "logprobs": {"logprobs"},
        "prompt_logprobs": {"prompt_logprobs"},
        "input_token_ids": {"return_token_ids"},
        "generated_token_ids": {"return_token_ids"} if set(POOLING).isdisjoint(features) else set(),
        "embedding": {"embed"},
        "score": {"score"},  # The model's head decides those of classify.
        **{name: {"loglikelihood"} for name in ("loglikelihoods", "choice_tokens", "best_choice")},
        "audio_seconds": {"transcribe"},
        "prompt_truncated": {"on_overflow"},
    }
    columns = [name for name, needed in needs.items() if needed.intersection(features)]
    return [*columns, "samples"] if has_samples else columns


def refuse_unused_keys(job: Job, task: Task) -> None:
    given = _given(job)
    if job.program and task not in GENERATING:
        raise JobError(f"A program generates text, and the task is {task}. Remove one of them.")
    for key in given.keys() & (_NOT_WITH_A_PROGRAM if job.program else _ONLY_WITH_A_PROGRAM):
        raise JobError(f"A job {'with' if job.program else 'without'} a program does not use '{key}'. Remove it.")
    unused = [key for key in _UNUSED_KEYS[task] if key in given]
    unused += [key for key, tasks in _USED_ONLY_BY.items() if key in given and task not in tasks]
    if task not in GENERATING:
        used = _TRANSCRIBING_SETTINGS if task == "transcribe" else ()
        unused += [f"sampling.{key}" for key in given.get("sampling", {}) if key not in used]
    if unused:
        raise JobError(f"The task is {task}, which does not use '{unused[0]}'. Remove it, or change 'task'.")
