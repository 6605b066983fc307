"""Chooses the parsers for a model's reasoning and tool calls, and gives each engine its own names for them."""

import ast
import re
from pathlib import Path
from typing import Any

from msgspec import structs

from hpcbatch.engines.models.fetching import read_json, tokenizer_folder
from hpcbatch.engines.models.reasoning import REASONING_FORMATS
from hpcbatch.engines.models.resolve import is_rendered_by_vllm, reasoning_format, template_text
from hpcbatch.engines.models.tool_calls import TOOL_FORMATS
from hpcbatch.engines.sources import engine_source
from hpcbatch.errors import JobError, suggest
from hpcbatch.spec.engine_traits import BUILT_IN_ENGINES
from hpcbatch.spec.job import Job, named_parser
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.section import TaskName
from hpcbatch.spec.work import SERVER, Model

# Where each engine lists its parsers: a file of its package, and a dict in that file.
_PARSER_TABLES = {
    ("vllm", "reasoning_parser"): ("reasoning/__init__.py", "_REASONING_PARSERS_TO_REGISTER"),
    ("vllm", "tool_parser"): ("tool_parsers/__init__.py", "_TOOL_PARSERS_TO_REGISTER"),
    ("sglang", "reasoning_parser"): ("srt/parser/reasoning_parser.py", "DetectorMap"),
    ("sglang", "tool_parser"): ("srt/function_call/function_call_parser.py", "ToolCallParserEnum"),
}
# Families whose reasoning only an engine's own parser reads: a sign in the architecture or the template, and vLLM's.
_OTHER_REASONING = {"KimiK3": "kimi_k3", "ErgoFor": "ergo", "HYV4": "hy_v4", "<mm:think>": "minimax_m3"}
# transformers has no parsers of its own, and takes the formats' names.
_FOR_TRANSFORMERS = {
    "reasoning_parser": {"qwen3": "think", "deepseek_r1": "think"} | {name: name for name in REASONING_FORMATS},
    "tool_parser": {name: name for name, each in TOOL_FORMATS.items() if each.transformers or each.pattern},
}


def with_parsers(job: Job, model: Model, task: TaskName, plan: Plan) -> Model:
    """Return the model with the formats that apply. Before format 3, the default was to have no parser."""
    may_choose = task == "chat" and not plan.has_old_rules
    engine, folder = job.engine.name, Path(model.location)
    reasoning = tools = None
    if engine == "transformers":
        reasoning, tools = (_FOR_TRANSFORMERS[key].get(getattr(job, key)) for key in _FOR_TRANSFORMERS)
    if may_choose and job.reasoning_parser is None:
        reasoning = (
            SERVER if job.engine.traits.is_server else reasoning_format(job, folder) if model.has_files else None
        )
        if model.has_files and not reasoning:
            _refuse_other_reasoning(job, folder)
    may_call = ("tools" in plan.features or job.program) and "tools" not in model.lacks
    if may_choose and job.tool_parser is None and may_call and model.has_files and engine in BUILT_IN_ENGINES:
        tools = _tool_format(job, folder)
        if not (tools or job.program or job.tool_choice not in (None, "auto")):
            raise JobError(
                f"No parser of the {engine} engine is known to fit the tool calls of {job.model}, so they would stay "
                "in generated_text. Name one in tool_parser, or force a call with tool_choice: required on vLLM or "
                "SGLang. To keep the calls as text: --set tool_parser=none"
            )
    return structs.replace(model, reasoning_format=reasoning, tool_format=tools)


def _refuse_other_reasoning(job: Job, folder: Path) -> None:
    text = f"{read_json(folder / 'config.json').get('architectures')} {template_text(job, folder)}"
    if parser := next((parser for sign, parser in _OTHER_REASONING.items() if sign in text), None):
        raise JobError(
            f"{job.model} marks its reasoning in a way that `auto` does not read. On vLLM, add --set "
            f"reasoning_parser={parser}. To leave the reasoning in generated_text: --set reasoning_parser=none"
        )


def _tool_format(job: Job, folder: Path) -> str | None:
    """Return None also if the job's engine cannot read it."""
    text = template_text(job, tokenizer_folder(job, folder)) or ""
    if is_rendered_by_vllm(job, folder):
        text = "".join(read_json(folder / "config.json").get("architectures") or ())
    name = next((name for name, each in TOOL_FORMATS.items() if re.search(each.sign, text)), None)
    return name if name and (TOOL_FORMATS[name].pattern or _tool_parser(job, name)) else None


def _tool_parser(job: Job, tool_format: str) -> str | None:
    if job.engine.name == "transformers":
        return tool_format if TOOL_FORMATS[tool_format].transformers else None
    return _if_known(job, "tool_parser", getattr(TOOL_FORMATS[tool_format], job.engine.name, None))


def _if_known(job: Job, key: str, parser: str | None) -> str | None:
    """An older release of the engine may lack it."""
    known = _parser_names(job, key)
    return parser if not known or parser in known else None


def engine_parsers(job: Job, model: Model) -> dict[str, Any]:
    """Return the fields of EngineConfig."""
    reasoning, tools = named_parser(job.reasoning_parser), named_parser(job.tool_parser)
    if found := REASONING_FORMATS.get(model.reasoning_format or ""):
        reasoning = _if_known(job, "reasoning_parser", found.parsers.get(job.engine.name))
    if job.engine.name == "vllm" and model.reasoning_format == "mistral" and _lacks_mistrals_tokenizer(job, model):
        reasoning = None
    if model.tool_format:
        tools = _tool_parser(job, model.tool_format)
    return {"reasoning_parser": SERVER if model.reasoning_format == SERVER else reasoning, "tool_parser": tools}


def _lacks_mistrals_tokenizer(job: Job, model: Model) -> bool:
    """In vLLM 0.26, Mistral's reasoning parser takes no other."""
    source = ast.unparse(engine_source(job, "reasoning/mistral_reasoning_parser.py"))
    return "must be an instance of MistralTokenizer" in source and not is_rendered_by_vllm(job, model.location)


def check_parsers(job: Job) -> None:
    for key in _FOR_TRANSFORMERS:
        if (parser := named_parser(getattr(job, key))) and (known := _parser_names(job, key)) and parser not in known:
            hint = suggest(parser, ["auto", "none", *known])
            raise JobError(f"{key}: the {job.engine.name} engine has no parser '{parser}'. {hint}")


def _parser_names(job: Job, key: str) -> list[str] | None:
    """Return None where they are not known here."""
    if job.engine.name in ("openai", "transformers"):
        return [SERVER] if job.engine.name == "openai" else list(_FOR_TRANSFORMERS[key])
    table = _PARSER_TABLES.get((job.engine.name, key))
    if not table or f"{key}_plugin" in job.engine.args:
        return None
    for node in ast.walk(engine_source(job, table[0])):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target) == table[1]:
                return [str(name.value) for name in node.value.keys if isinstance(name, ast.Constant)]
    return None
