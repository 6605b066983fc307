"""The job file's keys."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from hpcbatch.errors import JobError, suggest

BUILT_IN_ENGINES = ("vllm", "transformers", "openai")
OutputFormat = Literal["jsonl", "jsonl.zst", "parquet"]
InputFormat = Literal["jsonl", "csv", "parquet"]

# Engine arguments that a key of the job file sets, so that the run can record and check them.
_RESERVED_ARGS = {
    "model": "model",
    "revision": "revision",
    "tensor_parallel_size": "engine.tp",
    "pipeline_parallel_size": "engine.pp",
    "data_parallel_size": "engine.dp",
    "api_key": "engine.api_key_env",
}


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return [_as_text(item) for item in (value if isinstance(value, list | tuple) else [value])]


_Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)]
# One line, so that it cannot add directives to the sbatch script.
_Word = Annotated[str, Field(pattern=r"^[^\n\r]+$")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Sampling(_Section):
    """Unset values come from the model's generation config."""

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: PositiveFloat | None = None
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    max_tokens: PositiveInt | None = None
    stop: _Texts | None = None
    ignore_eos: bool | None = None
    n: PositiveInt = 1
    seed: int = 0


class EngineSettings(_Section):
    name: str = "auto"
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    dp: PositiveInt | None = None
    max_in_flight: int | None = Field(None, ge=1, le=65536)
    max_restarts: NonNegativeInt = 3
    url: str | None = None
    api_key_env: str = "OPENAI_API_KEY"
    args: dict[str, JsonValue] = {}

    @field_validator("name")
    @classmethod
    def _is_an_engine(cls, name: str) -> str:
        if name not in ("auto", *BUILT_IN_ENGINES) and not re.fullmatch(r"[\w.]+:\w+", name):
            hint = suggest(name, ["auto", *BUILT_IN_ENGINES, "package.module:Class"])
            raise ValueError(f"there is no engine '{name}'. {hint}")
        return name

    @field_validator("args")
    @classmethod
    def _has_no_reserved_arg(cls, args: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in args.keys() & _RESERVED_ARGS.keys():
            raise ValueError(f"'{name}' cannot be set here; use the key '{_RESERVED_ARGS[name]}'")
        return args

    @field_validator("url")
    @classmethod
    def _is_a_plain_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it should look like http://host:8000/v1")
            if parts.username or parts.password:
                raise ValueError("a password here would be saved with the run; export OPENAI_API_KEY instead")
        return url

    @model_validator(mode="after")
    def _url_goes_with_openai(self) -> Self:
        if self.name == "openai" and not self.url:
            raise ValueError("the openai engine needs engine.url, such as http://host:8000/v1")
        if self.url and self.name in ("auto", "vllm", "transformers"):
            raise ValueError("engine.url is for the openai engine; add --engine openai, or remove it")
        return self


class SlurmSettings(_Section):
    nodes: PositiveInt | str = 1
    gpus_per_node: NonNegativeInt | None = None
    cpus_per_node: PositiveInt | None = None
    mem: _Word | None = None
    time: str | None = None
    partition: _Word | None = None
    account: _Word | None = None
    qos: _Word | None = None
    constraint: _Word | None = None
    standby: bool = False

    @field_validator("nodes", mode="before")
    @classmethod
    def _is_a_count_or_range(cls, nodes: Any) -> int | str:
        if match := re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", str(nodes)):
            least, most = int(match[1]), int(match[2] or match[1])
            if least <= most:
                return least if least == most else f"{least}-{most}"
        raise ValueError(f"'{nodes}' is no node count; write a number such as 4, or a range such as 2-8")

    @field_validator("time")
    @classmethod
    def _is_a_time_limit(cls, time: str | None) -> str | None:
        if time is not None:
            _minutes(time)
        return time

    @property
    def node_range(self) -> tuple[int, int]:
        least, _, most = str(self.nodes).partition("-")
        return int(least), int(most or least)

    @property
    def minutes(self) -> int | None:
        return _minutes(self.time) if self.time else None


def _minutes(time: str) -> int:
    """Reads the forms that sbatch(1) lists for --time."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if match:
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(a * b for a, b in zip(parts, units, strict=False))
        if seconds:
            return math.ceil(seconds / 60)
    raise ValueError(f"'{time}' is no time limit; write minutes, HH:MM:SS or DAYS-HH:MM:SS")


class ReadSettings(_Section):
    """How to read the input. Unset values are detected."""

    format: InputFormat | None = None
    encoding: str | None = None
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    header_line: PositiveInt | None = None

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"there is no encoding '{encoding}'; try utf-8, utf-16 or cp1252") from None
        return encoding


class Timeouts(_Section):
    """In seconds."""

    join: PositiveFloat = 300
    load: PositiveFloat = 3600
    stall: PositiveFloat = 600
    silence: float = Field(30, ge=5)


class Job(_Section):
    """A job file as an object: `Job(input="rows.jsonl", output="runs/a", model="Qwen/Qwen3-8B")`."""

    input: _Texts = Field(min_length=1)
    output: Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
    model: Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
    revision: str | None = None
    system: str | None = None
    prompt: str | None = None
    sampling: Sampling = Sampling()
    engine: EngineSettings = EngineSettings()
    slurm: SlurmSettings = SlurmSettings()
    read: ReadSettings = ReadSettings()
    timeouts: Timeouts = Timeouts()
    format: OutputFormat | None = None
    output_prefix: str = ""
    shard_rows: PositiveInt | None = None
    max_error_rate: float = Field(0.1, ge=0, le=1)
    max_gpu_hours: PositiveFloat | None = None
    rebalance: bool = True
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = {}
    workdir: Path = Field(default_factory=Path.cwd)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise JobError("\n".join(map(_explain, error.errors()))) from None

    @field_validator("engine", mode="before")
    @classmethod
    def _engine_may_be_a_name(cls, engine: Any) -> Any:
        return {"name": engine} if isinstance(engine, str) else engine

    @field_validator("workdir")
    @classmethod
    def _is_absolute(cls, workdir: Path) -> Path:
        return workdir.expanduser().absolute()

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        if self.engine.api_key_env in self.env:
            name = self.engine.api_key_env
            raise ValueError(f"env: is saved with the run, so it cannot hold {name}; export it in your shell")
        return self


def locate(job: Job, path: str) -> Path:
    """Where one of the job's paths points."""
    return job.workdir / os.path.expanduser(path)


def _explain(error: ErrorDetails) -> str:
    key = ".".join(str(part) for part in error["loc"])
    if error["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. {_nearest_key(key)}"
    if error["type"] == "missing":
        return f"The job has no '{key}': add it to the job file, or pass --{key}."
    if error["type"] == "value_error":
        reason = error["msg"].removeprefix("Value error, ")
        return f"{key}: {reason}" if key else reason
    if error["type"] == "model_type":
        return f"{key}: it should hold keys and values, not {error['input']!r}."
    return f"{key}: {error['msg'].replace('Input', 'it', 1)}, not {error['input']!r}."


def all_keys() -> list[str]:
    """Every key of the job file, with dots between the levels."""
    keys = []
    for name, field in Job.model_fields.items():
        keys.append(name)
        if isinstance(field.default, _Section):
            keys += [f"{name}.{inner}" for inner in type(field.default).model_fields]
    return keys


def _nearest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    keys = all_keys()
    for known in keys:
        if known.rpartition(".")[2] == name:
            return f"Did you mean '{known}'?"
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == section]
    return suggest(name, siblings)
