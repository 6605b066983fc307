"""Turns a request to OpenAI's Responses API into one for its Chat Completions API."""

from typing import Any

from hpcbatch.prompts.overrides import without_nulls
from hpcbatch.spec.prompt import Messages
from hpcbatch.spec.results import ProblemError

_DEFAULTS = {"truncation": "disabled", "background": False}


def as_chat_body(given: dict[str, Any]) -> dict[str, Any]:
    """A parameter that has no counterpart stays, and is refused by name later."""
    body = {key: value for key, value in given.items() if key not in _DEFAULTS or value != _DEFAULTS[key]}
    try:
        system = [{"role": "system", "content": text}] if (text := body.pop("instructions", None)) else []
        chat = {
            "messages": system + _messages(body.pop("input")),
            "max_tokens": body.pop("max_output_tokens", None),
            "reasoning_effort": body.pop("reasoning", {}).get("effort"),
            "tools": [_as_function(tool) for tool in body.pop("tools", [])] or None,
        }
        if "message.output_text.logprobs" in body.pop("include", []) or body.get("top_logprobs"):
            chat["logprobs"] = True
        if isinstance(body.get("tool_choice"), dict):
            chat["tool_choice"] = _as_function(body.pop("tool_choice"))
        text = body.pop("text", {})
        chat["verbosity"] = text.get("verbosity")
        if text_format := text.get("format"):
            chat["response_format"] = {"type": text_format["type"], "json_schema": text_format}
    except KeyError as error:
        raise ProblemError("bad_prompt", f"the request for /v1/responses lacks the key {error}") from None
    except (TypeError, AttributeError) as error:
        raise ProblemError("bad_prompt", f"the request is not in the shape of /v1/responses: {error}") from None
    return body | {key: value for key, value in chat.items() if value is not None}


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") != "function":
        raise ProblemError("bad_prompt", f"only tools of the type function can be used, not {tool.get('type')!r}")
    return {"type": "function", "function": without_nulls({key: tool[key] for key in tool if key != "type"})}


def _messages(items: Any) -> Messages:
    """The reasoning, the text and the calls of one turn are separate items there, and one message here."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: Messages = []

    def open_turn(needs_free: tuple[str, ...]) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & needs_free:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.get("type") or "message":
            case "message" if item["role"] == "assistant":
                open_turn(("content", "tool_calls"))["content"] = item["content"]
            case "message":
                messages.append({"role": item["role"], "content": item["content"]})
            case "reasoning":
                if parts := item.get("content") or item.get("summary"):
                    turn = open_turn(("reasoning", "content", "tool_calls"))
                    turn["reasoning"] = "\n".join(part["text"] for part in parts)
            case "function_call":
                call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
                open_turn(()).setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            case other:
                raise ProblemError("bad_prompt", f"an input item of the type {other!r} cannot be used")
    return messages
