"""The job file's sections on what runs the work: the engine, Slurm and the time-outs."""

import math
import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from hpcbatch.errors import suggest
from hpcbatch.spec.section import Section

BUILT_IN_ENGINES = ("vllm", "sglang", "transformers", "openai")

# Engine arguments that a key of the job file sets, so that the run can record and check them.
_RESERVED_ARGS = {
    "model": "model",
    "revision": "revision",
    "tensor_parallel_size": "engine.tp",
    "pipeline_parallel_size": "engine.pp",
    "data_parallel_size": "engine.dp",
    "model_path": "model",
    "tp_size": "engine.tp",
    "pp_size": "engine.pp",
    "dp_size": "engine.dp",
    "chat_template": "chat_template",
    "reasoning_parser": "reasoning_parser",
    "tool_call_parser": "tool_parser",
    "lora_paths": "lora",
    "allow_auto_truncate": "on_overflow",
    "api_key": "engine.api_key_env",
}
# One line, so that it cannot add directives to the sbatch script.
_Word = Annotated[str, Field(pattern=r"^[^\n\r]+$")]


class EngineSettings(Section):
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
        if self.url and self.name in ("auto", "vllm", "sglang", "transformers"):
            raise ValueError("engine.url is for the openai engine; add --engine openai, or remove it")
        return self


class SlurmSettings(Section):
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


class Timeouts(Section):
    """In seconds."""

    join: PositiveFloat = 300
    load: PositiveFloat = 3600
    stall: PositiveFloat = 600
    hook: PositiveFloat = 600
    silence: float = Field(30, ge=5)
