"""Finds messages that a chat template leaves out of the prompt, as many do with a role that they do not know.

Looking for a message's own text would be unsure: templates trim and escape it, and a short text is found by chance.
So each shape of conversation is rendered once with a unique marker in place of every text and every tool call.
"""

import functools
from collections.abc import Callable
from typing import Any

from hpcbatch.spec.prompt import Messages, parts_of

_SHAPES_TO_REMEMBER = 4096
Render = Callable[[Messages], str]


class MessageGuard:
    def __init__(self) -> None:
        self._results: dict[Any, str | None] = {}

    def dropped(self, messages: Messages, render: Render, settings: object) -> str | None:
        """Describe what does not reach the prompt, if anything. `settings` stands for all else that `render` uses."""
        key = settings, *map(_shape, messages)
        if key not in self._results:
            if len(self._results) >= _SHAPES_TO_REMEMBER:
                self._results.clear()
            try:
                self._results[key] = _first_dropped([_marked(*each) for each in enumerate(messages)], render)
            except Exception:  # This template reads the texts, and rejects the markers.
                return _first_dropped(messages, render)
        return self._results[key]


def _shape(message: dict[str, Any]) -> tuple[Any, ...]:
    parts = tuple(_has_text(part) or part["type"] for part in parts_of(message))
    return message["role"], parts, len(message.get("tool_calls", ())), tuple(message)


def _has_text(part: dict[str, Any]) -> bool:
    return bool(part.get("text")) and not part["text"].isspace()


def _marked(number: int, message: dict[str, Any]) -> dict[str, Any]:
    parts = [
        part | {"text": f"hbtext{number}x{position}x"} if _has_text(part) else part
        for position, part in enumerate(parts_of(message))
    ]
    marked = message | {"content": parts[0]["text"] if isinstance(message.get("content"), str) else parts}
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": f"hbcall{number}x{position}x"}}
            for position, call in enumerate(calls)
        ]
    return marked


def _first_dropped(messages: Messages, render: Render) -> str | None:
    @functools.cache
    def prompt_of_first(count: int) -> str:
        return render(messages[:count])

    for number, message in enumerate(messages):
        which, prompt = f"message {number + 1} (role '{message['role']}')", prompt_of_first(len(messages))
        if any(call["function"]["name"] not in prompt for call in message.get("tool_calls", ())):
            return f"a tool call of {which}"
        if "tool_calls" in message:
            # Text beside a call may be reasoning, which a template shows only until the turn is over.
            ends = (later for later in range(number + 1, len(messages)) if messages[later]["role"] != "tool")
            end = next(ends, len(messages))
        else:
            end = len(messages)
        for text in (part["text"].strip() for part in parts_of(message) if _has_text(part)):
            if text not in prompt and text not in prompt_of_first(end):
                return f"the text of {which}"
    return None
