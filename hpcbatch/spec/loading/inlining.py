"""Replaces the names of a job's template, schema and tool files by their content."""

import json
import os
import re
from typing import Any

import jinja2
import yaml

from hpcbatch.errors import JobError
from hpcbatch.spec.job import Job, locate
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.loading.yaml_files import parse
from hpcbatch.spec.models import key_of, model_job, model_jobs, naming
from hpcbatch.spec.sampling import as_tool_choice, as_tools, schema_fault

_PROMPT_KEYS = ("system", "prompt", "document")
_FILE_NAME = re.compile(r"[^\s{]+\.(md|txt|text|prompt|jinja2?|j2|tmpl|tpl)", re.IGNORECASE)
# The first two alternatives pass over raw blocks and comments. A minus sign takes the white space beside it along.
_INCLUDE = re.compile(
    r"""\{%-?\s*raw\s*-?%\}.*?\{%-?\s*endraw\s*-?%\}|\{#.*?#\}"""
    r"""|(?:(?<!\s)\s*\{%-|\{%)\s*include\s+(?P<quote>["'])(?P<name>[^"'\n]+)(?P=quote)\s*(?:-%\}\s*|%\})""",
    re.DOTALL,
)
_MOST_INCLUDES = 200


def inline_files(job: Job, with_prompts: bool = True) -> Job:
    """Put the content in place of each file's name, so that editing the file while the job waits changes nothing.

    A run that began before format 3 has sent a prompt's file name as text, and goes on without `with_prompts`.
    """
    changes: dict[str, Any] = {key: text for key, (text, _) in _prompts(job).items()} if with_prompts else {}
    if job.chat_template and not re.search(r"\{[{%]", job.chat_template):
        changes["chat_template"] = _text_of(job, "chat_template", job.chat_template)
    if template := changes.get("chat_template", job.chat_template):
        try:  # transformers adds the tag `generation`.
            parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
            parser.parse(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template))
        except jinja2.TemplateSyntaxError as error:
            raise JobError(f"chat_template is not valid Jinja: {error.message} (line {error.lineno}).") from None
    if (schema := job.sampling.json_schema) is not None:
        changes["sampling.json_schema"] = schema = _value_of(job, "sampling.json_schema", schema)
        if fault := schema_fault(schema):
            raise JobError(f"sampling.json_schema: {fault}.")
    if job.tools is not None:
        try:
            changes["tools"] = tools = as_tools(_value_of(job, "tools", job.tools))
            as_tool_choice(job.tool_choice or "auto", tools)
        except ValueError as error:
            raise JobError(f"{error}.") from None
    for name in job.models:
        with naming(name):
            inlined = inline_files(model_job(job, name))
        changes[key_of(name, "chat_template")] = inlined.chat_template
        changes[key_of(name, "sampling.json_schema")] = inlined.sampling.json_schema
    return change_job(job, changes)


def settings_files(job: Job, with_prompts: bool) -> list[str]:
    """Return the paths of the files that `inline_files` reads."""
    jobs = model_jobs(job).values()
    named = [value for each in jobs for value in (each.chat_template, each.tools, each.sampling.json_schema)]
    named += [name for _, names in _prompts(job).values() for name in names] if with_prompts else []
    return sorted(filter(os.path.isfile, {str(locate(job, value)) for value in named if isinstance(value, str)}))


def _prompts(job: Job) -> dict[str, tuple[str, list[str]]]:
    """Return each template whole, with the files that it came from."""
    return {key: _whole_template(job, key, text) for key in _PROMPT_KEYS if (text := getattr(job, key))}


def _whole_template(job: Job, key: str, given: str) -> tuple[str, list[str]]:
    names: list[str] = []

    def read(name: str) -> str:
        names.append(name)
        if len(names) > _MOST_INCLUDES:
            raise JobError(f"{key}: its files include each other in a circle, or more than {_MOST_INCLUDES} times.")
        return expand(_text_of(job, key, name).removesuffix("\n"))  # Editors end a file with one.

    def expand(text: str) -> str:
        return _INCLUDE.sub(lambda match: read(match["name"]) if match["name"] else match[0], text)

    is_a_file = _FILE_NAME.fullmatch(given) or os.path.isfile(locate(job, given))
    return read(given) if is_a_file else expand(given), names


def _text_of(job: Job, key: str, path: str) -> str:
    try:
        return locate(job, path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise JobError(f"{key}: cannot read {locate(job, path)}: {cause}. Name a file, or give the content.") from None


def _value_of(job: Job, key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value if value.lstrip().startswith(("{", "[")) else _text_of(job, key, value)
    try:
        return parse(text) if value.endswith((".yaml", ".yml")) else json.loads(text)
    except (ValueError, yaml.YAMLError) as error:
        raise JobError(f"{key}: {value[:80]} is not valid JSON or YAML: {error}") from None
