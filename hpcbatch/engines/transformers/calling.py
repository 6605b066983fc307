"""Finds the tool calls in an answer, with transformers' own parser."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hpcbatch.engines.models.tool_calls import TOOL_FORMATS
from hpcbatch.spec.results import ToolCall


def find_calls(tool_format: str, text: str, tools: Sequence[Mapping[str, Any]]) -> tuple[str, list[ToolCall] | None]:
    """Return the rest of the text, and the calls. A call that is not well-formed stays text, as in vLLM."""
    from transformers.utils.chat_parsing import parse_response

    fields = {"tool_calls": TOOL_FORMATS[tool_format].transformers, "content": {"content": "text"}}
    try:
        message = parse_response(text, {"start_anchor_pattern": "^", "fields": fields}, prefix="", tools=list(tools))
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [ToolCall(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions]
    except (ValueError, LookupError, TypeError):
        return text, None
    return (message.get("content") or "", calls) if calls else (text, None)
