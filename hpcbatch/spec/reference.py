"""The job file's reference, read from the text under each key in the source."""

import ast
import inspect
import itertools
import re
from dataclasses import dataclass
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from hpcbatch.spec.job import Job, Resources
from hpcbatch.spec.section import Section


@dataclass(frozen=True)
class Entry:
    name: str
    meaning: str
    default: str


def sections() -> dict[str, type[Section]]:
    fields = sorted(Job.model_fields.items(), key=lambda item: item[0] in Resources.model_fields)
    return {name: type(field.default) for name, field in fields if isinstance(field.default, Section)}


def keys_named(name: str) -> list[str]:
    """Return the dotted keys that are this name, or end in it."""
    keys = [key for key in Job.model_fields if key not in sections()]
    keys += [f"{prefix}.{key}" for prefix, section in sections().items() for key in section.model_fields]
    return [key for key in keys if name in (key, key.rpartition(".")[2])]


def entries(section: type[Section]) -> list[Entry]:
    """pydantic could read these too, but would do so at every import."""
    found = []
    for owner in (each for each in section.__mro__ if issubclass(each, Section)):
        [definition] = ast.parse(inspect.getsource(owner)).body
        for node, after in itertools.pairwise(ast.iter_child_nodes(definition)):
            if isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr):
                name, text = ast.unparse(node.target), " ".join(ast.literal_eval(after.value).split())
                meaning, _, default = text.partition(" Default: ")
                found.append(Entry(name, meaning, default.removesuffix(".") or _default(section, name)))
    return found


def _default(section: type[Section], name: str) -> str:
    field = section.model_fields[name]
    if field.is_required():
        return "required"
    if isinstance(field.default, str):
        return f"`{field.default}`" if field.default else ""
    return "" if field.default in (None, [], {}) else str(field.default).lower()


class _AsYamlHasIt(GenerateJsonSchema):
    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}  # as in `time: 60`

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    """No key is required, since a flag may give it, and any may be left empty."""
    schema = Job.model_json_schema(schema_generator=_AsYamlHasIt)
    del schema["required"]
    parts = {Job: schema} | {kind: schema["$defs"][kind.__name__] for kind in sections().values()}
    for kind, part in parts.items():
        part["description"] = _without_links(inspect.getdoc(kind) or "")
        keys = part["properties"]
        for name, key in keys.items():
            key.pop("default", None)
            forms = [form for form in key.get("anyOf", [key]) if form != {"type": "null"}]
            keys[name] = {"anyOf": [*forms, {"type": "null"}]}
        for entry in entries(kind):
            default = "" if entry.default in ("", "required") else f" Default: {entry.default}."
            keys[entry.name]["description"] = _without_links(entry.meaning + default)
    return {"$schema": _AsYamlHasIt.schema_dialect, **schema, "title": "hpcbatch job", "description": "A job file."}


def _without_links(text: str) -> str:
    return re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", " ".join(text.split()))
