"""From an engine's name to its class, and what can be checked of it before queueing."""

import importlib
import importlib.util
import sys
from pathlib import Path

from hpcbatch.engines.base import Engine
from hpcbatch.errors import JobError, describe, suggest
from hpcbatch.spec.job import Job

# These modules import their engine only when it starts, so a login node can load them.
_BUILT_IN = {
    "vllm": "hpcbatch.engines.vllm:VllmEngine",
    "transformers": "hpcbatch.engines.transformers:TransformersEngine",
    "openai": "hpcbatch.engines.openai:OpenAIEngine",
}
_PACKAGES = {"vllm": ["vllm"], "transformers": ["torch", "transformers"]}
_OPENAI_ARGS = ("timeout", "max_retries", "extra_body")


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
        raise JobError(f"{name} is no engine: make it a subclass of hpcbatch.engines.Engine.")
    return found


def check_engine(job: Job) -> None:
    name = job.engine.name
    for package in _PACKAGES.get(name, []):
        if importlib.util.find_spec(package) is None:
            raise JobError(
                f"The {name} engine needs the package {package}, which is not installed. Install hpcbatch "
                f"with its extra, as in pip install '.[{name}]', or choose another engine with --engine."
            )
    if name == "vllm" and (job.sampling.temperature or 0) > 2:
        raise JobError(f"vLLM takes a temperature of at most 2, not {job.sampling.temperature:g}. Lower it.")
    if name == "openai":
        for arg in job.engine.args.keys() - _OPENAI_ARGS:
            raise JobError(f"The openai engine has no argument '{arg}'. {suggest(arg, _OPENAI_ARGS)}")
