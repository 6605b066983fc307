"""Finds the model's files before queueing, so that the nodes need no network."""

import json
import os
from pathlib import Path
from typing import Any

from hpcbatch.errors import JobError, describe
from hpcbatch.spec.job import Job, locate
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.work import Model

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_WEIGHTS = (".safetensors", ".bin")
_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


def resolve_model(job: Job, pinned_revision: str | None = None) -> Model:
    folder = locate(job, job.model)
    if folder.is_dir():
        revision, fingerprint = None, _fingerprint(folder)
    elif job.model.startswith((".", "/", "~")) or job.model.count("/") > 1:
        raise JobError(f"There is no model folder at {folder}. 'model' takes a folder or a Hub name.")
    else:
        folder = _snapshot(job, job.revision or pinned_revision)
        revision, fingerprint = folder.name, None
    if not (folder / "config.json").exists():
        raise JobError(f"{folder} has no config.json. 'model' takes a model in the Hugging Face layout.")
    generation = _read_json(folder / "generation_config.json")
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    return Model(os.path.abspath(folder), revision, fingerprint, _template_checksum(job, folder), defaults)


def _snapshot(job: Job, revision: str | None) -> Path:
    """A whole copy in the cache is used without asking the Hub."""
    from huggingface_hub import errors, snapshot_download

    cache = job.engine.args.get("download_dir") or job.env.get("HF_HUB_CACHE")
    if not cache and "HF_HOME" in job.env:
        cache = os.path.join(job.env["HF_HOME"], "hub")

    def fetch(weights: str, offline: bool) -> Path:
        folder = snapshot_download(
            job.model,
            revision=revision,
            cache_dir=locate(job, str(cache)) if cache else None,
            allow_patterns=[f"*{suffix}" for suffix in (*_SMALL_FILES, weights)],
            # Many repositories hold the weights again, in other formats.
            ignore_patterns=["*/*.json", "*/*.safetensors", "*/*.bin", "*/*.model", "consolidated*"],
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
            if _is_whole(folder) or job.engine.args.get("load_format") == "dummy":
                return folder
    raise JobError(
        f"Cannot get the model {job.model}: {failure}. Check its name; without a network, "
        f"run `hf download {job.model}` where there is one, or give a folder."
    )


def _is_whole(folder: Path) -> bool:
    present = {path.name for path in folder.iterdir() if path.exists()}
    has_tokenizer = any(name.startswith(("tokenizer.", "vocab.")) or "tiktoken" in name for name in present)
    if not (has_tokenizer and {"config.json", "tokenizer_config.json"} <= present):
        return False
    for weights in ("model.safetensors", "pytorch_model.bin"):
        parts = set(_read_json(folder / f"{weights}.index.json").get("weight_map", {}).values())
        if weights in present or (parts and parts <= present):
            return True
    return False


def _fingerprint(folder: Path) -> str:
    """Weights are sampled, not read whole: training changes all of them, and they can fill a terabyte."""
    digests = []
    for path in sorted(folder.iterdir()):
        if path.suffix in _WEIGHTS or path.name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            size = path.stat().st_size
            with path.open("rb") as file:
                if path.suffix in _WEIGHTS:
                    data = b"".join(os.pread(file.fileno(), 1 << 16, size * step // 32) for step in range(32))
                else:
                    data = file.read()
            digests.append(f"{path.name} {size} {checksum(data)}")
    return checksum("\n".join(digests).encode())


def _template_checksum(job: Job, folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return checksum(path.read_bytes())
    for name in ("tokenizer_config.json", "chat_template.json"):
        if template := _read_json(folder / name).get("chat_template"):
            return checksum((template if isinstance(template, str) else json.dumps(template)).encode())
    if "tokenizer" in job.engine.args:
        return None
    raise JobError(f"The model {job.model} has no chat template. Use its instruct or chat version.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise JobError(f"{path} is not a JSON object ({error}). Download or save the model again.") from None
