"""Turns a row into chat messages. Row text is only ever data, never a template."""

import functools
import re
from collections.abc import Collection
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hpcbatch.errors import JobError, describe, suggest
from hpcbatch.inputs.convert import is_encodable
from hpcbatch.inputs.jsonl import parse_json
from hpcbatch.spec.job import Job
from hpcbatch.spec.results import Problem

Messages = list[dict[str, Any]]
_WHOLE_ROW = "row"


class _Absent(jinja2.StrictUndefined):
    """A missing or null value may be tested, as in `{% if hint %}`, but not printed."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


_JINJA = ImmutableSandboxedEnvironment(undefined=_Absent, keep_trailing_newline=True)
_JINJA.tests["none"] = lambda value: value is None or isinstance(value, jinja2.Undefined)
_JINJA.policies["json.dumps_kwargs"] = {"ensure_ascii": False}


@functools.lru_cache(4096)
def plain_name(column: str) -> str:
    """The spelling under which ' Question Text' and 'question_text' are one column."""
    return re.sub(r"[\W_]+", "_", column.casefold()).strip("_")


class Prompter:
    def __init__(self, job: Job) -> None:
        self._variables: set[str] = set()
        self._prompt = self._compile("prompt", job.prompt)
        self._system = self._compile("system", job.system)
        self._needed = self._variables - {_WHOLE_ROW}

    def _compile(self, key: str, source: str | None) -> jinja2.Template | None:
        if source is None:
            return None
        try:
            self._variables |= jinja2.meta.find_undeclared_variables(_JINJA.parse(source))
            return _JINJA.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise JobError(
                f"'{key}' is not a valid template: {error.message} (line {error.lineno}). Write a column as "
                "{{ name }}, and put literal braces between {% raw %} and {% endraw %}."
            ) from None

    @property
    def wanted_columns(self) -> set[str]:
        return {plain_name(name) for name in self._needed} | (set() if self._prompt else {"messages", "prompt"})

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuses a job that no row could serve."""
        plain = {plain_name(column) for column in columns}
        for name in sorted(self._needed):
            if plain_name(name) not in plain:
                raise JobError(f"The template uses '{name}', but no row has that column. {suggest(name, columns)}")
        if self._prompt is None and not plain & {"messages", "prompt"}:
            first = plain_name(next(iter(columns), "question"))
            raise JobError(
                "The job has no 'prompt', and no row has a 'messages' or 'prompt' column. Add a template, such "
                f"as --prompt '{{{{ {first} }}}}'. The columns are: {', '.join(list(columns)[:30]) or 'none'}."
            )
        if self._prompt and not self._variables and columns:
            raise JobError(
                "The prompt uses no column, so every row would get the same one. Write a column with double "
                f"braces: {{{{ {plain_name(next(iter(columns)))} }}}}."
            )

    def render(self, row: dict[str, Any]) -> Messages | Problem:
        values = {name: value for name in self._variables if (value := _look_up(row, name)) is not None}
        values.setdefault(_WHOLE_ROW, row)
        try:
            if self._prompt:
                messages: Messages | Problem = [{"role": "user", "content": self._prompt.render(values)}]
            else:
                messages = _own_messages(row)
            if isinstance(messages, Problem):
                return messages
            if self._system and messages[0]["role"] not in ("system", "developer"):
                messages = [{"role": "system", "content": self._system.render(values)}, *messages]
        except jinja2.UndefinedError as error:
            return Problem("missing_column", f"the template needs a value that is missing or null: {error}")
        except Exception as error:  # A template can raise anything on one row's values.
            return Problem("bad_prompt", f"the template failed: {describe(error)}")
        if not all(is_encodable(text) for message in messages if isinstance(text := message.get("content"), str)):
            return Problem("bad_prompt", "the text holds half of a Unicode surrogate pair")
        return messages


def _look_up(row: dict[str, Any], name: str) -> Any:
    if (value := row.get(name)) is not None:
        return value
    plain = plain_name(name)
    return next((value for key, value in row.items() if plain_name(key) == plain and value is not None), None)


def _own_messages(row: dict[str, Any]) -> Messages | Problem:
    messages = _look_up(row, "messages")
    if isinstance(messages, str) and messages.strip():  # as a CSV cell holds them
        try:
            messages = parse_json(messages.encode())
        except ValueError:
            return Problem("bad_prompt", "'messages' is text, but not a list of messages in JSON")
    if not messages:
        messages = _look_up(row, "prompt")
        if messages is None or messages == "":
            return Problem("missing_column", "the row has neither 'messages' nor 'prompt'")
        if isinstance(messages, str):
            return [{"role": "user", "content": messages}]
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        return Problem("bad_prompt", "expected text, or a list of messages that each have a role and content")
    # Parquet gives each message the keys of all the others, as nulls.
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
