"""Turns an engine's answer into a Sample: checks its types, and parses what was to be structured."""

import functools
import json
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from hpcbatch.engines import Completion, EngineUnavailableError, Request
from hpcbatch.spec.logprobs import pack
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Logprob, Problem, ProblemError, Sample, TokenLogprobs, ToolCall
from hpcbatch.spec.sampling import CONSTRAINTS

_LEAST_LOGPROB = -9999.0  # JSON has no infinity. OpenAI's API uses this too.
_CONSTRAINTS = frozenset(CONSTRAINTS)
_NO_ANSWER = Problem(
    "bad_output", "the model ended without an answer, as when a stop text or a repetition comes inside its reasoning"
)
_COSTLY = frozenset({"json_schema", "logprobs", "prompt_logprobs"})


def takes_long(request: Request) -> bool:
    return not _COSTLY.isdisjoint(request.sampling)


def generated(
    answer: Completion,
    prompt: Prompt,
    request: Request,
    empty: Sample,
    columns: Collection[str],
    logprobs: bytes | None = None,
) -> Sample:
    """`logprobs` are the whole answer's, if the engine gave some of them earlier."""
    try:
        split_up(answer, request)
        text, reason = _text_of(answer, request), answer.finish_reason
        details = _details(answer, prompt, empty, columns, logprobs) if columns else {}
        problem = None
        if text is None and reason != "length":
            problem = _NO_ANSWER
        elif not (_CONSTRAINTS.isdisjoint(request.sampling) or answer.tool_calls):
            try:
                value = _parse(text or "", reason, request.sampling)
            except ProblemError as error:
                problem = error.problem
            else:
                if prompt.forces_a_call:
                    text, details["tool_calls"] = "", _forced_calls(value, prompt.tool_choice)
                else:
                    details["parsed"] = json.dumps(value)
        reason = "tool_calls" if details.get("tool_calls") and reason == "stop" else reason
        counts = answer.num_input_tokens, answer.num_generated_tokens
        can_continue = reason == "length" and request.partial and request.partial.can_continue
        tokens = list(answer.token_ids) if can_continue and answer.token_ids else None
        return _checked(empty, [text, reason, *counts, problem], details, tokens)
    except (AttributeError, TypeError, msgspec.ValidationError) as error:
        raise EngineUnavailableError(
            f"generate() must return a Completion of text and integers, not {answer!r:.200} ({error})"
        ) from None


def split_up(answer: Completion, request: Request) -> None:
    """Move the reasoning and the tool calls out of its text, where that is left to hpcbatch."""
    if request.split_reasoning and answer.reasoning is None and answer.text:
        answer.reasoning, answer.text = request.split_reasoning(answer.text)
    if request.find_calls and answer.text:
        answer.text, answer.tool_calls = request.find_calls(answer.text)


def _text_of(answer: Completion, request: Request) -> str | None:
    """Return None if the model never got to its answer."""
    if answer.text or answer.tool_calls:
        return _clean(answer.text or "")
    is_cut_at_once = request.thinks and request.split_reasoning and answer.finish_reason == "length"
    return None if answer.text is None or answer.reasoning or is_cut_at_once else ""


def _checked(empty: Sample, values: list[Any], details: dict[str, Any], token_ids: list[int] | None = None) -> Sample:
    """A value of the wrong type must not reach the journal, where it would break every resume."""
    fields = [empty.row, empty.number, *values, empty.of, details or None]
    fields += empty.request, empty.seed, empty.max_tokens, token_ids, empty.call
    is_plain = not (details or values[-1])  # The last value is the error.
    return msgspec.convert(fields if is_plain else msgspec.to_builtins(fields, builtin_types=[bytes]), Sample)


def _clean(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def _details(
    answer: Completion, prompt: Prompt, empty: Sample, columns: Collection[str], logprobs: bytes | None
) -> dict[str, Any]:
    details = prompt_details(prompt, empty, columns)
    if "reasoning" in columns and answer.reasoning:
        details["reasoning"] = _clean(answer.reasoning)
    if "tool_calls" in columns and answer.tool_calls:
        calls = answer.tool_calls if prompt.parallel_tool_calls else answer.tool_calls[:1]
        details["tool_calls"] = [ToolCall(_clean(call.name), _clean(call.arguments)) for call in calls]
    if "generated_token_ids" in columns and answer.token_ids is not None:
        details["generated_token_ids"] = list(answer.token_ids)
    if "logprobs" in columns and (logprobs or answer.logprobs is not None):
        details["logprobs"] = logprobs or pack_logprobs(answer.logprobs or [])
    if "prompt_logprobs" in columns and answer.prompt_logprobs is not None and (empty.number == 0 or empty.call):
        details["prompt_logprobs"] = pack_logprobs(answer.prompt_logprobs)
    return details


def pack_logprobs(entries: Sequence[TokenLogprobs]) -> bytes:
    storable = [
        TokenLogprobs(*_storable(entry), [Logprob(*_storable(other)) for other in entry.top_logprobs])
        for entry in entries
    ]
    return pack(storable)


def prompt_details(prompt: Prompt, empty: Sample, columns: Collection[str]) -> dict[str, Any]:
    details: dict[str, Any] = {"prompt_truncated": True} if prompt.truncated else {}
    if "input_token_ids" in columns and empty.number == 0:
        details["input_token_ids"] = list(prompt.token_ids or ())
    return details


def _storable(entry: Logprob) -> tuple[int | None, str | None, float | None]:
    logprob = None if entry.logprob is None or math.isnan(entry.logprob) else max(float(entry.logprob), _LEAST_LOGPROB)
    token_id = None if entry.token_id is None else operator.index(entry.token_id)
    return token_id, entry.token and _clean(entry.token), logprob


def _parse(text: str, finish_reason: str, sampling: Mapping[str, Any]) -> Any:
    """The engine's constraint holds only as far as the answer got, and a server may have ignored it."""
    if finish_reason == "length" and text not in sampling.get("choice", ()):
        raise ProblemError("bad_output", "the answer reached max_tokens before its structure was complete; raise it")
    if finish_reason == "repetition":
        raise ProblemError("bad_output", "repetition_detection ended the answer before its structure was complete")
    if "choice" in sampling and text not in sampling["choice"]:
        raise ProblemError("bad_output", "the answer is none of the choices")
    if "json_schema" not in sampling:
        return text
    try:
        value = json.loads(text, strict=False)  # Grammars let a tab or a line break into a string.
        fault = next(_validator(json.dumps(sampling["json_schema"])).iter_errors(value), None)
    except Exception as error:  # Not JSON, or a schema with a reference that leads nowhere.
        raise ProblemError("bad_output", f"the answer cannot be read as JSON of the schema: {error}") from None
    if fault:
        raise ProblemError("bad_output", f"the answer breaks the schema at {fault.json_path}: {fault.message[:300]}")
    return value


@functools.lru_cache(256)
def _validator(text: str) -> Any:
    import jsonschema
    import referencing

    schema = json.loads(text)
    # With a registry of its own, it fetches no URL that a schema names.
    return jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())


def schema_of_call(prompt: Prompt) -> dict[str, Any]:
    tools = {
        tool["function"]["name"]: tool["function"].get("parameters") or {"type": "object"} for tool in prompt.tools
    }
    if prompt.tool_choice != "required":
        return dict(tools[prompt.tool_choice])
    calls = [
        {
            "type": "object",
            "properties": {"name": {"enum": [name]}, "arguments": schema},
            "required": ["name", "arguments"],
        }
        for name, schema in tools.items()
    ]
    definitions = {key: value for schema in tools.values() for key, value in schema.get("$defs", {}).items()}
    schema: dict[str, Any] = {"type": "array", "minItems": 1, "items": {"anyOf": calls}}
    if not prompt.parallel_tool_calls:
        schema["maxItems"] = 1
    return schema | {"$defs": definitions} if definitions else schema


def _forced_calls(value: Any, tool_choice: str) -> list[ToolCall]:
    calls = value if tool_choice == "required" else [{"name": tool_choice, "arguments": value}]
    return [ToolCall(call["name"], _clean(json.dumps(call["arguments"], ensure_ascii=False))) for call in calls]


def scored_choice(answer: Completion, prompt: Prompt, empty: Sample) -> Sample:
    tokens, entries = prompt.token_ids or (), answer.prompt_logprobs or []
    if len(entries) != len(tokens):
        raise EngineUnavailableError(f"generate() gave {len(entries)} prompt logprobs for {len(tokens)} tokens")
    logprobs = [_storable(entry)[2] for entry in entries[-prompt.choice_tokens :]]
    if None in logprobs:
        raise ProblemError("bad_output", "a logprob of the choice is not a number; try another dtype in engine.args")
    details = prompt_details(prompt, empty, ()) | {
        "score": math.fsum(filter(None, logprobs)),
        "choice_tokens": len(logprobs),
    }
    return _checked(empty, [None, "stop", len(tokens), 0, None], details)


def transcribed(answer: Completion, prompt: Prompt, empty: Sample) -> Sample:
    [window] = [each.recording for each in prompt.attachments if each.recording]
    details = prompt_details(prompt, empty, ()) | {"audio_seconds": window.seconds}
    try:
        if answer.text is None:
            raise ProblemError("bad_output", "the reply has no transcript")
        counts = answer.num_input_tokens, answer.num_generated_tokens
        return _checked(empty, [_clean(answer.text).strip(), answer.finish_reason, *counts, None], details)
    except (AttributeError, TypeError, msgspec.ValidationError) as error:
        raise EngineUnavailableError(
            f"transcribe() must return a Completion of text and integers, not {answer!r:.200} ({error})"
        ) from None
