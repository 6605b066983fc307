"""From an engine's name to its class, and what can be checked of it before queueing."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hpcbatch.engines.base import Engine, EngineConfig
from hpcbatch.errors import JobError, describe, suggest
from hpcbatch.spec.features import TOKENIZER_FEATURES
from hpcbatch.spec.job import Job, Task
from hpcbatch.spec.site import uses_other_python
from hpcbatch.spec.work import Model, numeric_args

# These modules import their engine only when it starts, so a login node can load them.
_BUILT_IN = {
    "vllm": "hpcbatch.engines.vllm:VllmEngine",
    "sglang": "hpcbatch.engines.sglang:SglangEngine",
    "transformers": "hpcbatch.engines.transformers.engine:TransformersEngine",
    "openai": "hpcbatch.engines.openai:OpenAIEngine",
}
_PACKAGES = {"vllm": ["vllm"], "sglang": ["sglang"], "transformers": ["torch", "transformers"]}
_OPENAI_ARGS = ("timeout", "max_retries", "extra_body")
# Where each engine lists its parsers: a file of its package, and a dict in that file.
_PARSER_TABLES = {
    ("vllm", "reasoning_parser"): ("reasoning/__init__.py", "_REASONING_PARSERS_TO_REGISTER"),
    ("vllm", "tool_parser"): ("tool_parsers/__init__.py", "_TOOL_PARSERS_TO_REGISTER"),
    ("sglang", "reasoning_parser"): ("srt/parser/reasoning_parser.py", "DetectorMap"),
    ("sglang", "tool_parser"): ("srt/function_call/function_call_parser.py", "ToolCallParserEnum"),
}
_VLLM_MAX_LOGPROBS = 20
_MODEL_LACKS = {
    "images": "it is not an image model. Choose one that is, or send the text alone with image_column: false",
    "audio": "it is not an audio model. Choose one that is, or a Whisper model with task: transcribe",
    "tools": "its chat template does not use them. Choose another model, or set chat_template",
}


def engine_class(name: str, workdir: Path) -> type[Engine]:
    module, _, attribute = _BUILT_IN.get(name, name).partition(":")
    if name not in _BUILT_IN and str(workdir) not in sys.path:
        sys.path.append(str(workdir))
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # Importing runs the user's code.
        raise JobError(
            f"Cannot load the engine {name}: {describe(error)}. Install its module, or put it in {workdir}."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Engine)):
        raise JobError(f"{name} is not an engine: make it a subclass of hpcbatch.engines.Engine.")
    return found


def make_engine(job: Job, *settings: Any, **multi_node: Any) -> Engine:
    """It takes the arguments of `engine_config`."""
    return engine_class(job.engine.name, job.workdir)(engine_config(job, *settings, **multi_node))


def engine_config(
    job: Job, model: Model, task: Task, gpus: int, more_args: Mapping[str, Any] | None = None, **multi_node: Any
) -> EngineConfig:
    """`more_args` are added to the job's. `multi_node` holds EngineConfig's fields for a replica that spans nodes."""
    return EngineConfig(
        model=model.location,
        gpus=gpus,
        task=task,
        lora=model.lora.location if model.lora else job.lora,
        args=numeric_args(job) | dict(more_args or {}),
        **job.engine.model_dump(include={"tp", "pp", "attention_dp", "url", "api_key_env"}),
        **job.model_dump(include={"reasoning_parser", "tool_parser"}),
        **multi_node,
    )


def engine_packages(job: Job) -> list[str]:
    packages = _PACKAGES.get(job.engine.name, [])
    return [*packages, "peft"] if job.engine.name == "transformers" and job.lora else packages


def check_engine(job: Job) -> None:
    name = job.engine.name
    numeric_args(job)  # Refuses an invalid size.
    has_reasoning = job.reasoning_parser or "reasoning_config" in job.engine.args
    if name == "vllm" and job.sampling.thinking_token_budget is not None and not has_reasoning:
        raise JobError("sampling.thinking_token_budget needs to know where reasoning ends. Set reasoning_parser.")
    if name == "vllm" and (job.sampling.temperature or 0) > 2:
        raise JobError(f"vLLM takes a temperature of at most 2, not {job.sampling.temperature:g}. Lower it.")
    if name == "openai":
        for arg in job.engine.args.keys() - _OPENAI_ARGS:
            raise JobError(f"The openai engine has no argument '{arg}'. {suggest(arg, _OPENAI_ARGS)}")
    if name == "vllm" and job.engine.args and (arguments := _vllm_arguments(job)):
        for arg in job.engine.args.keys() - arguments:
            raise JobError(f"vLLM has no argument '{arg}' (engine.args). {suggest(arg, arguments)}")
    if name == "vllm" and "max_logprobs" not in job.engine.args:
        most = max(job.sampling.logprobs or 0, job.sampling.prompt_logprobs or 0)
        if most > _VLLM_MAX_LOGPROBS:
            raise JobError(f"For {most} logprobs per token, vLLM needs --set engine.args.max_logprobs={most}.")
    for key in ("reasoning_parser", "tool_parser"):
        parser, known = getattr(job, key), ["server"] if name == "openai" else None
        if parser and (known := known or _parser_names(job, key)) and parser not in known:
            raise JobError(f"{key}: the {name} engine has no parser '{parser}'. {suggest(parser, known)}")


def _parser_names(job: Job, key: str) -> list[str] | None:
    table = _PARSER_TABLES.get((job.engine.name, key))
    if not table or f"{key}_plugin" in job.engine.args:
        return None
    for node in ast.walk(_source(job, table[0])):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target) == table[1]:
                return [str(name.value) for name in node.value.keys if isinstance(name, ast.Constant)]
    return None


def _vllm_arguments(job: Job) -> list[str]:
    classes = (node for node in _source(job, "engine/arg_utils.py").body if isinstance(node, ast.ClassDef))
    lines = (line for node in classes if node.name in ("EngineArgs", "AsyncEngineArgs") for line in node.body)
    return [ast.unparse(line.target) for line in lines if isinstance(line, ast.AnnAssign)]


def _source(job: Job, file: str) -> ast.Module:
    """Parse a file of the engine, whose import needs a GPU node. Return nothing if the nodes may have another."""
    spec = None if uses_other_python(job) else importlib.util.find_spec(job.engine.name)
    path = Path(spec.origin).parent / file if spec and spec.origin else None
    return ast.parse(path.read_bytes() if path and path.exists() else "")


def unsupported(job: Job, features: Iterable[str], model: Model | None = None) -> str | None:
    for feature in sorted(features):
        if feature not in _features_of(job.engine.name, job.workdir):
            able = [name for name in _BUILT_IN if feature in _features_of(name, job.workdir)]
            fix = "Leave it out" if feature != "images" else "Send the text alone with image_column: false"
            if job.engine.name not in _BUILT_IN:
                fix += ", add it to the engine's `features`"
            return f"The {job.engine.name} engine cannot do '{feature}'. {fix}, or use --engine {' or '.join(able)}."
        if model and feature in model.lacks:
            return f"The model {job.model} cannot take {feature}: {_MODEL_LACKS[feature]}."
    return None


def _features_of(name: str, workdir: Path) -> frozenset[str]:
    engine = engine_class(name, workdir)
    features = frozenset(engine.features) | (TOKENIZER_FEATURES if engine.takes_token_ids else frozenset())
    if engine.takes_token_ids and features >= {"complete", "prompt_logprobs"}:
        features |= {"loglikelihood"}
    # With token ids, a call is forced through a schema.
    return (
        features | {"tool_choice"} if ("json_schema" if engine.takes_token_ids else "tools") in features else features
    )
