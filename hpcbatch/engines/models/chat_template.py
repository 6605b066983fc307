"""Applies a Jinja chat template to messages in the shape that vLLM gives them."""

import json
import re
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from hpcbatch.prompts.template_limits import StepBudget
from hpcbatch.spec.prompt import Messages, parts_of, text_of, with_parsed_arguments, with_text_arguments

_PROBE = "a probe of the template"
_MAX_STEPS = 2_000_000  # Gemma 4's template takes that many for 2,000 messages.
_budget: ContextVar[StepBudget] = ContextVar("budget")


@dataclass(frozen=True)
class _Traits:
    roles_with_parts: frozenset[str]  # whose content may be a list of parts
    takes_text: bool
    takes_parsed_arguments: bool
    knows_developer: bool


class TemplateRenderer:
    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self._template = template
        self._traits: dict[str, _Traits] = {}  # A model may have another template for tools.

    def render(self, messages: Messages, tools: list[dict[str, Any]], options: dict[str, Any]) -> str:
        template = self.tokenizer.get_chat_template(self._template, tools or None)
        if (traits := self._traits.get(template)) is None:
            traits = self._traits[template] = self._probe(template)
        if not traits.knows_developer and any(message["role"] == "developer" for message in messages):
            messages = _developer_as_system(messages)
        shaped = [_shape(message, traits) for message in messages]
        return self._apply(template, shaped, **({"tools": tools} if tools else {}) | options)

    def _apply(self, template: str, messages: Messages, **options: Any) -> str:
        from transformers.utils import chat_template_utils

        # transformers caches the compiled template, and passes no function to it as an option.
        transformers: Any = chat_template_utils
        transformers._compile_jinja_template(template).globals["range"] = _limited_range
        previous = _budget.set(StepBudget(_MAX_STEPS))
        try:
            return str(self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))
        finally:
            _budget.reset(previous)

    def _probe(self, template: str) -> _Traits:
        def shows(messages: Messages, garbled: str) -> bool:
            """A template prints a list or an object that it did not expect in Python's spelling."""
            try:
                text = self._apply(template, messages)
            except Exception:  # A chat template can raise anything.
                return False
            return _PROBE in text and not re.search(garbled, text)

        def shows_arguments(arguments: Any) -> bool:
            call = {"id": "call00000", "type": "function", "function": {"name": "probe", "arguments": arguments}}
            turns: Messages = [
                {"role": "user", "content": "?"},
                {"role": "assistant", "content": "", "tool_calls": [call]},
            ]
            return shows([*turns, {"role": "tool", "content": "!", "tool_call_id": "call00000"}], "{'key'")

        def shows_content(role: str, content: Any) -> bool:
            message, question = {"role": role, "content": content}, {"role": "user", "content": "?"}
            turns = {"system": [message, question], "assistant": [question, message, question]}.get(role, [message])
            return shows(turns, """['"]type['"]: ?['"]text""")

        arguments, parts = {"key": _PROBE}, [{"type": "text", "text": _PROBE}]
        roles = ("user", "system", "assistant") if shows_content("user", parts) else ()
        return _Traits(
            roles_with_parts=frozenset(role for role in roles if shows_content(role, parts)),
            takes_text=shows_content("user", _PROBE),
            takes_parsed_arguments=shows_arguments(arguments) or not shows_arguments(json.dumps(arguments)),
            knows_developer=bool(re.search(r"(['\"])developer\1", template)),
        )


def _limited_range(*arguments: int) -> Iterable[int]:
    return _budget.get(StepBudget(_MAX_STEPS)).range(*arguments)


def _developer_as_system(messages: Messages) -> Messages:
    """As in vLLM, they are joined with the system messages, at the start."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if instructions == messages[:1]:
        return [instructions[0] | {"role": "system"}, *others]
    return [{"role": "system", "content": "\n\n".join(filter(None, map(text_of, instructions)))}, *others]


def _shape(message: dict[str, Any], traits: _Traits) -> dict[str, Any]:
    parts = parts_of(message)
    has_media = any(part["type"] != "text" for part in parts)
    if has_media and not traits.roles_with_parts:
        raise ValueError("it cannot render images or audio; set chat_template to one that takes a list of parts")
    # As in vLLM, a template that can take parts gets them, except from a tool.
    role = "system" if message["role"] == "developer" else message["role"]
    needs_parts = has_media or role in traits.roles_with_parts or (traits.roles_with_parts and not traits.takes_text)
    shaped = with_both_reasoning_keys(message) | {"content": parts if needs_parts else text_of(message)}
    if calls := message.get("tool_calls"):
        # Most templates expect a call's arguments as an object, and some as JSON text.
        convert = with_parsed_arguments if traits.takes_parsed_arguments else with_text_arguments
        shaped["tool_calls"] = [convert(call) for call in calls]
    return shaped


def with_both_reasoning_keys(message: dict[str, Any]) -> dict[str, Any]:
    """Templates differ in which of the two they read."""
    reasoning = message.get("reasoning", message.get("reasoning_content"))
    return message if reasoning is None else message | {"reasoning": reasoning, "reasoning_content": reasoning}
