"""The bodies of OpenAI's requests and replies."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcbatch.engines.base import Completion, Embedding, Request, RowError, TransientRowError
from hpcbatch.engines.models.reasoning import REASONING_FORMATS
from hpcbatch.spec.prompt import with_text_arguments
from hpcbatch.spec.results import Logprob, TokenLogprobs, ToolCall

_TOP_LEVEL_KWARGS = ("reasoning_effort", "verbosity", "continue_final_message", "add_generation_prompt")
_SERVER_FAULTS = ("abort", "error", "insufficient_system_resource")  # as finish reasons
_FILTERED = ("content_filter", "safety", "recitation", "prohibited_content", "sensitive")
_FINISH_REASONS = dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence", "complete"), "stop")
_FINISH_REASONS |= dict.fromkeys(("max_tokens", "model_length", "model_context_window_exceeded"), "length")
_FINISH_REASONS |= dict.fromkeys(("function_call", "tool_call", "tool_use"), "tool_calls")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking", "reasoning_details")


def generation_body(request: Request) -> dict[str, Any]:
    prompt = {"messages": [*map(_message, request.messages)]} if request.text is None else {"prompt": request.text}
    body: dict[str, Any] = {**prompt, "seed": request.seed, **request.sampling}
    if (schema := body.pop("json_schema", None)) == {"type": "object"}:
        body["response_format"] = {"type": "json_object"}
    elif schema is not None:
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema, "strict": True},
        }
    if "logprobs" in body and request.text is None:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    if request.tools:
        choice = request.tool_choice
        named = {"type": "function", "function": {"name": choice}}
        body |= {"tools": request.tools, "tool_choice": choice if choice in ("auto", "none", "required") else named}
        if not request.parallel_tool_calls:
            body["parallel_tool_calls"] = False
    template_kwargs = dict(request.chat_template_kwargs)
    if template_kwargs.get("continue_final_message"):
        template_kwargs.setdefault("add_generation_prompt", False)
    body |= {name: template_kwargs.pop(name, None) for name in _TOP_LEVEL_KWARGS}
    return body | {"chat_template_kwargs": template_kwargs or None}


def _message(message: Mapping[str, Any]) -> Mapping[str, Any]:
    calls = message.get("tool_calls")
    return {**message, "tool_calls": [*map(with_text_arguments, calls)]} if calls else message


class Dialect:
    def __init__(self) -> None:
        self._renames_max_tokens = False
        self._loose_schemas: set[str] = set()

    def adapt(self, body: dict[str, Any]) -> dict[str, Any]:
        body = dict(body)
        if self._renames_max_tokens and "max_tokens" in body:
            body.setdefault("max_completion_tokens", body.pop("max_tokens"))
        if self._loose_schemas and (schema := _strict_schema(body)) and json.dumps(schema) in self._loose_schemas:
            loose = {key: value for key, value in schema.items() if key != "strict"}
            body["response_format"] = {"type": "json_schema", "json_schema": loose}
        return body

    def learn(self, body: dict[str, Any], complaint: str) -> bool:
        """Return whether the request, which the server rejected, will now be sent differently."""
        # OpenAI's reasoning models reject max_tokens. Some other servers would ignore the newer name in silence.
        if "max_tokens" in body and re.search(r"(?is)(unsupported|not supported).*max_completion_tokens", complaint):
            self._renames_max_tokens = True
            return True
        # OpenAI enforces only a subset of JSON Schema. The answer is checked against the whole schema either way.
        if (schema := _strict_schema(body)) and re.search(r"(?i)invalid schema|\bstrict\b", complaint):
            self._loose_schemas.add(json.dumps(schema))
            return True
        return False


def _strict_schema(body: dict[str, Any]) -> dict[str, Any] | None:
    match body.get("response_format"):
        case {"json_schema": {"strict": True} as schema}:
            return dict(schema)
    return None


def read_completion(reply: Any, finds_reasoning: bool) -> Completion:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message = choice.get("message") or {"content": choice["text"]}
    text, reasoning = _content_of(message)
    if message.get("refusal") and not text:
        raise RowError(str(message["refusal"]))
    reason = str(choice.get("finish_reason") or "stop").lower()
    if (reason := _FINISH_REASONS.get(reason, reason)).startswith(_FILTERED):
        raise RowError(f"the server's content filter cut the answer short ({reason})")
    if reason in _SERVER_FAULTS or choice.get("error"):
        raise TransientRowError(f"the server ended the request with '{choice.get('error') or reason}'")
    if finds_reasoning and text and not reasoning:  # The server has no parser. Its template may have begun the thought.
        is_begun = re.search(r"(?m)^</think>$", text.partition("<think>")[0])
        reasoning, text = REASONING_FORMATS["think"].split(text, "begun" if is_begun else "maybe")
    listed = message.get("tool_calls") or [{"function": each} for each in [message.get("function_call")] if each]
    calls = [with_text_arguments(call)["function"] for call in ([listed] if isinstance(listed, dict) else listed)]
    return Completion(
        text,
        reason,
        *(None if usage.get(key) is None else int(usage[key]) for key in ("prompt_tokens", "completion_tokens")),
        logprobs=_logprobs(choice["logprobs"]) if choice.get("logprobs") else None,
        reasoning=reasoning or None,
        tool_calls=[ToolCall(call["name"], call["arguments"] or "{}") for call in calls] or None,
        num_cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
    )


def _content_of(message: Mapping[str, Any]) -> tuple[str | None, str]:
    """Return the answer, if there is one, and the reasoning."""
    content = message.get("content")
    thoughts = [next(filter(None, map(message.get, _REASONING_KEYS)), None)]
    if isinstance(content, list):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        thoughts += [part for part in parts if part["type"] in ("thinking", "reasoning")]
        texts = [part["text"] for part in parts if part["type"] in ("text", "output_text")]
        content = "".join(texts) if texts else None
    if not isinstance(content, str | None):
        raise TypeError("the content is not text")
    return content, _all_text(thoughts)


def _all_text(value: Any) -> str:
    """Servers nest the reasoning's text in lists and objects of several shapes."""
    if isinstance(value, dict):
        return _all_text([value.get(key) for key in ("text", "thinking", "summary", "content")])
    return "".join(map(_all_text, value)) if isinstance(value, list) else value or ""


def _logprobs(given: Any) -> list[TokenLogprobs]:
    if given.get("tokens") and not given.get("content"):  # the completions API's shape
        tops = given.get("top_logprobs") or [None] * len(given["tokens"])
        return [
            TokenLogprobs(None, token, logprob, [Logprob(None, *other) for other in (top or {}).items()])
            for token, logprob, top in zip(given["tokens"], given["token_logprobs"], tops, strict=True)
        ]
    return [
        TokenLogprobs(
            None,
            entry["token"],
            entry["logprob"],
            [Logprob(None, other["token"], other["logprob"]) for other in entry.get("top_logprobs") or []],
        )
        for entry in given.get("content") or []
    ]


def read_embedding(reply: Any) -> Embedding:
    given = reply["data"][0]["embedding"]
    vector = list(map(float, np.frombuffer(base64.b64decode(given), "<f4") if isinstance(given, str) else given))
    return Embedding(vector, (reply.get("usage") or {}).get("prompt_tokens"))


def read_transcript(reply: Any) -> Completion:
    usage = reply.get("usage") or {}
    return Completion(reply["text"], "stop", usage.get("input_tokens"), usage.get("output_tokens"))
