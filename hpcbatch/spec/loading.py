"""From a job file and overrides to a Job."""

import json
import os
import re
import unicodedata
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import yaml

from hpcbatch.errors import JobError
from hpcbatch.spec.job import Job, Resources, flattened, locate
from hpcbatch.spec.models import key_of, model_job, naming
from hpcbatch.spec.sampling import as_tool_choice, as_tools, schema_fault

_MAX_VALUES = 100_000
# Text that is copied from a web page or a chat has these, and YAML takes them for letters.
_ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u205f\u3000]"
_ODD_SPACE_AT_AN_END = re.compile(f"^-?{_ODD_SPACE}|{_ODD_SPACE}$")
_ODD_SPACE_IN_SYNTAX = re.compile(rf"(?m)^[ -]*(?:[\w.]+:? *(?:[\w./*-]+ *)?)?({_ODD_SPACE})")
_TEXT_KEYS = ("prompt", "system", "document", "choice_separator", "chat_template", "sampling.regex")
_FREE_TEXT = {"output", "stop", "regex", *_TEXT_KEYS}


class _Loader(yaml.SafeLoader):
    """A loader without YAML 1.1's surprises: 24:00:00 is not 86400, 0123 is not octal, and `no` is a word."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_document(self, node: yaml.Node) -> Any:
        """Nested aliases multiply, and an alias inside its own anchor never ends."""
        waiting, aliased, seen = [node], 0, set()
        while waiting:
            aliased += id(each := waiting.pop()) in seen
            seen.add(id(each))
            if aliased > _MAX_VALUES:
                raise JobError(f"YAML aliases (*name) may stand for {_MAX_VALUES:,} values in all. Use fewer.")
            if isinstance(each, yaml.MappingNode):
                waiting += [part for pair in each.value for part in pair]
            elif isinstance(each, yaml.SequenceNode):
                waiting += each.value
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "text that starts with {{ needs quotes", key.start_mark)
            is_plain = isinstance(value, yaml.ScalarNode) and not value.style and key.value not in _FREE_TEXT
            if _ODD_SPACE_AT_AN_END.search(key.value) or (is_plain and _ODD_SPACE_AT_AN_END.search(value.value)):
                raise yaml.MarkedYAMLError(
                    None, None, "a key or value starts or ends with a no-break space", key.start_mark
                )
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"the key '{key.value}' appears twice", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|",
    "bool": r"true|false|True|False|TRUE|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]\d+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def load_job(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Job:
    """Read a job file. `overrides` maps dotted keys to values: `{"slurm.nodes": 4}`."""
    return build_job(read_job_file(path), overrides or {})


def read_job_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    settings = read_settings(path, "job file", "input, output and model")
    folder = Path(path).expanduser().absolute().parent
    return settings | {"workdir": folder / os.path.expanduser(str(settings.get("workdir") or "."))}


def read_settings(path: str | os.PathLike[str], kind: str, usual_keys: str) -> dict[str, Any]:
    try:
        settings = yaml.load(content := Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise JobError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        _refuse_odd_spaces(path, content)
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or "it is not UTF-8 text"
        raise JobError(
            f"{where}: {problem}. A {kind} is YAML: check the indentation, and put quotes around "
            "text that holds ': ' or starts with '{'."
        ) from None
    if not isinstance(settings, dict | None):
        _refuse_odd_spaces(path, content)
        raise JobError(f"{path} is not a {kind}: it should hold keys such as {usual_keys}.")
    return {str(key): value for key, value in (settings or {}).items()}


def _refuse_odd_spaces(path: object, content: bytes) -> None:
    text = content.decode("utf-8-sig", "replace")
    if found := _ODD_SPACE_IN_SYNTAX.search(text):
        line, name = text.count("\n", 0, found.start(1)) + 1, unicodedata.name(found[1]).lower()
        raise JobError(
            f"{path}, line {line}, has a {name} (U+{ord(found[1]):04X}), which YAML does not take for a space. "
            "Replace each one with an ordinary space."
        ) from None


def tidy_settings(settings: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    merged = {key: value for key, value in settings.items() if value is not None}
    for section in merged.keys() - {"env", "chat_template_kwargs"}:  # A key left empty counts as unset.
        if isinstance(merged[section], Mapping):
            merged[section] = {key: value for key, value in merged[section].items() if value is not None}
    if isinstance(merged.get("engine"), str):
        merged["engine"] = {"name": merged["engine"]}
    if isinstance(models := merged.get("models"), Mapping):
        merged["models"] = {
            name: tidy_settings(each) if isinstance(each, Mapping) else each for name, each in models.items()
        }
    for key, value in (overrides or {}).items():
        path = "engine.name" if key == "engine" and isinstance(value, str) else key
        if isinstance(merged.get("sweep"), Mapping):  # A key that is set here is no longer swept.
            merged["sweep"] = {name: values for name, values in flattened(merged["sweep"]) if name not in (key, path)}
        merged = _with_value(merged, path.split(".", 1 if path.startswith("sweep.") else -1), value)
    return merged


def build_job(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> Job:
    return Job(**tidy_settings(settings, overrides))


def given_settings(resources: Resources) -> dict[str, Any]:
    """Return the settings without defaults, which a site profile may still replace."""
    return tidy_settings(resources.model_dump(exclude_unset=True) | {"workdir": str(resources.workdir)})


def change_job(job: Job, overrides: Mapping[str, Any]) -> Job:
    return build_job(given_settings(job), overrides)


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
        return yaml.load(text, _Loader) if value.endswith((".yaml", ".yml")) else json.loads(text)
    except (ValueError, yaml.YAMLError) as error:
        raise JobError(f"{key}: {value[:80]} is not valid JSON or YAML: {error}") from None


def _with_value(settings: Any, path: list[str], value: Any) -> dict[str, Any]:
    copy = dict(settings) if isinstance(settings, Mapping) else {}
    name, *rest = path
    copy[name] = _with_value(copy.get(name), rest, value) if rest else value
    if copy[name] is None:
        del copy[name]
    return copy


def parse_sweep(assignment: str) -> tuple[str, list[Any]]:
    key, equals, text = assignment.partition("=")
    try:
        values = yaml.load(f"[{text}]", _Loader) if key and equals and text else None
    except yaml.YAMLError:
        values = None
    if not isinstance(values, list):
        raise JobError(
            f"--sweep takes KEY=VALUE,VALUE, such as --sweep engine.tp=1,2, not '{assignment}'. Put double quotes "
            "around a value with commas or braces, or write the sweep in the job file."
        )
    return key, values


def parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not key or not equals:
        raise JobError(f"--set takes KEY=VALUE, such as --set sampling.top_p=0.9, not '{assignment}'.")
    takes_text = key in _TEXT_KEYS or key.startswith("env.")
    if takes_text and text not in ("", "null"):
        return key, text
    try:
        return key, yaml.load(text, _Loader)
    except yaml.YAMLError:
        return key, text
