"""Applies the model's chat template and tokenizer, once, ahead of the engine."""

import functools
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from hpcbatch.engines.models import truncation
from hpcbatch.engines.models.chat_template import TemplateRenderer
from hpcbatch.engines.models.message_guard import MessageGuard
from hpcbatch.engines.models.reasoning import REASONING_FORMATS, ReasoningFormat
from hpcbatch.engines.models.resolve import is_rendered_by_vllm, reasoning_format
from hpcbatch.engines.models.tokenizer_files import load_tokenizer, lower_case
from hpcbatch.engines.vllm.renderer import VllmRenderer
from hpcbatch.errors import describe
from hpcbatch.spec.job import Job
from hpcbatch.spec.prompt import Messages, Prompt, Span, Thinking, text_of
from hpcbatch.spec.results import Problem, ProblemError
from hpcbatch.spec.work import Model, TextSettings, numeric_args

MAX_PROMPT_CHARACTERS = 8_000_000
_CHARACTERS_PER_CALL = 1_000_000  # The tokenizer needs about 100 bytes for each token.
_Pending = tuple[int, Prompt, str, list[Span]]  # a position, its prompt, its text, and the row's own parts of that


class Renderer(Protocol):
    tokenizer: Any

    def render(self, messages: Messages, tools: list[dict[str, Any]], options: dict[str, Any]) -> str | list[int]:
        """Return the prompt, as text or as token ids. `options` are the template's arguments."""


def make_encoder(job: Job, pinned: Model) -> "Encoder":
    model, reasoning = pinned.location, pinned.reasoning_format
    renderer: Renderer
    if is_rendered_by_vllm(job, model):
        renderer = VllmRenderer(model, numeric_args(job))
    else:
        renderer = TemplateRenderer(load_tokenizer(model, job.engine.args), job.chat_template)
    name = None if job.reasoning_parser == "none" else reasoning or reasoning_format(job, Path(model))
    return Encoder(renderer, job.on_overflow == "truncate", REASONING_FORMATS.get(name or ""), pinned.text)


class Encoder:
    def __init__(
        self,
        renderer: Renderer,
        truncates: bool = False,
        reasoning: ReasoningFormat | None = None,
        text: TextSettings | None = None,
    ) -> None:
        self.tokenizer = renderer.tokenizer
        self._renderer = renderer
        self._guard = MessageGuard()
        self._truncates = truncates
        self._reasoning, self._prefix = reasoning, text.prefix if text else ""
        first = self.tokenizer.bos_token_id
        first = getattr(self.tokenizer, "cls_token_id", None) if first is None else first
        self._two_bos = [first, first] if text else None  # A run that began before format 3 keeps both.
        if text and text.lower_case:
            lower_case(self.tokenizer)
        self._thinking: dict[str, Thinking] = {}  # by the chat template's arguments

    def encode(self, prompts: list[Prompt]) -> list[Prompt | Problem]:
        results: list[Prompt | Problem] = list(prompts)
        batch: list[_Pending] = []
        pairs: list[Any] = []
        size = 0
        for position, prompt in enumerate(prompts):
            is_audio_alone = prompt.attachments and prompt.text is None and prompt.messages is None
            if prompt.token_ids is not None or is_audio_alone:
                continue
            try:
                if prompt.document is not None:
                    pairs.append(
                        (
                            position,
                            prompt,
                            self._within_limit(prompt, self._prefix + (prompt.text or "")),
                            self._within_limit(prompt, prompt.document),
                        )
                    )
                    continue
                rendered = (
                    self._prefix + (prompt.text or "")
                    if prompt.messages is None
                    else self._chat(prompt, prompt.messages)
                )
                prompt.thinking = self._thinking_of(prompt)
                if isinstance(rendered, str):
                    batch.append((position, prompt, *self._within_limit(prompt, rendered)))
                    size += len(batch[-1][2])
                else:
                    results[position] = self._tokenized(prompt, rendered, self._spans_among(rendered, prompt))
            except ProblemError as error:
                results[position] = error.problem
            if size >= _CHARACTERS_PER_CALL:
                self._tokenize(batch, results)
                batch, size = [], 0
        self._tokenize(batch, results)
        for position, *pair in pairs:
            results[position] = self._pair(*pair)
        return results

    def _pair(self, prompt: Prompt, first: tuple[str, list[Span]], second: tuple[str, list[Span]]) -> Prompt | Problem:
        """Each side is a text, and the parts of it that truncation may shorten."""
        options = {"return_offsets_mapping": self._truncates, "return_attention_mask": False, "verbose": False}
        encoded = self.tokenizer([first[0]], [second[0]], add_special_tokens=prompt.add_special_tokens, **options)
        spans = []
        for side, (_, parts) in enumerate((first, second) if self._truncates else ()):
            owned = zip(encoded["offset_mapping"][0], encoded.sequence_ids(0), strict=True)
            spans += truncation.token_spans(parts, [offset if owner == side else (0, 0) for offset, owner in owned])
        [types] = encoded.get("token_type_ids", [()])
        return self._tokenized(replace(prompt, document=None), encoded["input_ids"][0], spans, types)

    def _tokenize(self, pending: list[_Pending], results: list[Prompt | Problem]) -> None:
        options = {}
        if hasattr(self.tokenizer, "backend_tokenizer"):  # Mistral's own tokenizer takes none of these.
            options = {"return_offsets_mapping": self._truncates, "return_attention_mask": False, "verbose": False}
        for special in (False, True):
            # A chat template has put in the special tokens: adding them again would double the BOS.
            batch = [each for each in pending if (each[1].messages is None and each[1].add_special_tokens) == special]
            if not batch:
                continue
            encoded = self.tokenizer([text for _, _, text, _ in batch], add_special_tokens=special, **options)
            for index, (position, prompt, _, spans) in enumerate(batch):
                tokens = encoded["input_ids"][index]
                if "offset_mapping" in encoded:
                    spans = truncation.token_spans(spans, encoded["offset_mapping"][index])
                else:
                    spans = self._spans_among(tokens, prompt)
                types = encoded["token_type_ids"][index] if "token_type_ids" in encoded else ()
                results[position] = self._tokenized(prompt, tokens, spans, types)

    def _tokenized(
        self, prompt: Prompt, tokens: list[int], spans: list[Span], types: Sequence[int] = ()
    ) -> Prompt | Problem:
        if not tokens:
            return Problem("bad_prompt", "the prompt is empty")
        if tokens[:2] == self._two_bos:  # The text had one of its own.
            tokens, types, spans = tokens[1:], types[1:], [(max(1, start - 1), end - 1) for start, end in spans]
        ids, type_ids = array("i", tokens), array("i", types) if any(types) else None
        return replace(
            prompt, messages=None, text=None, row_texts=(), token_ids=ids, token_types=type_ids, spans=spans or ()
        )

    def _spans_among(self, tokens: list[int], prompt: Prompt) -> list[Span]:
        if not self._truncates:
            return []
        texts = (self.tokenizer.encode(text.strip(), add_special_tokens=False) for text in prompt.row_texts)
        return truncation.find_token_spans(tokens, texts)

    def _within_limit(self, prompt: Prompt, text: str) -> tuple[str, list[Span]]:
        """Return the text, and the parts of it that truncation may shorten."""
        spans = truncation.find_spans(text, prompt.row_texts) if self._truncates else []
        if len(text) <= MAX_PROMPT_CHARACTERS:
            return text, spans
        if (parts := truncation.keep(len(text), spans, MAX_PROMPT_CHARACTERS)) is None:
            raise ProblemError(
                "too_long", f"the prompt has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}"
            )
        prompt.truncated = True
        kept = [text[start : part[1]] for (start, _), part in zip(spans, parts, strict=False)]
        text = "".join(text[start:end] for start, end in parts)
        return text, truncation.find_spans(text, kept)

    def _thinking_of(self, prompt: Prompt) -> Thinking:
        """The row's own text has no say, since it may quote the markers."""
        if not (self._reasoning and prompt.messages):
            return "no"
        if prompt.template_kwargs.get("continue_final_message"):
            return self._reasoning.inside(text_of(prompt.messages[-1]))
        if (key := repr(prompt.template_kwargs)) not in self._thinking:
            self._thinking[key] = self._reasoning.expects(functools.partial(self._question, prompt))
        return self._thinking[key]

    def thinking_switch(self, prompt: Prompt) -> str | None:
        return self._reasoning.switch(functools.partial(self._question, prompt)) if self._reasoning else None

    def _question(self, prompt: Prompt, more: dict[str, Any]) -> str:
        """Render a plain question with this prompt's arguments for the chat template, and more."""
        options = {"add_generation_prompt": True} | prompt.template_kwargs | more
        try:
            return self._as_text([{"role": "user", "content": "?"}], [], options)
        except Exception:  # A chat template can raise anything, as on an argument's value.
            return self._question(prompt, {}) if more else ""

    def _as_text(self, messages: Messages, tools: list[dict[str, Any]], options: dict[str, Any]) -> str:
        rendered = self._renderer.render(messages, tools, options)
        return (
            rendered if isinstance(rendered, str) else str(self.tokenizer.decode(rendered, skip_special_tokens=False))
        )

    def _chat(self, prompt: Prompt, messages: Messages) -> str | list[int]:
        options = {"add_generation_prompt": not prompt.template_kwargs.get("continue_final_message")}
        options |= prompt.template_kwargs
        as_text = functools.partial(self._as_text, tools=prompt.tools, options=options)
        try:
            rendered = self._renderer.render(messages, prompt.tools, options)
            if isinstance(rendered, str):
                rendered.encode()  # Half of a surrogate pair would fail the whole batch in the tokenizer.
            dropped = self._guard.dropped(messages, as_text, (bool(prompt.tools), repr(options)))
        except Exception as error:  # A chat template can raise anything, on purpose too.
            raise ProblemError(
                "bad_prompt", f"the chat template cannot take these messages: {describe(error)}"
            ) from None
        if dropped:
            raise ProblemError(
                "bad_prompt",
                f"the chat template leaves out {dropped}. Set a chat_template that shows it, or change the message, "
                "for example in a preprocess hook",
            )
        return rendered
