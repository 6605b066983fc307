"""Finds the model's files before queueing, so that the nodes need no network."""

import json
import os
import re
from pathlib import Path
from typing import Any

from hpcbatch.errors import JobError, describe
from hpcbatch.spec.job import Job, Task, hub_cache, locate
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.work import Model

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_WEIGHTS = (".safetensors", ".bin")
_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_DEFINING_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "adapter_config.json")


def resolve_model(job: Job, pinned: Model | None = None, task: Task = "chat") -> Model:
    """`pinned` is what the run started with."""
    folder, revision = _find(job, "model", job.revision or (pinned.revision if pinned else None))
    if not (folder / "config.json").exists():
        raise JobError(
            f"{folder} has no config.json. 'model' takes a model in the Hugging Face layout, and 'lora' an adapter."
        )
    if task == "embed" and job.engine.name == "transformers" and pooling_of(folder) is None:
        raise JobError(
            "The transformers engine embeds with sentence-transformers models that pool by the mean, the first or "
            f"the last token, and {job.model} is none. Choose another model, or use --engine vllm."
        )
    if task == "embed" and job.engine.name == "sglang" and (pooling_of(folder) or [""])[0] == "mean":
        raise JobError(
            f"{job.model} pools by the mean, and SGLang would take one token's state instead, which gives other "
            "embeddings. Use --engine vllm or transformers."
        )
    generation = {} if task == "embed" else read_json(folder / "generation_config.json")
    template = _chat_template(job, folder) if task == "chat" else None
    config = read_json(folder / "config.json")
    sees = any(re.search("vis|image", key) for key in config) or any(folder.glob("*processor_config.json"))
    return Model(
        location=os.path.abspath(folder),
        revision=revision,
        fingerprint=None if revision else _fingerprint(folder),
        chat_template=checksum(template.encode()) if template else None,
        sampling_defaults={key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None},
        lacks=["images"] * (not sees) + ["tools"] * bool(template and "tools" not in template),
        lora=_adapter(job, pinned.lora if pinned else None) if job.lora else None,
    )


def _adapter(job: Job, pinned: Model | None) -> Model:
    folder, revision = _find(job, "lora", pinned.revision if pinned else None)
    if not _is_whole(folder, "lora"):
        raise JobError(f"{folder} is no LoRA adapter: it needs adapter_config.json and adapter_model.safetensors.")
    return Model(os.path.abspath(folder), revision, _fingerprint(folder))


def _find(job: Job, key: str, revision: str | None) -> tuple[Path, str | None]:
    """The folder, and its commit if it is from the Hub."""
    name = getattr(job, key)
    if (folder := locate(job, name)).is_dir():
        return folder, None
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise JobError(f"There is no {key} folder at {folder}. '{key}' takes a folder or a Hub name.")
    folder = _snapshot(job, key, revision)
    return folder, folder.name


def _snapshot(job: Job, key: str, revision: str | None) -> Path:
    """A whole copy in the cache is used without asking the Hub."""
    from huggingface_hub import errors, snapshot_download

    name, download_dir = getattr(job, key), job.engine.args.get("download_dir")

    def fetch(weights: str, offline: bool) -> Path:
        folder = snapshot_download(
            name,
            revision=revision,
            cache_dir=locate(job, str(download_dir)) if download_dir else hub_cache(job),
            allow_patterns=[f"*{suffix}" for suffix in (*_SMALL_FILES, weights)],
            # Many repositories hold the weights again, in other formats. Folders such as 1_Pooling/ are needed.
            ignore_patterns=[f"[!0-9]*/*{suffix}" for suffix in (".json", ".model", *_WEIGHTS)] + ["consolidated*"],
            local_files_only=offline,
        )
        return Path(str(folder))

    failure = "it has no weights in the safetensors or bin format"
    for offline in (True, False):
        for weights in _WEIGHTS:
            try:
                folder = fetch(weights, offline)
            except errors.GatedRepoError:
                failure = "it is gated. Accept its terms on the Hub, and log in with `hf auth login`"
                break
            except Exception as error:  # The Hub's client, and its HTTP library, raise many kinds.
                if not hasattr(error, "snapshot_path"):
                    failure = " ".join(describe(error).split())[:300].rstrip(".")
                    break
                folder = Path(error.snapshot_path)  # The cache lacks a file, perhaps one that is not needed.
            if _is_whole(folder, key) or job.engine.args.get("load_format") == "dummy":
                return folder
    raise JobError(
        f"Cannot get the {key} {name}: {failure}. Check its name; without a network, "
        f"run `hf download {name}` where there is one, or give a folder."
    )


def _is_whole(folder: Path, key: str) -> bool:
    present = {path.name for path in folder.iterdir() if path.exists()}
    if key == "lora":
        return "adapter_config.json" in present and any(f"adapter_model{suffix}" in present for suffix in _WEIGHTS)
    if not all((folder / module["path"]).is_dir() for module in embedding_modules(folder, "Pooling")):
        return False
    has_tokenizer = any(name.startswith(("tokenizer.", "vocab.")) or "tiktoken" in name for name in present)
    if not (has_tokenizer and {"config.json", "tokenizer_config.json"} <= present):
        return False
    for weights in ("model.safetensors", "pytorch_model.bin"):
        parts = set(read_json(folder / f"{weights}.index.json").get("weight_map", {}).values())
        if weights in present or (parts and parts <= present):
            return True
    return False


def _fingerprint(folder: Path) -> str:
    """Weights are sampled, not read whole: training changes all of them, and they can fill a terabyte."""
    digests = []
    for path in sorted(folder.iterdir()):
        if path.suffix in _WEIGHTS or path.name in _DEFINING_FILES:
            size = path.stat().st_size
            with path.open("rb") as file:
                if path.suffix in _WEIGHTS:
                    data = b"".join(os.pread(file.fileno(), 1 << 16, size * step // 32) for step in range(32))
                else:
                    data = file.read()
            digests.append(f"{path.name} {size} {checksum(data)}")
    return checksum("\n".join(digests).encode())


def _chat_template(job: Job, folder: Path) -> str | None:
    template = job.chat_template or saved_template(folder)
    if "tokenizer" in job.engine.args and not job.chat_template:
        return None
    if template is None:
        raise JobError(
            f"The model {job.model} has no chat template. Use its instruct or chat version, or set chat_template. "
            "For a base or embedding model, set task: complete or task: embed."
        )
    text = template if isinstance(template, str) else json.dumps(template)
    for name in job.chat_template_kwargs.keys() - set(re.findall(r"\w+", text)):
        raise JobError(f"The chat template does not use '{name}'. Remove it from chat_template_kwargs.")
    return text


def saved_template(folder: Path) -> Any:
    """Text, or a list of named templates. An image model's processor has the one that knows about images."""
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8")
    configs = (read_json(folder / name) for name in ("chat_template.json", "tokenizer_config.json"))
    return next(filter(None, (config.get("chat_template") for config in configs)), None)


def lora_rank(folder: Path) -> int:
    config = read_json(folder / "adapter_config.json")
    return int(max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()]))


def embedding_modules(folder: Path, kind: str = "") -> list[dict[str, Any]]:
    """The steps that sentence-transformers applies, or those of one kind."""
    modules = json.loads(path.read_bytes()) if (path := folder / "modules.json").exists() else []
    return [module for module in modules if module["type"].endswith(kind)]


def pooling_of(folder: Path) -> tuple[str, bool] | None:
    """The mode, and whether vectors get length 1. None if there is more to it than that."""
    kinds = {module["type"].rpartition(".")[2]: module["path"] for module in embedding_modules(folder)}
    if "Pooling" not in kinds or kinds.keys() - {"Transformer", "Pooling", "Normalize"}:
        return None
    config = read_json(folder / kinds["Pooling"] / "config.json")
    flagged = [key.split("_", 2)[2] for key, value in config.items() if key.startswith("pooling_mode_") and value]
    mode = config.get("pooling_mode") or "+".join(re.sub("_tokens?$", "", each) for each in flagged)
    return (mode, "Normalize" in kinds) if mode in ("mean", "cls", "lasttoken") else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise JobError(f"{path} is not a JSON object ({error}). Download or save the model again.") from None
