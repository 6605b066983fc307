"""Applies the model's chat template and tokenizer, once, ahead of the engine."""

import json
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcbatch.errors import describe
from hpcbatch.spec.results import Problem


def load_tokenizer(model: str, args: Mapping[str, Any]) -> Any:
    from transformers import AutoTokenizer

    folder = args.get("tokenizer") or model
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=bool(args.get("trust_remote_code")))
    processor_template = Path(folder, "chat_template.json")
    if tokenizer.chat_template is None and processor_template.exists():
        tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
    return tokenizer


def encode_chats(tokenizer: Any, chats: list[list[dict[str, Any]] | Problem]) -> list["array[int] | Problem"]:
    texts = [chat if isinstance(chat, Problem) else _apply_template(tokenizer, chat) for chat in chats]
    batch = [text for text in texts if isinstance(text, str)]
    # The template has put in the special tokens: adding them again would double the BOS.
    encoded = iter(tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"] if batch else [])
    return [text if isinstance(text, Problem) else array("i", next(encoded)) for text in texts]


def _apply_template(tokenizer: Any, chat: list[dict[str, Any]]) -> str | Problem:
    try:
        messages = [message | {"content": _text_of(message.get("content", ""))} for message in chat]
        text: str = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        text.encode()
    except Exception as error:  # A chat template can raise anything, on purpose too.
        return Problem("bad_prompt", f"the chat template cannot take these messages: {describe(error)}")
    return text


def _text_of(content: str | list[Any]) -> str:
    if isinstance(content, str):
        return content
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in content)
