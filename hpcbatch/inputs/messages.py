"""Checks a row's messages, and takes their images out."""

import re
from typing import Any

from hpcbatch.inputs.images import sources_in
from hpcbatch.spec.prompt import Messages
from hpcbatch.spec.results import ProblemError

IMAGE_PART = {"type": "image"}
_IMAGE_TYPES = ("image_url", "image", "input_image")
_END_OF_IMAGE_TYPE = re.compile(rb'image(_url)?"')
_MARKER = "<image>"  # as in LLaVA's data sets


def read_messages(given: Any) -> tuple[Messages, list[str | bytes]]:
    """Returns the messages with a bare part in each image's place, and the sources that those parts named."""
    if not (isinstance(given, list) and given and all(map(_is_message, given))):
        raise ProblemError("bad_prompt", "expected text, or a list of messages that each have a role and content")
    sources: list[str | bytes] = []
    # Parquet gives each message the keys of all the others, as nulls.
    messages = [{key: value for key, value in message.items() if value is not None} for message in given]
    for message in messages:
        if isinstance(message.get("content"), list):
            message["content"] = [_read_part(part, sources) for part in message["content"]]
    return messages, sources


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content, calls = message.get("content"), message.get("tool_calls")
    return isinstance(content, str | list) or (content is None and isinstance(calls, list) and bool(calls))


def _read_part(part: Any, sources: list[str | bytes]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "input_text") and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind not in _IMAGE_TYPES:
        raise ProblemError("bad_prompt", f"a message's parts are of the type text or image_url, not {part!r:.100}")
    named = next(filter(None, (part.get(key) for key in ("image_url", "image", "url", "path"))), None)
    sources += sources_in(named)[:1]
    detail = named.get("detail") if isinstance(named, dict) else None
    return IMAGE_PART | {"detail": detail} if detail else IMAGE_PART


def has_images(messages: Any) -> bool:
    """Quick, and safe on anything."""
    contents = (
        (each.get("content") for each in messages if isinstance(each, dict)) if isinstance(messages, list) else ()
    )
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type") in _IMAGE_TYPES for part in parts)


def may_have_images(json_text: bytes) -> bool:
    return bool(_END_OF_IMAGE_TYPE.search(json_text))


def parts_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content", [])
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def texts_of(messages: Messages) -> list[str]:
    return [part["text"] for message in messages for part in parts_of(message) if part["type"] == "text"]


def place_images(messages: Messages, count: int) -> Messages:
    """Gives each image a part: one that is there, else at a marker in the text, else first in the user's turn."""
    places = sum(part["type"] == "image" for message in messages for part in parts_of(message))
    if places == count:
        return messages
    if places:
        raise ProblemError("bad_image", f"the messages have places for {places} image(s), and the row has {count}")
    if sum(text.count(_MARKER) for text in texts_of(messages)) == count:
        return [message | {"content": _split_at_markers(parts_of(message))} for message in messages]
    turn = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    first = messages[turn] | {"content": [*[IMAGE_PART] * count, *parts_of(messages[turn])]}
    return [*messages[:turn], first, *messages[turn + 1 :]]


def _split_at_markers(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    pieces = (piece for part in parts for piece in re.split(f"({_MARKER})\n?", part["text"]) if piece)
    return [IMAGE_PART if piece == _MARKER else {"type": "text", "text": piece} for piece in pieces]
