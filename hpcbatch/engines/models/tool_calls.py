"""How each family of models writes a tool call, and which parser of each engine reads that."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpcbatch.spec.results import ToolCall


@dataclass(frozen=True)
class ToolFormat:
    sign: str  # a regular expression for the chat template, or for the architecture of a model that has none
    vllm: str | None
    sglang: str | None
    transformers: Mapping[str, Any] | None = None  # the field tool_calls of one of its response templates
    pattern: str | None = None  # matches a call's `name` and `arguments`, and replaces the engine's parser

    def find(self, text: str) -> tuple[str, list[ToolCall] | None]:
        """Return the rest of the text, and the calls. A call that is not well-formed stays text."""
        calls = [ToolCall(each["name"], each["arguments"]) for each in re.finditer(str(self.pattern), text)]
        try:
            for call in calls:
                json.loads(call.arguments)
        except ValueError:
            return text, None
        return re.sub(str(self.pattern), "", text), calls or None


def _call(start: str, end: str, content: str = "json", **arguments: Any) -> dict[str, Any]:
    """`start` has the group `name`, unless the content is a JSON object with the name and the arguments."""
    function = {"name": "{name}", "arguments": "{content}"} if "?P<name>" in start else "{content}"
    return {
        "open_pattern": start,
        "close_pattern": end,
        "repeats": True,
        "content": content,
        "content_args": arguments,
        "transform": {"type": "function", "function": function},
    }


_GLM = _call(
    r"<tool_call>(?P<name>[^\s<]+)",
    "</tool_call>",
    "xml-inline",
    tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)
_QWEN_CODER = _call(
    r"<tool_call>\s*<function=(?P<name>[^>]+)>",
    "</tool_call>",
    "xml-inline",
    tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
)
_GEMMA = _call(
    r"<\|tool_call>call:(?P<name>[^{]+)", r"<tool_call\|>", string_delims=[['<|"|>', '<|"|>']], unquoted_keys=True
)
_MISTRAL = _call(r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z")
_LLAMA = _call(r'(?:<\|python_tag\|>)?\{"name": "(?P<name>[^"]+)", "parameters": ', r"\}\s*\Z")
# vLLM's parser for it downloads a vocabulary, which a node may be unable to do.
_HARMONY = (
    r"(?s)(?:<\|end\|><\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+)"
    r".*?<\|message\|>(?P<arguments>.*?)(?:<\|call\|>|\Z)"
)

# The first whose sign is found applies. Run folders store these names.
TOOL_FORMATS = {
    "harmony": ToolFormat(r"<\|channel\|>", None, None, pattern=_HARMONY),
    "muse": ToolFormat("<atem:function_calls>", "muse_glimmer", "muse"),
    "inkling": ToolFormat(r"<\|content_invoke_tool_json\|>|^Inkling", "inkling", "inkling"),
    "gemma4": ToolFormat(r"<\|tool_call>", "gemma4", "gemma4", _GEMMA),
    "deepseek_v41": ToolFormat(r"DSML[\s\S]* calls>|^DeepseekV41", "deepseek_v41", "deepseekv41"),
    "deepseek_v4": ToolFormat(r"DSML[\s\S]*tool_calls>|^DeepseekV4", "deepseek_v4", "deepseekv4"),
    "deepseek_v32": ToolFormat("DSML|^DeepseekV32", "deepseek_v32", "deepseekv32"),
    "deepseek_v3": ToolFormat(r"tool▁sep[\s\S]{0,100}```json", "deepseek_v3", "deepseekv3"),
    "deepseek_v31": ToolFormat("tool▁sep", "deepseek_v31", "deepseekv31"),
    "qwen4": ToolFormat("^Qwen4Moe", "qwen4", None),
    "kimi_k2": ToolFormat(r"<\|tool_calls_section_begin\|>", "kimi_k2", "kimi_k2"),
    "minimax_m2": ToolFormat("<minimax:tool_call>", "minimax_m2", "minimax-m2"),
    "seed_oss": ToolFormat("<seed:tool_call>", "seed_oss", None),
    "laguna": ToolFormat(
        r"</assistant>[\s\S]*<arg_key>|<arg_key>[\s\S]*</assistant>", "poolside_v1", "poolside_v1", _GLM
    ),
    "glm45": ToolFormat(r"<tool_call>\{function-name\}\n", "glm45", "glm", _GLM),
    "glm47": ToolFormat("<arg_key>", "glm47", "glm47", _GLM),
    "qwen3_coder": ToolFormat("<function=", "qwen3_coder", "qwen3_coder", _QWEN_CODER),
    "lfm2": ToolFormat(r"<\|tool_call_start\|>", "lfm2", "lfm2"),
    "olmo3": ToolFormat("<function_calls>", "olmo3", None),
    "mistral": ToolFormat(r"\[TOOL_CALLS\][\s\S]*\[ARGS\]", "mistral", "mistral", _MISTRAL),
    "mistral_json": ToolFormat(r"\[TOOL_CALLS\]|^Mi[sx]tral", "mistral", "mistral"),
    "hermes": ToolFormat("<tool_call>", "hermes", "hermes", _call("<tool_call>", "</tool_call>")),
    "llama4": ToolFormat(r"<\|python_start\|>", "llama4_pythonic", "pythonic"),
    "llama3": ToolFormat(r'"parameters": [\s\S]*ipython', "llama3_json", "llama3", _LLAMA),
}
