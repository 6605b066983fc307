"""What the sections of the job file share."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, WithJsonSchema
from pydantic_core import core_schema


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return [_as_text(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _as_function(value: Any) -> Any:
    if not (callable(value) or re.fullmatch(r".+\.py:\w+", value := str(value))):
        raise ValueError(f"'{value}' names no function; write it as hooks.py:clean")
    return value


Function = Annotated[
    str | Callable[..., Any],
    GetPydanticSchema(lambda *_: core_schema.no_info_plain_validator_function(_as_function)),
    WithJsonSchema({"type": "string", "minLength": 1}),
]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]  # a path object will do
Texts = Annotated[list[Text], BeforeValidator(_as_list, json_schema_input_type=Text | list[Text])]  # one will do


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)
