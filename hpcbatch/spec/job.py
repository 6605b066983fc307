"""The job file's keys."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from hpcbatch.errors import JobError, suggest
from hpcbatch.spec.resources import ContainerSettings, EngineSettings, NodeSettings, SlurmSettings, Timeouts
from hpcbatch.spec.sampling import Sampling
from hpcbatch.spec.section import Section, Text, Texts

OutputFormat = Literal["jsonl", "jsonl.zst", "parquet"]
InputFormat = Literal["jsonl", "json", "csv", "parquet", "arrow", "text", "webdataset", "images"]
Task = Literal["chat", "complete", "embed"]
ENDPOINTS: dict[Task, str] = {"chat": "/chat/completions", "complete": "/completions", "embed": "/embeddings"}
HOOKS = ("preprocess", "postprocess")


class ReadSettings(Section):
    """How to read the input. Unset values are detected."""

    format: InputFormat | None = None
    encoding: str | None = None
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    quoted: bool | None = None
    header_line: PositiveInt | None = None

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"there is no encoding '{encoding}'; try utf-8, utf-16 or cp1252") from None
        return encoding


class Resources(Section):
    """Where and how something runs on a cluster. All but `site` and `workdir` may come from a site profile."""

    site: Text | None = None
    slurm: SlurmSettings = SlurmSettings()
    node: NodeSettings = NodeSettings()
    container: ContainerSettings = ContainerSettings()
    timeouts: Timeouts = Timeouts()
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = {}
    workdir: Path = Field(default_factory=Path.cwd)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise JobError(explain_invalid(error)) from None

    @field_validator("workdir")
    @classmethod
    def _is_absolute(cls, workdir: Path) -> Path:
        return workdir.expanduser().absolute()


class Job(Resources):
    """A job file as an object: `Job(input="rows.jsonl", output="runs/a", model="Qwen/Qwen3-8B")`."""

    input: Texts = Field(min_length=1)
    output: Text
    model: Text
    revision: str | None = None
    lora: Text | None = None
    task: Task | None = None
    system: str | None = None
    prompt: str | None = None
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, JsonValue] = {}
    tools: list[dict[str, JsonValue]] | Text | None = None
    tool_choice: Text | None = None
    tool_parser: Text | None = None
    reasoning_parser: Text | None = None
    return_token_ids: bool = False
    dimensions: PositiveInt | None = None
    on_overflow: Literal["error", "truncate"] = "error"
    image_column: Texts | Literal[False] | None = None
    media_roots: Texts = []
    allow_media_urls: bool = False
    explode: Text | None = None
    keep_columns: Texts | None = None
    preprocess: Text | None = None
    postprocess: Text | None = None
    preprocess_cpus: PositiveInt | None = None
    postprocess_cpus: PositiveInt | None = None
    sampling: Sampling = Sampling()
    engine: EngineSettings = EngineSettings()
    read: ReadSettings = ReadSettings()
    format: OutputFormat | None = None
    output_prefix: str = ""
    shard_rows: PositiveInt | None = None
    order: Literal["auto", "input"] = "auto"
    group_by: Text | None = None
    plan_in_job: bool | None = None
    max_error_rate: float = Field(0.1, ge=0, le=1)
    max_gpu_hours: PositiveFloat | None = None
    rebalance: bool = True

    @field_validator("engine", mode="before")
    @classmethod
    def _engine_may_be_a_name(cls, engine: Any) -> Any:
        return {"name": engine} if isinstance(engine, str) else engine

    @field_validator(*HOOKS)
    @classmethod
    def _names_a_function(cls, hook: str | None) -> str | None:
        if hook is not None and not re.fullmatch(r".+\.py:\w+", hook):
            raise ValueError(f"'{hook}' names no function; write it as hooks.py:clean")
        return hook

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        if self.engine.api_key_env in self.env:
            name = self.engine.api_key_env
            raise ValueError(f"env: is saved with the run, so it cannot hold {name}; export it in your shell")
        return self


def locate(job: Resources, path: str) -> Path:
    """Where one of the job's paths points."""
    return job.workdir / os.path.expanduser(path)


def job_variables(job: Resources) -> dict[str, str]:
    """`env`, with each $NAME that is set where this runs filled in."""
    return {name: os.path.expandvars(os.path.expanduser(value)) for name, value in job.env.items()}


def hub_cache(job: Resources) -> Path | None:
    """Where the job's nodes will look for Hub files, if `env` says so."""
    env = job_variables(job)
    cache = env.get("HF_HUB_CACHE") or (env.get("HF_HOME") and os.path.join(env["HF_HOME"], "hub"))
    if cache and "$" in cache:
        raise JobError(f"env: the model cache {cache} names a variable that is not set here. Write the path out.")
    return locate(job, cache) if cache else None


def explain_invalid(error: ValidationError, section: str = "") -> str:
    lines: dict[str, str] = {}
    for each in error.errors():
        # A key that takes several types fails once for each, with the type's name in the place.
        parts = [str(part) for part in each["loc"] if not re.search(r"\[|^(str|constrained-str)$", str(part))]
        key = ".".join(filter(None, [section, *parts]))
        lines.setdefault(key, _explain(key, each))
    return "\n".join(lines.values())


def _explain(key: str, error: ErrorDetails) -> str:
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
        if isinstance(field.default, Section):
            keys += [f"{name}.{inner}" for inner in type(field.default).model_fields]
    return keys


def _nearest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    keys = all_keys()
    if elsewhere := [f"'{known}'" for known in keys if known.rpartition(".")[2] == name and known != key]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    if key in keys:
        return "It belongs in the job file."
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == section]
    hint = f" An argument of the engine itself goes in engine.args.{name}." * (section == "engine")
    return suggest(name, siblings) + hint
