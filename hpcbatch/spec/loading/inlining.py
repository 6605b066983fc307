"""Replaces the names of a job's template, schema and tool files by their content."""

import json
import re
from typing import Any

import jinja2
import yaml

from hpcbatch.errors import JobError
from hpcbatch.spec.job import Job, locate
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.loading.yaml_files import parse
from hpcbatch.spec.models import key_of, model_job, naming
from hpcbatch.spec.sampling import as_tool_choice, as_tools, schema_fault


def inline_files(job: Job) -> Job:
    """Put the content in place of each file's name, so that editing the file while the job waits changes nothing."""
    changes: dict[str, Any] = {}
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
