"""Turns a row into the prompts of its samples."""

import re
from array import array
from typing import Any

from msgspec.structs import replace

from hpcbatch.inputs.convert import is_encodable
from hpcbatch.inputs.prompts import audio, batch, media
from hpcbatch.inputs.prompts.choices import prompts_for_choices
from hpcbatch.inputs.prompts.messages import CONVERSATION_COLUMNS, as_turns, place, read_messages, texts_of
from hpcbatch.inputs.prompts.overrides import PER_RUN_SETTINGS, row_sampling, structured, without_nulls
from hpcbatch.inputs.prompts.templates import Template, look_up, look_up_text, plain_name
from hpcbatch.spec.job import GENERATING, POOLING, Job
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.prompt import Attachment, MediaKind, Messages, Prompt, parts_of
from hpcbatch.spec.results import ErrorKind, ProblemError
from hpcbatch.spec.sampling import as_tool_choice, as_tools

USUAL_IMAGE_COLUMNS = ("image", "images")
USUAL_AUDIO_COLUMNS = ("audio", "audio_filepath", "audio_path", "audio_file", "file_name", "wav", "file", "path")
_HALF_A_PAIR = "the text holds half of a Unicode surrogate pair"
_MOST_KNOWN_COLUMNS = 10_000
_SETTINGS = (*PER_RUN_SETTINGS, "tools", "tool_choice")


class PromptBuilder:
    def __init__(self, job: Job, plan: Plan) -> None:
        self._job = job
        self._plan = plan
        self._template = None if job.prompt is None else Template("prompt", job.prompt)
        self._system = None if job.system is None else Template("system", job.system)
        self._document = None if job.document is None else Template("document", job.document)
        self._own_roles = set(re.findall(r"""['"](\w+)['"]""", job.chat_template or ""))
        # A program puts its images and audio into its messages itself.
        self._adds_media = bool(plan.image_columns or plan.audio_columns or job.preprocess) and not job.program
        self._needed: dict[MediaKind, list[str]] = {  # the columns of which every row must fill one
            "image": plan.image_columns if self._template or job.image_column else [],
            "audio": plan.audio_columns,
        }

        has_more = job.system or job.tools or job.chat_template_kwargs or self._adds_media or plan.is_batch
        self._is_simple = (
            job.prompt is not None and not (has_more or plan.system_column) and plan.task in (*GENERATING, *POOLING)
        )
        self._other_columns: set[str] = set()  # that are known to hold no settings

    def _lacks_settings(self, row: dict[str, Any]) -> bool:
        if self._other_columns.issuperset(row):
            return True
        if len(self._other_columns) < _MOST_KNOWN_COLUMNS:
            self._other_columns.update(key for key in row if plain_name(key) not in _SETTINGS)
        return False

    def _simple_prompts(self, row: dict[str, Any]) -> list[Prompt]:
        """What `prompts` returns for a template alone, in half of the time."""
        assert self._template
        text, printed = self._template.render(row)
        if not (text.isascii() or is_encodable(text)):
            raise ProblemError("bad_prompt", _HALF_A_PAIR)
        prompt, task = Prompt(row_texts=printed, add_special_tokens=self._job.add_special_tokens), self._plan.task
        if task == "chat":
            prompt.messages = [{"role": "user", "content": text}]
        else:
            prompt.text = text
        if task in ("classify", "score"):
            self._fill_for_a_head(prompt, row)
        self._refuse_if_empty(prompt)
        return [prompt] * self._job.sampling.n

    def prompts(self, row: dict[str, Any]) -> list[Prompt]:
        prompts, task = [], self._plan.task
        if self._is_simple and self._lacks_settings(row):
            return self._simple_prompts(row)
        if task == "transcribe":
            return [self._for_a_recording(row)]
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
                raise ProblemError("bad_prompt", _HALF_A_PAIR)
            if task == "loglikelihood":
                return prompts_for_choices(self._job, replace(prompt, sampling={}), row)
            self._refuse_if_empty(prompt)
            prompts += [prompt] * prompt.sampling.get("n", self._job.sampling.n)
        return prompts

    def _refuse_if_empty(self, prompt: Prompt) -> None:
        """A model would make something up."""
        texts = prompt.row_texts
        if texts and not (any(map(str.strip, texts)) or prompt.attachments or self._plan.has_old_rules):
            raise ProblemError("missing_column", "every value of the row that the prompt uses is empty")

    def _for_a_recording(self, row: dict[str, Any]) -> Prompt:
        """The preparer makes one such prompt for each window."""
        if len(found := self._from_columns(row, "audio")) != 1:
            kind: ErrorKind = "bad_audio" if found else "missing_column"
            raise ProblemError(kind, f"the row has {len(found)} recordings in '{self._plan.audio_columns[0]}', not one")
        prompt = Prompt(attachments=found)
        if self._template:
            text, prompt.row_texts = self._template.render(row)
            if not is_encodable(text):
                raise ProblemError("bad_prompt", _HALF_A_PAIR)
            if text.strip():  # Whisper takes it for the transcript so far, which starts with a space.
                prompt.text, prompt.add_special_tokens = f" {text.strip()}", False
        return prompt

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
            if not isinstance(document := look_up_text(row, "document"), str):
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
            raise ProblemError("bad_prompt", _HALF_A_PAIR)
        return prompt

    def _own_content(self, row: dict[str, Any]) -> tuple[Any, list[str]]:
        is_chat = self._plan.task == "chat" or (self._plan.task == "classify" and not self._document)
        if is_chat and (messages := structured(look_up(row, "messages"), "messages")):
            return as_turns(messages), []
        for column in ("prompt", "text") if self._plan.text_is_prompt else ("prompt",):
            may_be_empty = self._plan.task == "loglikelihood" and not (column == "prompt" and look_up(row, "text"))
            if (text := look_up_text(row, column)) is not None and (text != "" or may_be_empty):
                if not (isinstance(text, str) or (is_chat and isinstance(text, list))):
                    raise ProblemError("bad_prompt", f"'{column}' should be text, not {text!r:.80}")
                return text, [text] if isinstance(text, str) else []
        if tokens := structured(look_up(row, "prompt_token_ids"), "prompt_token_ids"):
            if not (isinstance(tokens, list) and all(type(token) is int and 0 <= token < 2**31 for token in tokens)):
                raise ProblemError("bad_prompt", "'prompt_token_ids' should be a list of token ids")
            if self._system or self._from_columns(row, "image"):
                raise ProblemError("bad_prompt", "token ids are the whole prompt, and take no system message or image")
            return array("i", tokens), []
        for column in CONVERSATION_COLUMNS[1:] if is_chat else ():
            if messages := structured(look_up(row, column), column):
                return as_turns(messages), []
        raise ProblemError("missing_column", f"the row has neither '{'messages' if is_chat else 'text'}' nor 'prompt'")

    def _fill_chat(self, prompt: Prompt, content: Any, row: dict[str, Any], settings: dict[str, Any]) -> None:
        messages: Messages = [{"role": "user", "content": content}]
        sources: list[Attachment] = []
        if not isinstance(content, str):
            messages, sources = read_messages(content, self._own_roles)
            if self._job.replace_final_message and messages[-1]["role"] == "assistant":
                messages, sources = read_messages(content[:-1], self._own_roles)
            prompt.row_texts = texts_of(messages)
        if self._adds_media or not isinstance(content, str):
            messages, prompt.attachments = self._with_media(messages, sources, row)
        if messages[0]["role"] not in ("system", "developer") and (system := self._system_message(row)):
            if self._plan.system_column:  # It does not make up for an empty question.
                self._refuse_if_empty(prompt)
            messages = [{"role": "system", "content": system[0]}, *messages]
            prompt.row_texts = [*system[1], *prompt.row_texts]
        prompt.messages = messages
        if settings or self._job.chat_template_kwargs or self._job.tools:
            self._apply_settings(prompt, messages, settings)
        is_decided = not prompt.template_kwargs.keys().isdisjoint(("continue_final_message", "add_generation_prompt"))
        is_exempt = self._plan.task == "classify" or self._plan.has_old_rules  # A reward model reads the answer.
        if messages[-1]["role"] == "assistant" and not (is_decided or is_exempt):
            fix = "drop it" if self._job.program else "set replace_final_message: true"
            raise ProblemError(
                "bad_prompt",
                f"the last message is the assistant's. To have it answered anew, {fix}. To have it continued, set "
                "chat_template_kwargs: {continue_final_message: true}",
            )

    def _system_message(self, row: dict[str, Any]) -> tuple[str, list[str]] | None:
        """Return its text, and the row's values in that."""
        if self._system:
            return self._system.render(row)
        if not (column := self._plan.system_column) or (text := look_up_text(row, column)) in (None, ""):
            return None
        if not (isinstance(text, str) and is_encodable(text)):
            raise ProblemError(
                "bad_prompt", f"'{column}' should be text, not {text!r:.80}. Or set system_column: false"
            )
        return text, [text]

    def _apply_settings(self, prompt: Prompt, messages: Messages, settings: dict[str, Any]) -> None:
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

    def _with_media(
        self, messages: Messages, named: list[Attachment], row: dict[str, Any]
    ) -> tuple[Messages, list[Attachment]]:
        """Return the attachments in the order of their parts. The row's columns count if the messages name none."""
        by_kind = {}
        for kind, needed in self._needed.items():
            found = [each for each in named if each.kind == kind]
            if not found and self._adds_media and not (found := self._from_columns(row, kind)) and needed:
                raise ProblemError("missing_column", f"the row has no {kind} in '{needed[0]}'")
            messages, by_kind[kind] = place(messages, kind, len(found)), iter(found)
        if not (named or self._adds_media):
            return messages, []
        parts = (part for message in messages for part in parts_of(message))
        return messages, [next(by_kind[part["type"]]) for part in parts if part["type"] != "text"]

    def _from_columns(self, row: dict[str, Any], kind: MediaKind) -> list[Attachment]:
        columns = self._plan.image_columns if kind == "image" else self._plan.audio_columns
        values = [look_up(row, column) for column in columns]
        if kind == "image" and not values and self._job.preprocess and self._job.image_column is None:
            values = list(filter(media.looks_like_image, map(row.get, USUAL_IMAGE_COLUMNS)))
        found = media.attachments_in(values, kind)
        if kind == "audio" and len(found) == 1 and not self._plan.has_old_rules:
            is_a_manifest = plain_name(columns[0]) == "audio_filepath"  # as NeMo writes it
            found[0].segment = audio.segment_of(look_up(row, "offset"), look_up(row, "duration"), is_a_manifest)
        return found


def _apply_batch_fields(prompt: Prompt, fields: dict[str, Any]) -> None:
    if (dimensions := fields.get("dimensions")) is not None:
        if type(dimensions) is not int or dimensions < 1:
            raise ProblemError("bad_prompt", f"dimensions is a positive integer, not {dimensions!r:.80}")
        prompt.dimensions = dimensions
    prompt.parallel_tool_calls = bool(fields.get("parallel_tool_calls", True))
    prompt.add_special_tokens = bool(fields.get("add_special_tokens", prompt.add_special_tokens))
