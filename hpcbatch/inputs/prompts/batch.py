"""Lines of OpenAI's Batch format, turned into the columns that any row may have."""

from typing import Any

from hpcbatch.errors import suggest
from hpcbatch.inputs.prompts.responses import as_chat_body
from hpcbatch.spec.job import ENDPOINTS, Task, is_rerank_url, is_responses_url
from hpcbatch.spec.results import ProblemError
from hpcbatch.spec.sampling import Sampling

# These do not change an answer. `model` is the job's, and `encoding_format` is for the export.
_WITHOUT_EFFECT = frozenset(
    {"model", "user", "metadata", "store", "service_tier", "stream", "stream_options", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_retention", "prediction", "encoding_format"}
    | {"cache_salt", "priority", "request_id", "guided_decoding_backend"}
)
_DEFAULTS = {"echo": False, "suffix": "", "best_of": 1, "modalities": ["text"], "use_beam_search": False}
_DEFAULTS |= {"length_penalty": 1, "spaces_between_special_tokens": True, "add_special_tokens": False}
_PASSED_ON = ("messages", "tools", "tool_choice", "parallel_tool_calls", "dimensions")
_TEMPLATE_KWARGS = ("reasoning_effort", "verbosity", "continue_final_message", "add_generation_prompt", "documents")
# Older and other names, from OpenAI's API and vLLM's.
_RENAMED = {"functions": "tools", "max_completion_tokens": "max_tokens"}
_RENAMED |= {"guided_json": "json_schema", "guided_choice": "choice", "guided_regex": "regex"}
_QUERY_KEYS, _DOCUMENT_KEYS = ("query", "queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")
_PROMPT_KEYS: dict[Task, str] = {"chat": "messages", "complete": "prompt", "embed": "input"}


def task_of(line: dict[str, Any]) -> Task | None:
    url, body = line.get("url"), line.get("body")
    if is_responses_url(url):
        return "chat"
    if is_rerank_url(url):
        return "score"
    if url is None and isinstance(body, dict):
        return next((task for task, key in _PROMPT_KEYS.items() if body.get(key) is not None), None)
    return next((task for task, path in ENDPOINTS.items() if str(url).rstrip("/").endswith(path)), None)


def unpack(line: dict[str, Any], task: Task) -> list[dict[str, Any]]:
    if not isinstance(line.get("body"), dict):
        raise ProblemError("missing_column", "the line has no 'body' object")
    if task_of(line) != task:
        raise ProblemError("bad_prompt", f"the url is {line.get('url')!r}, and this batch is for /v1{ENDPOINTS[task]}")
    body = {key: value for key, value in line["body"].items() if value is not None and key not in _WITHOUT_EFFECT}
    if task == "score":
        return _pairs(body)
    if is_responses_url(line.get("url")):
        body = as_chat_body(body)
    body |= {_RENAMED[key]: body.pop(key) for key in body.keys() & _RENAMED.keys()}
    if choice := body.pop("function_call", None):
        body["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
    passed_on = _PASSED_ON if task == "chat" else (*_PASSED_ON, "add_special_tokens")
    row = {key: body.pop(key) for key in passed_on if key in body}
    prompts = [None] if task == "chat" else _prompts(body.pop(_PROMPT_KEYS[task], None))
    template_kwargs = body.pop("chat_template_kwargs", {})
    if isinstance(template_kwargs, dict):
        template_kwargs = template_kwargs | {key: body.pop(key) for key in _TEMPLATE_KWARGS if key in body}
    row |= {"chat_template_kwargs": template_kwargs, "sampling_params": _sampling(body, task)}
    return [row | {"prompt_token_ids" if isinstance(prompt, list) else "prompt": prompt} for prompt in prompts]


def _pairs(body: dict[str, Any]) -> list[dict[str, Any]]:
    """One query goes with each document. Several go with as many documents, one by one."""
    sides: list[Any] = [
        next((body.pop(key) for key in keys if key in body), None) for keys in (_QUERY_KEYS, _DOCUMENT_KEYS)
    ]
    queries, documents = ([side] if isinstance(side, str) else side for side in sides)
    for key in body.keys() - {"top_n", "return_documents"}:  # Those two are for the export.
        raise ProblemError("bad_prompt", f"the parameter '{key}' cannot be honoured")
    if not all(
        isinstance(side, list) and side and all(isinstance(text, str) for text in side) for side in (queries, documents)
    ):
        raise ProblemError("bad_prompt", "the body needs a query and documents, each a text or a list of texts")
    if len(queries) not in (1, len(documents)):
        raise ProblemError("bad_prompt", f"the body has {len(queries)} queries for {len(documents)} documents")
    return [{"prompt": queries[n % len(queries)], "document": text} for n, text in enumerate(documents)]


def documents_of(body: dict[str, Any]) -> list[str]:
    return [
        pair["document"]
        for pair in _pairs({key: body[key] for key in (*_QUERY_KEYS, *_DOCUMENT_KEYS) if body.get(key)})
    ]


def _prompts(given: Any) -> list[Any]:
    is_several = isinstance(given, list) and given and all(isinstance(each, str | list) for each in given)
    return list(given) if is_several else [given]


def _sampling(body: dict[str, Any], task: Task) -> dict[str, Any]:
    body = {key: value for key, value in body.items() if key not in _DEFAULTS or value != _DEFAULTS[key]}
    if (alternatives := body.pop("top_logprobs", None)) and body.get("logprobs"):
        body["logprobs"] = alternatives
    body |= _constraint(body.pop("response_format", {"type": "text"}))
    if isinstance(own := body.pop("structured_outputs", {}), dict):  # vLLM's spelling
        body |= {"json_schema" if key == "json" else key: value for key, value in own.items()}
    known = [] if task == "embed" else list(Sampling.model_fields)
    for key in body.keys() - known:
        raise ProblemError("bad_prompt", f"the parameter '{key}' cannot be honoured. {suggest(key, known)}")
    return body


def _constraint(response_format: Any) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise ProblemError("bad_prompt", "response_format is of the type text, json_object, or json_schema with a schema")
