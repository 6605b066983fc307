"""Lines of OpenAI's Batch format, turned into the columns that any row may have."""

from typing import Any

from hpcbatch.errors import suggest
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


def has_url(line: dict[str, Any], ending: str) -> bool:
    return str(line.get("url")).rstrip("/").endswith(ending)


def body_of(line: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in line["body"].items() if value is not None and key not in _WITHOUT_EFFECT}


def as_fields(body: dict[str, Any], takes_sampling: bool = True) -> dict[str, Any]:
    """Refuses a parameter that cannot be honoured."""
    body = {_RENAMED.get(key, key): body[key] for key in sorted(body, key=_RENAMED.__contains__)}
    if choice := body.pop("function_call", None):
        body["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
    fields = {key: body.pop(key) for key in _PASSED_ON if key in body}
    template_kwargs = body.pop("chat_template_kwargs", {})
    if isinstance(template_kwargs, dict):
        template_kwargs = template_kwargs | {key: body.pop(key) for key in _TEMPLATE_KWARGS if key in body}
    return fields | {"chat_template_kwargs": template_kwargs, "sampling_params": _sampling(body, takes_sampling)}


def text_requests(body: dict[str, Any], key: str, takes_sampling: bool = True) -> list[dict[str, Any]]:
    """`key` holds a text or its token ids, or a list of those."""
    given, own = body.pop(key, None), {name: body.pop(name) for name in body.keys() & {"add_special_tokens"}}
    fields = as_fields(body, takes_sampling) | own
    is_several = isinstance(given, list) and given and all(isinstance(each, str | list) for each in given)
    prompts = given if is_several else [given]
    return [fields | {"prompt_token_ids" if isinstance(prompt, list) else "prompt": prompt} for prompt in prompts]


def _sampling(body: dict[str, Any], takes_sampling: bool) -> dict[str, Any]:
    body = {key: value for key, value in body.items() if key not in _DEFAULTS or value != _DEFAULTS[key]}
    if (alternatives := body.pop("top_logprobs", None)) and body.get("logprobs"):
        body["logprobs"] = alternatives
    body |= _constraint(body.pop("response_format", {"type": "text"}))
    if isinstance(own := body.pop("structured_outputs", {}), dict):  # vLLM's spelling
        body |= {"json_schema" if key == "json" else key: value for key, value in own.items()}
    known = list(Sampling.model_fields) if takes_sampling else []
    if key := min(body.keys() - known, default=None):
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
