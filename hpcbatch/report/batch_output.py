"""A run's rows in the output format of OpenAI's Batch API."""

import base64
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np

from hpcbatch.spec.results import SKIPPED
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.results import Results

_OBJECTS = {"chat": "chat.completion", "complete": "text_completion"}


def batch_lines(folder: RunFolder, results: Results) -> Iterator[dict[str, Any]]:
    """Outside a batch, a row that has no custom_id goes by its index."""
    plan, manifest = folder.plan, folder.manifest
    prefix, run = plan.added.prefix, manifest.plan.removeprefix("plan-")
    created = int(datetime.fromisoformat(manifest.created).timestamp())
    for record in results.records():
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
    content = [
        _token(each) | {"top_logprobs": [*map(_token, each["top_logprobs"])]} for each in sample.get("logprobs") or ()
    ]
    return {"message": message, "logprobs": {"content": content, "refusal": None} if content else None}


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
