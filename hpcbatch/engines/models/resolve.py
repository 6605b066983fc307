"""Pins the job's model, and reads from its files what the run depends on."""

import json
import os
import re
from pathlib import Path
from typing import Any, cast

from hpcbatch.engines.models.abilities import check_task, made_for, takes_images
from hpcbatch.engines.models.adapters import check_adapter
from hpcbatch.engines.models.fetching import (
    WEIGHTS,
    added_tokens,
    fetch_helpers,
    fetch_settings,
    find,
    is_whole,
    read_json,
    tokenizer_folder,
    weight_bytes,
)
from hpcbatch.engines.models.head import read_head
from hpcbatch.engines.models.reasoning import REASONING_FORMATS
from hpcbatch.engines.models.sentence_transformers import check_modules, text_settings
from hpcbatch.engines.models.speech import audio_input, check_language, takes_audio
from hpcbatch.errors import JobError
from hpcbatch.spec.engine_traits import BUILT_IN_ENGINES
from hpcbatch.spec.job import Job, locate
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.sampling import SAMPLING_TASKS
from hpcbatch.spec.section import TaskName
from hpcbatch.spec.work import Model, other_tokenizer

_SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_DEFINING_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "adapter_config.json")
_TEMPLATE_OPTIONS = {"continue_final_message", "add_generation_prompt"}  # transformers' own, for any template
# vLLM builds these architectures' prompts in Python. A test compares the list with vLLM's source.
RENDERED_IN_PYTHON = re.compile(r"DeepseekV(32|4)|KimiK3|MoonshotKimia|Inkling|HYV4|Alpamayo2|Qwen4Moe|ErgoFor")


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


def likely_task(job: Job, folder: Path) -> TaskName:
    """Return what the model is made for. A language model without any chat template is a base model."""
    can_chat = template_text(job, folder) or is_rendered_by_vllm(change_job(job, {"engine": "vllm"}), folder)
    return "complete" if (task := made_for(folder)) == "chat" and not can_chat else task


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


def resolve_model(
    job: Job, pinned: Model | None = None, task: TaskName = "chat", with_weights: bool = True, resumes: bool = False
) -> Model:
    """`pinned` is what the run, or the run to reuse, started with. A run that resumes is not refused for its model."""
    folder, revision = _find_model(job, pinned, with_weights)
    if revision and not resumes:
        fetch_settings(job, folder)
    if pinned is None:
        check_task(job, folder, task)
    fetch_helpers(job, with_weights)
    # A run that began before format 3 has no text settings, and goes on with the defaults that it had.
    old = pinned if resumes and pinned and pinned.text is None else None
    text = text_settings(job, folder, task)
    if task in ("embed", "score") and job.engine.name in BUILT_IN_ENGINES and not old:
        check_modules(job, folder, task, text)
    if task == "score" and all(
        re.search(f"['\"]{role}['\"]", str(saved_template(folder))) for role in ("query", "document")
    ):
        raise JobError(
            f"{job.model} joins the query and the document by a chat template of its own. Write that text out in "
            "`prompt`, and set task: classify."
        )
    if task == "transcribe" and job.engine.name in BUILT_IN_ENGINES:
        check_language(job, folder)
    defaults = old.sampling_defaults if old else _sampling_defaults(job, folder) if task in SAMPLING_TASKS else {}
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
        sampling_defaults=defaults,
        lacks=lacks,
        lora=_adapter(job, pinned.lora if pinned else None) if job.lora else None,
        head=read_head(job, folder, task) if task in ("classify", "score") else None,
        audio=audio_input(folder),
        text=None if old else text,
    )


def _sampling_defaults(job: Job, folder: Path) -> dict[str, Any]:
    """vLLM applies its two arguments for these only in its server, so they are applied here."""
    source = job.engine.args.get("generation_config", "auto")
    overrides = job.engine.args.get("override_generation_config") or {}
    path = (folder if source in ("auto", "vllm") else locate(job, str(source))) / "generation_config.json"
    if source not in ("auto", "vllm") and not path.exists():
        raise JobError(f"engine.args.generation_config: there is no {path}. Name its folder, or vllm for no defaults.")
    ignored = ["preferred_sampling_params"] if "preferred_sampling_params" in job.engine.args else []
    if not (isinstance(overrides, dict) and overrides.keys() <= set(_SAMPLING_KEYS)):
        ignored.append("override_generation_config")
    if ignored:
        raise JobError(f"engine.args.{ignored[0]} would be ignored. Put its settings in 'sampling'.")
    has_none = source == "vllm" or job.engine.args.get("sampling_defaults") == "openai"  # The latter is SGLang's.
    generation = ({} if has_none else read_json(path)) | cast(dict[str, Any], overrides)
    return {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}


def _adapter(job: Job, pinned: Model | None) -> Model:
    folder, revision = find(job, "lora", pinned.revision if pinned else None)
    if not is_whole(folder, "lora"):
        raise JobError(f"{folder} is not a LoRA adapter: it needs adapter_config.json and adapter_model.safetensors.")
    if pinned is None:
        check_adapter(job, folder)
    return Model(os.path.abspath(folder), revision, _fingerprint(folder))


def _fingerprint(folder: Path) -> str:
    """It is part of each request's hash, so changing it needs a migration. digests.py tells more models apart."""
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


def template_text(job: Job, folder: Path) -> str | None:
    template = job.chat_template or saved_template(folder)
    return template if isinstance(template, str | None) else json.dumps(template)


def reasoning_format(job: Job, folder: Path) -> str | None:
    """Return the name of the format in which this model may reason.

    The vocabulary alone says little: Qwen3's models that never think have its tokens too.
    """
    files = tokenizer_folder(job, folder)
    text = f"{job.chat_template} {saved_template(files)}"
    if is_rendered_by_vllm(job, folder):
        text += " ".join(added_tokens(files))
    name = next((name for name, each in REASONING_FORMATS.items() if re.search(each.sign, text)), None)
    return "think_as_text" if name == "think" and not {"<think>", "</think>"} <= added_tokens(files) else name


def _chat_template(job: Job, folder: Path) -> str | None:
    if other_tokenizer(job.engine.args) and not job.chat_template:
        return None
    text = template_text(job, folder)
    if is_rendered_by_vllm(job, folder):
        return text
    if text is None:
        if is_rendered_by_vllm(change_job(job, {"engine.name": "vllm", "engine.url": None}), folder):
            raise JobError(f"The model {job.model} has no chat template. Use --engine vllm, or set chat_template.")
        raise JobError(
            f"The model {job.model} has no chat template. Use its instruct or chat version, or set chat_template. "
            "For a base or embedding model, set task: complete or task: embed."
        )
    if unused := job.chat_template_kwargs.keys() - set(re.findall(r"\w+", text)) - _TEMPLATE_OPTIONS:
        raise JobError(f"The chat template does not use '{min(unused)}'. Remove it from chat_template_kwargs.")
    return text


def saved_template(folder: Path) -> Any:
    """Return text, or a list of named templates. An image model's processor has the one that handles images."""
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8")
    configs = (read_json(folder / name) for name in ("chat_template.json", "tokenizer_config.json"))
    return next(filter(None, (config.get("chat_template") for config in configs)), None)
