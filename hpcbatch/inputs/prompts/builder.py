"""Turns a row into the prompts of its samples."""

import re
from array import array
from typing import Any

from msgspec.structs import replace

from hpcbatch.inputs.convert import is_encodable
from hpcbatch.inputs.prompts import batch, images
from hpcbatch.inputs.prompts.choices import prompts_for_choices
from hpcbatch.inputs.prompts.messages import CONVERSATION_COLUMNS, as_turns, place_images, read_messages, texts_of
from hpcbatch.inputs.prompts.overrides import PER_RUN_SETTINGS, row_sampling, structured, without_nulls
from hpcbatch.inputs.prompts.templates import Template, look_up, plain_name
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.prompt import Image, Messages, Prompt
from hpcbatch.spec.results import ErrorKind, ProblemError
from hpcbatch.spec.sampling import as_tool_choice, as_tools

USUAL_IMAGE_COLUMNS = ("image", "images")
_SETTINGS = (*PER_RUN_SETTINGS, "tools", "tool_choice")


class PromptBuilder:
    def __init__(self, job: Job, plan: Plan) -> None:
        self._job = job
        self._plan = plan
        self._template = None if job.prompt is None else Template("prompt", job.prompt)
        self._system = None if job.system is None else Template("system", job.system)
        self._document = None if job.document is None else Template("document", job.document)
        self._own_roles = set(re.findall(r"""['"](\w+)['"]""", job.chat_template or ""))
        # A program puts its images into its messages itself.
        self._adds_images = bool(plan.image_columns or job.preprocess) and not job.program
        self._needs_images = self._adds_images and bool(plan.image_columns and (self._template or job.image_column))

    def prompts(self, row: dict[str, Any]) -> list[Prompt]:
        prompts, task = [], self._plan.task
        for fields in batch.unpack(row, task) if self._plan.is_batch else [row]:
            settings = {name: value for key, value in fields.items() if (name := plain_name(key)) in _SETTINGS}
            prompt = Prompt(sampling=row_sampling(settings.pop("sampling_params", None)))
            prompt.add_special_tokens = self._job.add_special_tokens
            if self._plan.is_batch:
                _apply_batch_fields(prompt, fields)
            content, prompt.row_texts = self._template.render(row) if self._template else self._own_content(fields)
            if isinstance(content, array):
                prompt.token_ids, prompt.spans = content, [(0, len(content))]
            elif task == "chat" or isinstance(content, list):
                self._fill_chat(prompt, content, row, settings)
            else:
                prompt.text = content
            if task in ("classify", "score"):
                self._fill_for_a_head(prompt, fields)
            is_simple = isinstance(content, str) and not self._system
            if not is_encodable(content if is_simple else "".join(texts_of(prompt.messages or []))):
                raise ProblemError("bad_prompt", "the text holds half of a Unicode surrogate pair")
            if task == "loglikelihood":
                return prompts_for_choices(self._job, replace(prompt, sampling={}), row)
            prompts += [prompt] * prompt.sampling.get("n", self._job.sampling.n)
        return prompts

    def _fill_for_a_head(self, prompt: Prompt, row: dict[str, Any]) -> None:
        prompt.sampling = {}  # The row's may be meant for another job.
        if prompt.messages is not None:  # A reward model reads a finished conversation.
            prompt.template_kwargs = {"add_generation_prompt": False} | prompt.template_kwargs
        elif self._system or self._job.chat_template or self._job.chat_template_kwargs:
            raise ProblemError("bad_prompt", "the job has settings for messages, and the row's prompt is plain text")
        if self._document:
            prompt.document, printed = self._document.render(row)
            prompt.row_texts = [*prompt.row_texts, *printed]
        elif self._plan.task == "score":
            if not isinstance(document := look_up(row, "document"), str):
                kind: ErrorKind = "missing_column" if document is None else "bad_prompt"
                raise ProblemError(kind, f"'document' should be text, not {document!r:.80}")
            prompt.document, prompt.row_texts = document, [*prompt.row_texts, document]
        if prompt.document is not None and not (prompt.text is not None and is_encodable(prompt.document)):
            raise ProblemError("bad_prompt", "the prompt and the document of a pair must both be plain Unicode text")

    def for_call(
        self, messages: Messages | None, text: str | list[int] | None, settings: dict[str, Any], row: dict[str, Any]
    ) -> Prompt:
        """Build the prompt of a program's call. The row only fills in the job's system message."""
        own = {name: value for name, value in settings.items() if name not in _SETTINGS}
        prompt = Prompt(sampling=row_sampling(own), add_special_tokens=self._job.add_special_tokens)
        if messages is not None:
            self._fill_chat(prompt, messages, row, settings)
        elif not text:
            raise ProblemError("bad_prompt", "the prompt is empty")
        elif isinstance(text, str):
            prompt.text = text
        else:
            prompt.token_ids = array("i", text)
        if not is_encodable(prompt.text or "".join(texts_of(prompt.messages or []))):
            raise ProblemError("bad_prompt", "the text holds half of a Unicode surrogate pair")
        return prompt

    def _own_content(self, row: dict[str, Any]) -> tuple[Any, list[str]]:
        is_chat = self._plan.task == "chat" or (self._plan.task == "classify" and not self._document)
        if is_chat and (messages := structured(look_up(row, "messages"), "messages")):
            return as_turns(messages), []
        for column in ("prompt", "text") if self._plan.text_is_prompt else ("prompt",):
            if (text := look_up(row, column)) not in (None, ""):
                if not (isinstance(text, str) or (is_chat and isinstance(text, list))):
                    raise ProblemError("bad_prompt", f"'{column}' should be text, not {text!r:.80}")
                return text, [text] if isinstance(text, str) else []
        if tokens := structured(look_up(row, "prompt_token_ids"), "prompt_token_ids"):
            if not (isinstance(tokens, list) and all(type(token) is int and 0 <= token < 2**31 for token in tokens)):
                raise ProblemError("bad_prompt", "'prompt_token_ids' should be a list of token ids")
            if self._system or self._column_images(row):
                raise ProblemError("bad_prompt", "token ids are the whole prompt, and take no system message or image")
            return array("i", tokens), []
        for column in CONVERSATION_COLUMNS[1:] if is_chat else ():
            if messages := structured(look_up(row, column), column):
                return as_turns(messages), []
        raise ProblemError("missing_column", f"the row has neither '{'messages' if is_chat else 'text'}' nor 'prompt'")

    def _fill_chat(self, prompt: Prompt, content: Any, row: dict[str, Any], settings: dict[str, Any]) -> None:
        messages: Messages = [{"role": "user", "content": content}]
        sources: list[str | bytes] = []
        if not isinstance(content, str):
            messages, sources = read_messages(content, self._own_roles)
            prompt.row_texts = texts_of(messages)
        if not sources and self._adds_images:
            sources = self._column_images(row)
        if not sources and self._needs_images:
            raise ProblemError("missing_column", f"the row has no image in '{self._plan.image_columns[0]}'")
        if sources or not isinstance(content, str):
            messages = place_images(messages, len(sources))
        if self._system and messages[0]["role"] not in ("system", "developer"):
            system, printed = self._system.render(row)
            messages = [{"role": "system", "content": system}, *messages]
            prompt.row_texts = [*printed, *prompt.row_texts]
        prompt.messages, prompt.images = messages, tuple(map(Image, sources))

        if not (settings or self._job.chat_template_kwargs or self._job.tools):
            return
        own_kwargs = without_nulls(structured(settings.get("chat_template_kwargs"), "chat_template_kwargs") or {})
        if not isinstance(own_kwargs, dict):
            raise ProblemError("bad_prompt", "'chat_template_kwargs' should be an object")
        job_kwargs = dict(self._job.chat_template_kwargs)
        if messages[-1]["role"] != "assistant":  # There is no answer to continue, so a new one begins.
            job_kwargs.pop("continue_final_message", None)
        prompt.template_kwargs = job_kwargs | own_kwargs
        own_tools = None if self._template else structured(settings.get("tools"), "tools")
        try:
            is_exact = self._job.program and own_tools is not None  # A row's may be padded, or empty for none.
            prompt.tools = as_tools(own_tools if is_exact else without_nulls(own_tools) or self._job.tools or [])
            choice = prompt.tools and (settings.get("tool_choice") or self._job.tool_choice)
            choice = structured(choice, "tool_choice") if str(choice).startswith("{") else choice
            prompt.tool_choice = as_tool_choice(choice or "auto", prompt.tools)
        except ValueError as error:
            raise ProblemError("bad_prompt", str(error)) from None

    def _column_images(self, row: dict[str, Any]) -> list[str | bytes]:
        values = [look_up(row, column) for column in self._plan.image_columns]
        if not values and self._job.preprocess and self._job.image_column is None:
            values = list(filter(images.looks_like_image, map(row.get, USUAL_IMAGE_COLUMNS)))
        return images.sources_in(values)


def _apply_batch_fields(prompt: Prompt, fields: dict[str, Any]) -> None:
    if (dimensions := fields.get("dimensions")) is not None:
        if type(dimensions) is not int or dimensions < 1:
            raise ProblemError("bad_prompt", f"dimensions is a positive integer, not {dimensions!r:.80}")
        prompt.dimensions = dimensions
    prompt.parallel_tool_calls = bool(fields.get("parallel_tool_calls", True))
    prompt.add_special_tokens = bool(fields.get("add_special_tokens", prompt.add_special_tokens))
