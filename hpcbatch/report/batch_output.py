"""A run's rows in the output format of OpenAI's Batch API."""

import base64
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np

from hpcbatch.errors import JobError
from hpcbatch.inputs.prompts.batch import documents_of
from hpcbatch.report.selection import Selection
from hpcbatch.spec.job import ENDPOINTS, is_rerank_url, is_responses_url
from hpcbatch.spec.results import SKIPPED

_OBJECTS = {"chat": "chat.completion", "complete": "text_completion"}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "temperature",
    "top_p",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
)
# The Responses API requires these counts. A run does not keep them for each row.
_UNCOUNTED = {
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


def batch_lines(selection: Selection) -> Iterator[dict[str, Any]]:
    """Outside a batch, a row that has no custom_id goes by its index."""
    if selection.options.explode or selection.options.columns or selection.parts[0].constants:
        raise JobError(
            "OpenAI's Batch format has one fixed line for each row. Name one run, without --explode or --columns."
        )
    folder = selection.parts[0].results.folder
    plan, manifest = folder.plan, folder.manifest
    if plan.added.program_samples:
        raise JobError("A program's rows have no single answer for OpenAI's Batch format. Export them as JSON Lines.")
    if plan.task not in ENDPOINTS:
        raise JobError(f"OpenAI's Batch format has no answer for the task {plan.task}. Export the rows as JSON Lines.")
    prefix, run = plan.added.prefix, manifest.plan.removeprefix("plan-")
    created = int(datetime.fromisoformat(manifest.created).timestamp())
    for record in selection.records():
        row = {name.removeprefix(prefix): record[name] for name in plan.added.names}
        name = f"{run}{row['row_index']:08x}"
        line = {
            "id": f"batch_req_{name}",
            "custom_id": record.get("custom_id", None if plan.is_batch else str(row["row_index"])),
        }
        error = row["error"] or (row["finish_reason"] == SKIPPED and {"kind": SKIPPED, "message": "A hook skipped it."})
        # OpenAI hands back an answer that max_tokens cut short, whatever structure it was to have.
        if error and not (error["kind"] == "bad_output" and _was_cut(row)):
            yield line | {"response": None, "error": {"code": error["kind"], "message": error["message"]}}
            continue
        samples, asked = row.get("samples") or [row], _request_body(record) if plan.is_batch else {}
        if plan.task == "embed":
            body = _embeddings(samples, asked.get("encoding_format") == "base64")
        elif plan.task == "score":
            body = {"id": f"score-{name}", "created": created} | _scores(
                samples, asked, is_rerank_url(record.get("url"))
            )
        elif plan.is_batch and is_responses_url(record.get("url")):
            body = _response(samples[0], asked, name, created)
        else:
            body = {"id": f"cmpl-{name}", "object": _OBJECTS[plan.task], "created": created}
            body |= _completions(samples, plan.task == "chat", name, asked.get("n") or 1 if asked else len(samples))
        body["model"] = manifest.work["model"]
        yield line | {"response": {"status_code": 200, "request_id": f"req_{name}", "body": body}, "error": None}


def _was_cut(row: dict[str, Any]) -> bool:
    return all(each["finish_reason"] == "length" for each in row.get("samples") or [row] if each["error"])


def _request_body(record: dict[str, Any]) -> dict[str, Any]:
    body = record.get("body")
    return body if isinstance(body, dict) else {}


def _embeddings(samples: list[dict[str, Any]], as_base64: bool) -> dict[str, Any]:
    vectors = [sample["embedding"] for sample in samples]
    if as_base64:
        vectors = [base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode() for vector in vectors]
    tokens = sum(sample["num_input_tokens"] or 0 for sample in samples)
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _scores(samples: list[dict[str, Any]], asked: dict[str, Any], is_rerank: bool) -> dict[str, Any]:
    """Return the body of vLLM's score or rerank answer."""
    tokens = sum(sample["num_input_tokens"] or 0 for sample in samples)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    if not is_rerank:
        data = [{"index": index, "object": "score", "score": sample["score"]} for index, sample in enumerate(samples)]
        return {"object": "list", "data": data, "usage": usage}
    results = [{"index": index, "relevance_score": sample["score"]} for index, sample in enumerate(samples)]
    for result, text in zip(
        results, documents_of(asked) if asked and asked.get("return_documents") is not False else (), strict=False
    ):
        result["document"] = {"text": text}
    results.sort(key=lambda result: -result["relevance_score"])
    return {"results": results[: asked.get("top_n") or None], "usage": usage}


def _completions(samples: list[dict[str, Any]], is_chat: bool, name: str, samples_a_prompt: int) -> dict[str, Any]:
    choices = [
        {"index": index, "finish_reason": sample["finish_reason"]}
        | (_chat(sample, f"{name}_{index}") if is_chat else _text(sample))
        for index, sample in enumerate(samples)
    ]
    read = sum(sample["num_input_tokens"] or 0 for sample in samples[:: len(samples) if is_chat else samples_a_prompt])
    written = sum(sample["num_generated_tokens"] or 0 for sample in samples)
    return {
        "choices": choices,
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _chat(sample: dict[str, Any], name: str) -> dict[str, Any]:
    message = {"role": "assistant", "content": sample["generated_text"], "refusal": None}
    if calls := sample.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {"id": f"call_{name}_{n}", "type": "function", "function": call} for n, call in enumerate(calls)
        ]
    if sample.get("reasoning"):
        message["reasoning"] = sample["reasoning"]
    content = _tokens(sample)
    return {"message": message, "logprobs": {"content": content, "refusal": None} if content else None}


def _response(sample: dict[str, Any], asked: dict[str, Any], name: str, created: int) -> dict[str, Any]:
    status = "incomplete" if sample["finish_reason"] in ("length", "repetition") else "completed"
    output: list[dict[str, Any]] = []
    if reasoning := sample.get("reasoning"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        output.append({"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": content})
    if sample["generated_text"] or not sample.get("tool_calls"):
        text = {"type": "output_text", "text": sample["generated_text"], "annotations": [], "logprobs": _tokens(sample)}
        output.append(
            {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status, "content": [text]}
        )
    for number, call in enumerate(sample.get("tool_calls") or ()):
        ids = {"id": f"fc_{name}_{number}", "call_id": f"call_{name}_{number}"}
        output.append({"type": "function_call", **ids, **call, "status": status})
    read, written = sample["num_input_tokens"] or 0, sample["num_generated_tokens"] or 0
    settings = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": created,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if sample["finish_reason"] == "length" else None,
        "output": output,
        **settings,
        **{key: asked[key] for key in _ECHOED if asked.get(key) is not None},
        "usage": {"input_tokens": read, "output_tokens": written, "total_tokens": read + written} | _UNCOUNTED,
    }


def _tokens(sample: dict[str, Any]) -> list[dict[str, Any]]:
    entries = sample.get("logprobs") or ()
    return [_token(each) | {"top_logprobs": [*map(_token, each["top_logprobs"])]} for each in entries]


def _token(entry: dict[str, Any]) -> dict[str, Any]:
    token = entry["token"] or ""
    return {"token": token, "logprob": entry["logprob"], "bytes": list(token.encode())}


def _text(sample: dict[str, Any]) -> dict[str, Any]:
    entries = sample.get("logprobs") or []
    logprobs = {
        "tokens": [entry["token"] or "" for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{other["token"]: other["logprob"] for other in entry["top_logprobs"]} for entry in entries],
    }
    return {"text": sample["generated_text"], "logprobs": logprobs if entries else None}
