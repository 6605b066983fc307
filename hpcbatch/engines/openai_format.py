"""The bodies of OpenAI's requests and replies."""

from typing import Any

from hpcbatch.engines.base import Completion, Embedding, Request, RowError
from hpcbatch.spec.results import Logprob, TokenLogprobs, ToolCall


def generation_body(request: Request) -> dict[str, Any]:
    prompt = {"messages": request.messages} if request.text is None else {"prompt": request.text}
    body: dict[str, Any] = {**prompt, "seed": request.seed, **request.sampling}
    if (schema := body.pop("json_schema", None)) == {"type": "object"}:
        body["response_format"] = {"type": "json_object"}
    elif schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    if "logprobs" in body and request.text is None:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    if request.tools:
        choice = request.tool_choice
        named = {"type": "function", "function": {"name": choice}}
        body |= {"tools": request.tools, "tool_choice": choice if choice in ("auto", "none", "required") else named}
    template_kwargs = dict(request.chat_template_kwargs)
    body["reasoning_effort"] = template_kwargs.pop("reasoning_effort", None)
    return body | {"chat_template_kwargs": template_kwargs or None}


def read_completion(reply: Any) -> Completion:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message = {"content": choice["text"]} if "text" in choice else choice["message"]
    if message.get("refusal") and not message.get("content"):
        raise RowError(str(message["refusal"]))
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return Completion(
        message.get("content") or "",
        choice.get("finish_reason") or "stop",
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
