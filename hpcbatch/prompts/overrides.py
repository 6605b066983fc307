"""The settings that a row may bring of its own."""

import ast
import contextlib
import functools
import json
from typing import Any

from pydantic import ValidationError

from hpcbatch.json_text import parse_json
from hpcbatch.spec.job import explain_invalid
from hpcbatch.spec.results import ProblemError
from hpcbatch.spec.sampling import Sampling, schema_fault

# Where a finished run is the input, these columns were that run's settings, and do not apply again.
PER_RUN_SETTINGS = ("sampling_params", "chat_template_kwargs")


def structured(value: Any, column: str) -> Any:
    """Return a list or an object, also from a CSV cell that holds it as JSON or as pandas prints it."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return parse_json(value.encode()) if value.strip() else None
    try:
        # A column that pandas read from Parquet holds NumPy arrays, which print a line break in place of each comma.
        return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise ProblemError("bad_prompt", f"'{column}' is text, but not JSON") from None


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict) and value != {"const": None}:
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def row_sampling(given: Any) -> dict[str, Any]:
    """A key that is None turns the job's value off. The result is shared, and must not be changed."""
    given = structured(given, "sampling_params")
    if not given:
        return {}
    if not isinstance(given, dict):
        raise ProblemError("bad_prompt", f"'sampling_params' should be an object, not {given!r:.80}")
    checked = _checked(json.dumps(without_nulls(given), default=str))
    if isinstance(checked, str):
        raise ProblemError("bad_prompt", checked)
    return checked


@functools.lru_cache(256)
def _checked(text: str) -> dict[str, Any] | str:
    values = json.loads(text)
    if "json_schema" in values:  # Never a file's name, as in the job: rows do not read files.
        values["json_schema"] = structured(values["json_schema"], "json_schema")
        if fault := schema_fault(values["json_schema"]):
            return f"json_schema: {fault}"
    try:
        return Sampling(**values).model_dump(exclude_unset=True)
    except ValidationError as error:
        return explain_invalid(error, "sampling")
