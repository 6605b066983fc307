"""What the sections of the job file share."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, WithJsonSchema
from pydantic_core import core_schema

T = TypeVar("T")

TaskName = Literal["chat", "complete", "embed", "classify", "score", "loglikelihood", "transcribe"]  # each in tasks/
Voids = Literal["answers", "requests", "output", "nothing"]


@dataclass(frozen=True)
class Key:
    """Annotates a job key. A section's keys take what they leave unsaid from the section's own annotation.

    `voids` is what a change of the key makes outdated. Only a key that voids nothing may change at a resume.
      answers    every answer. The key is part of each request's hash.
      requests   the answers whose requests it changes
      output     the output files, but no answer
    """

    voids: Voids | None = None  # By default, the answers.
    tasks: tuple[TaskName, ...] | None = None  # that take it. By default, all.
    program: bool | None = None  # True: only a job with a program takes it. False: only one without.


Free = Annotated[T, Key("nothing")]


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
