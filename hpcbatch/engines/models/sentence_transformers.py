"""What a folder of sentence-transformers asks for, in its old layout or its new one, and which engine can give that."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcbatch.engines.models.fetching import embedding_modules, read_json
from hpcbatch.errors import JobError
from hpcbatch.spec.job import Job
from hpcbatch.spec.section import TaskName
from hpcbatch.spec.work import TextSettings, context_key

_MODES = ("mean", "cls", "lasttoken")
_STEPS = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
_NO_LIMIT = 10**9  # A tokenizer without a limit saves a number larger than this.
# With these, the library would load the model or process a text in a way that no engine here does.
_OTHER_OPTIONS = ("processing_kwargs", "model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path")
_OWN_ENGINE = "Choose another model, or call sentence-transformers from an engine of your own."


@dataclass(frozen=True)
class Pooling:
    mode: str  # Several are joined by +.
    normalizes: bool
    includes_prompt: bool
    dense_layers: list[dict[str, Any]]


def pooling_of(folder: Path) -> Pooling | None:
    """Return None for a model without modules.json, or with other steps than the usual ones."""
    modules = [each for each in embedding_modules(folder) if not each["type"].endswith(".Dropout")]
    kinds = [re.sub(r"^sentence_transformers\..*\.", "", each["type"]) for each in modules]
    if not _STEPS.fullmatch(" ".join(kinds)):
        return None
    config = read_json(folder / modules[1]["path"] / "config.json")
    flagged = [key.split("_", 2)[2] for key, value in config.items() if key.startswith("pooling_mode_") and value]
    modes = config.get("pooling_mode") or [re.sub("_tokens?$", "", each) for each in flagged]
    dense = [read_json(folder / each["path"] / "config.json") for each in embedding_modules(folder, "Dense")]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    return Pooling(mode, "Normalize" in kinds, config.get("include_prompt", True), dense)


def read_transformer_settings(folder: Path) -> dict[str, Any]:
    """The first releases named the file after the architecture."""
    return next(map(read_json, sorted(folder.glob("sentence_*_config.json"))), {})


def text_settings(job: Job, folder: Path, task: TaskName) -> TextSettings:
    tokenizer = read_json(folder / "tokenizer_config.json")
    bos = tokenizer.get("bos_token") or tokenizer.get("cls_token") or ""
    bos = bos["content"] if isinstance(bos, dict) else bos
    if task not in ("embed", "score"):
        return TextSettings(bos)
    own, whole = read_transformer_settings(folder), read_json(folder / "config_sentence_transformers.json")
    prompts = whole.get("prompts") or {}
    # A template that starts with one of the model's prompts has chosen that one.
    written = max(
        (each for each in prompts.values() if each and (job.prompt or "").startswith(each)), key=len, default=""
    )
    prefix = "" if written else prompts.get(whole.get("default_prompt_name")) or ""
    longest, pooling = own.get("max_seq_length") or tokenizer.get("model_max_length") or _NO_LIMIT, pooling_of(folder)
    return TextSettings(
        bos,
        longest=int(longest) if longest < _NO_LIMIT and context_key(job) not in job.engine.args else None,
        prefix=prefix,
        unpooled=written or prefix if pooling and not pooling.includes_prompt and pooling.mode != "lasttoken" else "",
        lower_case=bool(own.get("do_lower_case")),
        dimensions=whole.get("truncate_dim"),
    )


def check_modules(job: Job, folder: Path, task: TaskName, text: TextSettings) -> None:
    """Refuse a model for which the job's engine would give other results than sentence-transformers."""
    engine, own = job.engine.name, read_transformer_settings(folder)
    if task == "score":
        steps = [each["type"].rpartition(".")[2] for each in embedding_modules(folder)]
        if steps not in ([], ["Transformer"]):
            raise JobError(f"{job.model} has the steps {', '.join(steps)}, and only the first would run. {_OWN_ENGINE}")
    if option := next(filter(own.get, _OTHER_OPTIONS), None):
        raise JobError(f"{job.model} sets {option} for sentence-transformers, which would be ignored. {_OWN_ENGINE}")
    if task == "score" or (engine == "vllm" and "pooler_config" in job.engine.args):
        return
    if not embedding_modules(folder):
        raise JobError(
            f"{folder} has no modules.json, which says how the model pools its tokens. If the model has that file, "
            "download all of it. If not, use --engine vllm, and name the pooling, as in "
            "--set engine.args.pooler_config.pooling_type=MEAN (or CLS or LAST)."
        )
    if "message" in (own.get("modality_config") or ()):
        raise JobError(f"{job.model} puts each text through a chat template, which would be left out. {_OWN_ENGINE}")
    pooling, architecture = pooling_of(folder), str(read_json(folder / "config.json").get("architectures"))
    if pooling is None or pooling.mode not in _MODES or any(each.get("use_residual") for each in pooling.dense_layers):
        steps = [each["type"].rpartition(".")[2] for each in embedding_modules(folder)]
        what = (
            f"pools by {pooling.mode}"
            if pooling and pooling.mode not in _MODES
            else f"has the steps {', '.join(steps)}"
        )
        raise JobError(
            f"{job.model} {what}, which no built-in engine does as sentence-transformers does. {_OWN_ENGINE}"
        )
    # SGLang goes by the architecture, and not by the model's files.
    by_sglang = "cls" if re.search(r"'(Bert|(XLM)?Roberta)", architecture) else "lasttoken"
    obstacles = {
        "has Dense layers": ["transformers", "sglang"] if pooling.dense_layers else [],
        "leaves its prompt out of the pooling": ["vllm", "sglang"] if text.unpooled else [],
        f"pools by {pooling.mode}": ["sglang"] if pooling.mode != by_sglang else [],
        "does not scale its vectors to length 1": [] if pooling.normalizes else ["sglang"],
    }
    able = [name for name in ("vllm", "transformers") if not any(name in each for each in obstacles.values())]
    if obstacle := next((each for each, engines in obstacles.items() if engine in engines), None):
        fix = f"Use --engine {' or '.join(able)}." if able else _OWN_ENGINE
        raise JobError(f"{job.model} {obstacle}, so the {engine} engine would give other embeddings. {fix}")
