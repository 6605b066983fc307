"""Applies the model's chat template and tokenizer, once, ahead of the engine."""

import contextlib
import json
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hpcbatch.engines import truncation
from hpcbatch.engines.model import saved_template
from hpcbatch.errors import describe
from hpcbatch.spec.prompt import Messages, Prompt, Span
from hpcbatch.spec.results import Problem
from hpcbatch.spec.work import other_tokenizer

MAX_PROMPT_CHARACTERS = 8_000_000
_CHARACTERS_A_CALL = 1_000_000  # A token in the making takes about 100 bytes.


def load_tokenizer(model: str, args: Mapping[str, Any]) -> Any:
    from transformers import AutoTokenizer

    folder = other_tokenizer(args) or model
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=bool(args.get("trust_remote_code")))
    if isinstance(template := saved_template(Path(folder)), str) and not isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = template
    return tokenizer


class Encoder:
    def __init__(self, tokenizer: Any, chat_template: str | None = None, truncates: bool = False) -> None:
        self._tokenizer = tokenizer
        self._template = chat_template
        self._truncates = truncates
        self._takes = {form: self._shows(content) for form, content in _PROBES.items()}

    def _shows(self, content: Any) -> bool:
        """Templates differ in whether content is text or a list of parts, and many drop or garble the other."""
        try:
            text = self._apply([{"role": "user", "content": content}])
        except Exception:  # A chat template can raise anything.
            return False
        return _PROBE in text and "'type'" not in text

    def _apply(self, messages: Messages, **options: Any) -> str:
        # Rows that end in the assistant's words ask for the rest of them, if the job says so.
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        return str(
            self._tokenizer.apply_chat_template(messages, chat_template=self._template, tokenize=False, **options)
        )

    def encode(self, prompts: list[Prompt]) -> list[Prompt | Problem]:
        results: list[Prompt | Problem] = []
        batch: list[tuple[int, Prompt, str, list[Span]]] = []
        size = 0
        for position, prompt in enumerate(prompts):
            rendered = None if prompt.token_ids is not None else self._render(prompt)
            results.append(rendered if isinstance(rendered, Problem) else prompt)
            if isinstance(rendered, tuple):
                batch.append((position, prompt, *rendered))
                size += len(rendered[0])
            if size >= _CHARACTERS_A_CALL or position == len(prompts) - 1:
                for is_raw in (False, True):
                    self._tokenize([item for item in batch if (item[1].messages is None) == is_raw], is_raw, results)
                batch, size = [], 0
        return results

    def _tokenize(
        self, batch: list[tuple[int, Prompt, str, list[Span]]], is_raw: bool, results: list[Prompt | Problem]
    ) -> None:
        if not batch:
            return
        # A chat template has put in the special tokens: adding them again would double the BOS.
        encoded = self._tokenizer(
            [text for _, _, text, _ in batch],
            add_special_tokens=is_raw,
            return_offsets_mapping=self._truncates and self._tokenizer.is_fast,
            return_attention_mask=False,
            verbose=False,
        )
        for index, (position, prompt, _, spans) in enumerate(batch):
            tokens = array("i", encoded["input_ids"][index])
            spans = (
                truncation.token_spans(spans, encoded["offset_mapping"][index]) if "offset_mapping" in encoded else []
            )
            done = replace(prompt, messages=None, text=None, row_texts=[], token_ids=tokens, spans=spans)
            results[position] = done if tokens else Problem("bad_prompt", "the prompt is empty")

    def _render(self, prompt: Prompt) -> tuple[str, list[Span]] | Problem:
        """The text, and the parts of it that truncation may shorten."""
        try:
            text = prompt.text or "" if prompt.messages is None else self._chat(prompt, prompt.messages)
            text.encode()
        except Exception as error:  # A chat template can raise anything, on purpose too.
            return Problem("bad_prompt", f"the chat template cannot take these messages: {describe(error)}")
        spans = truncation.find_spans(text, prompt.row_texts) if self._truncates else []
        if len(text) <= MAX_PROMPT_CHARACTERS:
            return text, spans
        if (parts := truncation.keep(len(text), spans, MAX_PROMPT_CHARACTERS)) is None:
            return Problem(
                "too_long", f"the prompt has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}"
            )
        prompt.truncated = True
        kept = [text[start : part[1]] for (start, _), part in zip(spans, parts, strict=False)]
        text = "".join(text[start:end] for start, end in parts)
        return text, truncation.find_spans(text, kept)

    def _chat(self, prompt: Prompt, messages: Messages) -> str:
        if prompt.images and not self._takes["parts"]:
            raise ValueError("it has no place for images; set chat_template to one that takes a list of parts")
        shaped = [self._shape(message) for message in messages]
        return self._apply(shaped, **({"tools": prompt.tools} if prompt.tools else {}) | prompt.template_kwargs)

    def _shape(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content", "")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        needs_parts = any(part["type"] != "text" for part in parts) or (
            self._takes["parts"] and not self._takes["text"]
        )
        shaped = message | {"content": parts if needs_parts else "\n".join(part["text"] for part in parts)}
        if calls := message.get("tool_calls"):
            shaped["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        return shaped


_PROBE = "a probe of the template"
_PROBES = {"text": _PROBE, "parts": [{"type": "text", "text": _PROBE}]}


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format has JSON text there, and chat templates expect an object."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call
