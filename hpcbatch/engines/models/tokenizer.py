"""Applies the model's chat template and tokenizer, once, ahead of the engine."""

from array import array
from typing import Any, Protocol

from msgspec.structs import replace

from hpcbatch.engines.models import truncation
from hpcbatch.engines.models.chat_template import TemplateRenderer
from hpcbatch.engines.models.message_guard import MessageGuard
from hpcbatch.engines.models.resolve import is_rendered_by_vllm
from hpcbatch.engines.models.tokenizer_files import load_tokenizer
from hpcbatch.engines.vllm.renderer import VllmRenderer
from hpcbatch.errors import describe
from hpcbatch.spec.job import Job
from hpcbatch.spec.prompt import Messages, Prompt, Span
from hpcbatch.spec.results import Problem, ProblemError
from hpcbatch.spec.work import numeric_args

MAX_PROMPT_CHARACTERS = 8_000_000
_CHARACTERS_A_CALL = 1_000_000  # The tokenizer needs about 100 bytes for each token.
_Pending = tuple[int, Prompt, str, list[Span]]  # a position, its prompt, its text, and the row's own parts of that


class Renderer(Protocol):
    tokenizer: Any

    def render(self, messages: Messages, tools: list[dict[str, Any]], options: dict[str, Any]) -> str | list[int]:
        """Return the prompt, as text or as token ids. `options` are the template's arguments."""


def make_encoder(job: Job, model: str) -> "Encoder":
    """`model` is its folder."""
    renderer: Renderer
    if is_rendered_by_vllm(job, model):
        renderer = VllmRenderer(model, numeric_args(job))
    else:
        renderer = TemplateRenderer(load_tokenizer(model, job.engine.args), job.chat_template)
    return Encoder(renderer, truncates=job.on_overflow == "truncate")


class Encoder:
    def __init__(self, renderer: Renderer, truncates: bool = False) -> None:
        self.tokenizer = renderer.tokenizer
        self._renderer = renderer
        self._guard = MessageGuard()
        self._truncates = truncates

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
                            *(self._within_limit(prompt, text) for text in (prompt.text or "", prompt.document)),
                        )
                    )
                    continue
                rendered = prompt.text or "" if prompt.messages is None else self._chat(prompt, prompt.messages)
                if isinstance(rendered, str):
                    batch.append((position, prompt, *self._within_limit(prompt, rendered)))
                    size += len(batch[-1][2])
                else:
                    results[position] = _tokenized(prompt, rendered, self._spans_among(rendered, prompt))
            except ProblemError as error:
                results[position] = error.problem
            if size >= _CHARACTERS_A_CALL:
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
        prompt = replace(prompt, document=None, token_types=array("i", types) if any(types) else None)
        return _tokenized(prompt, encoded["input_ids"][0], spans)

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
                results[position] = _tokenized(prompt, tokens, spans)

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

    def _chat(self, prompt: Prompt, messages: Messages) -> str | list[int]:
        options = {"add_generation_prompt": not prompt.template_kwargs.get("continue_final_message")}
        options |= prompt.template_kwargs

        def as_text(turns: Messages) -> str:
            rendered = self._renderer.render(turns, prompt.tools, options)
            return rendered if isinstance(rendered, str) else str(self.tokenizer.decode(rendered))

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


def _tokenized(prompt: Prompt, tokens: list[int], spans: list[Span]) -> Prompt | Problem:
    if not tokens:
        return Problem("bad_prompt", "the prompt is empty")
    return replace(prompt, messages=None, text=None, row_texts=(), token_ids=array("i", tokens), spans=spans or ())
