"""The bodies of OpenAI's requests and replies."""

import json
import re
from collections.abc import Mapping
from typing import Any

from hpcbatch.engines.base import Completion, Embedding, Request, RowError, TransientRowError
from hpcbatch.spec.prompt import with_text_arguments
from hpcbatch.spec.results import Logprob, TokenLogprobs, ToolCall

_TOP_LEVEL_KWARGS = ("reasoning_effort", "verbosity", "continue_final_message", "add_generation_prompt")
_SERVER_FAULTS = ("abort", "error", "insufficient_system_resource")  # as finish reasons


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


def read_completion(reply: Any) -> Completion:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message = {"content": choice["text"]} if "text" in choice else choice["message"]
    if message.get("refusal") and not message.get("content"):
        raise RowError(str(message["refusal"]))
    if (reason := choice.get("finish_reason") or "stop") == "content_filter":
        raise RowError("the server's content filter cut the answer short (content_filter)")
    if reason in _SERVER_FAULTS:
        raise TransientRowError(f"the server ended the request with '{reason}'")
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return Completion(
        message.get("content") or "",
        reason,
        usage.get("prompt_tokens"),
        usage.get("completion_tokens"),
        logprobs=_logprobs(choice["logprobs"]) if choice.get("logprobs") else None,
        reasoning=message.get("reasoning") or message.get("reasoning_content"),
        tool_calls=[ToolCall(call["name"], call["arguments"]) for call in calls] or None,
        num_cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
    )


def _logprobs(given: Any) -> list[TokenLogprobs]:
    if "tokens" in given:  # the completions API's shape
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
        for entry in given["content"] or []
    ]


def read_embedding(reply: Any) -> Embedding:
    vector = [float(value) for value in reply["data"][0]["embedding"]]
    return Embedding(vector, (reply.get("usage") or {}).get("prompt_tokens"))


def read_transcript(reply: Any) -> Completion:
    usage = reply.get("usage") or {}
    return Completion(reply["text"], "stop", usage.get("input_tokens"), usage.get("output_tokens"))
