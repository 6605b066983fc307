"""Pins the job's model, and reads from its files what the run depends on."""

import json
import os
import re
from pathlib import Path
from typing import Any

from hpcbatch.engines.models.abilities import check_task, takes_images
from hpcbatch.engines.models.fetching import (
    WEIGHTS,
    embedding_modules,
    fetch_helpers,
    find,
    is_whole,
    read_json,
    weight_bytes,
)
from hpcbatch.engines.models.head import read_head
from hpcbatch.engines.models.speech import audio_input, check_language, takes_audio
from hpcbatch.errors import JobError
from hpcbatch.spec.job import GENERATING, Job, Task
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.resources import BUILT_IN_ENGINES
from hpcbatch.spec.work import Model, other_tokenizer

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_DEFINING_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "adapter_config.json")
_TEMPLATE_OPTIONS = {"continue_final_message", "add_generation_prompt"}  # transformers' own, for any template
# vLLM builds these architectures' prompts in Python. A test compares the list with vLLM's source.
RENDERED_IN_PYTHON = re.compile(r"DeepseekV(32|4)|KimiK3|MoonshotKimia|Inkling|HYV4|Alpamayo2")


def is_rendered_by_vllm(job: Job, model: str | Path) -> bool:
    """Whether the prompts come from vLLM's own code, and not from a Jinja template."""
    if job.engine.name != "vllm" or job.chat_template:
        return False
    if (mode := job.engine.args.get("tokenizer_mode", "auto")) != "auto":
        return mode not in ("hf", "slow")
    if RENDERED_IN_PYTHON.search(str(read_json(Path(model, "config.json")).get("architectures"))):
        return True
    # vLLM takes a folder with both Mistral's weights and Mistral's tokenizer to be in Mistral's own format.
    folder = Path(other_tokenizer(job.engine.args) or model)
    has_tokenizer = (folder / "tekken.json").exists() or any(folder.glob("tokenizer.model.v*"))
    return has_tokenizer and any(folder.glob("consolidated*.safetensors"))


def model_outline(job: Job, pinned: Model | None) -> tuple[Path, int | None]:
    folder, revision = _find_model(job, pinned, with_weights=False)
    return folder, weight_bytes(job, folder, revision)


def _find_model(job: Job, pinned: Model | None, with_weights: bool) -> tuple[Path, str | None]:
    folder, revision = find(job, "model", job.revision or (pinned.revision if pinned else None), with_weights)
    if not (folder / "config.json").exists():
        raise JobError(
            f"{folder} has no config.json. 'model' takes a model in the Hugging Face layout, and 'lora' an adapter."
        )
    return folder, revision


def resolve_model(job: Job, pinned: Model | None = None, task: Task = "chat", with_weights: bool = True) -> Model:
    """`pinned` is what the run started with."""
    folder, revision = _find_model(job, pinned, with_weights)
    if pinned is None:
        check_task(job, folder, task)
    fetch_helpers(job, with_weights)
    if task == "embed" and job.engine.name == "transformers" and pooling_of(folder) is None:
        raise JobError(
            "The transformers engine embeds with sentence-transformers models that pool by the mean, the first or "
            f"the last token, and {job.model} is not one. Choose another model, or use --engine vllm."
        )
    if task == "embed" and job.engine.name == "sglang" and (pooling_of(folder) or [""])[0] == "mean":
        raise JobError(
            f"{job.model} pools by the mean, and SGLang would take one token's state instead, which gives other "
            "embeddings. Use --engine vllm or transformers."
        )
    if task == "score" and all(
        re.search(f"['\"]{role}['\"]", str(saved_template(folder))) for role in ("query", "document")
    ):
        raise JobError(
            f"{job.model} joins the query and the document by a chat template of its own. Write that text out in "
            "`prompt`, and set task: classify."
        )
    if task == "transcribe" and job.engine.name in BUILT_IN_ENGINES:
        check_language(job, folder)
    generation = read_json(folder / "generation_config.json") if task in GENERATING else {}
    may_chat = task == "chat" or (task == "classify" and (job.chat_template or saved_template(folder)))
    template = _chat_template(job, folder) if may_chat else None
    lacks = [] if takes_images(folder, job.engine.args) else ["images"]
    lacks += [] if takes_audio(folder) else ["audio"]
    if template and "tools" not in template and not is_rendered_by_vllm(job, folder):
        lacks.append("tools")
    return Model(
        location=os.path.abspath(folder),
        revision=revision,
        fingerprint=None if revision else _fingerprint(folder),
        chat_template=checksum(template.encode()) if template else None,
        sampling_defaults={key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None},
        lacks=lacks,
        lora=_adapter(job, pinned.lora if pinned else None) if job.lora else None,
        head=read_head(job, folder, task) if task in ("classify", "score") else None,
        audio=audio_input(folder),
    )


def _adapter(job: Job, pinned: Model | None) -> Model:
    folder, revision = find(job, "lora", pinned.revision if pinned else None)
    if not is_whole(folder, "lora"):
        raise JobError(f"{folder} is not a LoRA adapter: it needs adapter_config.json and adapter_model.safetensors.")
    return Model(os.path.abspath(folder), revision, _fingerprint(folder))


def _fingerprint(folder: Path) -> str:
    """Weights are sampled, not read whole: training changes all of them, and they can fill a terabyte."""
    digests = []
    for path in sorted(folder.iterdir()):
        if path.suffix in WEIGHTS or path.name in _DEFINING_FILES:
            size = path.stat().st_size
            with path.open("rb") as file:
                if path.suffix in WEIGHTS:
                    data = b"".join(os.pread(file.fileno(), 1 << 16, size * step // 32) for step in range(32))
                else:
                    data = file.read()
            digests.append(f"{path.name} {size} {checksum(data)}")
    return checksum("\n".join(digests).encode())


def _chat_template(job: Job, folder: Path) -> str | None:
    template = job.chat_template or saved_template(folder)
    if other_tokenizer(job.engine.args) and not job.chat_template:
        return None
    text = template if isinstance(template, str | None) else json.dumps(template)
    if is_rendered_by_vllm(job, folder):
        return text
    if text is None:
        if is_rendered_by_vllm(change_job(job, {"engine.name": "vllm", "engine.url": None}), folder):
            raise JobError(f"The model {job.model} has no chat template. Use --engine vllm, or set chat_template.")
        raise JobError(
            f"The model {job.model} has no chat template. Use its instruct or chat version, or set chat_template. "
            "For a base or embedding model, set task: complete or task: embed."
        )
    for name in job.chat_template_kwargs.keys() - set(re.findall(r"\w+", text)) - _TEMPLATE_OPTIONS:
        raise JobError(f"The chat template does not use '{name}'. Remove it from chat_template_kwargs.")
    return text


def saved_template(folder: Path) -> Any:
    """Return text, or a list of named templates. An image model's processor has the one that handles images."""
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8")
    configs = (read_json(folder / name) for name in ("chat_template.json", "tokenizer_config.json"))
    return next(filter(None, (config.get("chat_template") for config in configs)), None)


def lora_rank(folder: Path) -> int:
    config = read_json(folder / "adapter_config.json")
    return int(max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()]))


def pooling_of(folder: Path) -> tuple[str, bool] | None:
    """Return the pooling mode, and whether vectors are normalized. None if the model has further steps."""
    kinds = {module["type"].rpartition(".")[2]: module["path"] for module in embedding_modules(folder)}
    if "Pooling" not in kinds or kinds.keys() - {"Transformer", "Pooling", "Normalize"}:
        return None
    config = read_json(folder / kinds["Pooling"] / "config.json")
    flagged = [key.split("_", 2)[2] for key, value in config.items() if key.startswith("pooling_mode_") and value]
    mode = config.get("pooling_mode") or "+".join(re.sub("_tokens?$", "", each) for each in flagged)
    return (mode, "Normalize" in kinds) if mode in ("mean", "cls", "lasttoken") else None
