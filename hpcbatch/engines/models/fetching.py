"""Finds a model's files, or fetches them before queueing, so that the nodes need no network."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcbatch.errors import JobError, describe
from hpcbatch.spec.job import Job, hub_cache, locate
from hpcbatch.spec.work import other_tokenizer

WEIGHTS = (".safetensors", ".bin")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_OTHER_WEIGHTS = (".pt", ".pth", ".gguf", ".npz")
_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_SETTINGS_FILES = ["modules.json", "[0-9]*/config.json", "sentence_*_config.json", "config_sentence_transformers.json"]
_SETTINGS_FILES += ["generation_config.json", "chat_template.j*", "*processor_config.json"]


def find(job: Job, key: str, revision: str | None, with_weights: bool = True) -> tuple[Path, str | None]:
    """Return the folder of the job's model or LoRA adapter, and its commit if it is from the Hub."""
    name = getattr(job, key)
    if (folder := locate(job, name)).is_dir():
        if key == "model" and (folder / "config.json").exists() and "load_format" not in job.engine.args:
            _require_weights(folder)
        return folder, None
    if _is_a_path(name):
        raise JobError(f"There is no {key} folder at {folder}. '{key}' takes a folder or a Hub name.")
    folder = _snapshot(job, key, name, revision, with_weights and job.engine.args.get("load_format") != "dummy")
    return folder, folder.name


def fetch_settings(job: Job, snapshot: Path) -> None:
    """Complete a cached copy. Another program may have fetched only the files that it reads.

    A model loads without these files, and then gives other results.
    """
    from huggingface_hub import snapshot_download

    def fetch(offline: bool) -> None:
        options: dict[str, Any] = {"allow_patterns": _SETTINGS_FILES, "local_files_only": offline}
        with _without_progress_bars():
            snapshot_download(job.model, revision=snapshot.name, cache_dir=snapshot.parents[2], **options)

    # With the list of the commit's files in its cache, the Hub's client can tell offline that one is missing.
    is_listed = (snapshot.parents[1] / "trees" / f"{snapshot.name}.json").exists()
    for offline in (True, False) if is_listed else (False,):
        with contextlib.suppress(Exception):  # The Hub's client, and its HTTP library, raise many kinds.
            return fetch(offline)
    if is_listed:
        raise JobError(
            f"The cache has only part of the model {job.model}, and the Hub does not answer. Run "
            f"`hf download {job.model} --revision {snapshot.name}` where there is a network."
        )
    return None


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    were_on = not are_progress_bars_disabled()
    if were_on:
        disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            enable_progress_bars()


def fetch_helpers(job: Job, with_weights: bool) -> None:
    """Fetch another tokenizer or a draft model. The engine looks them up by name, in the cache."""
    args = job.engine.args
    draft = config.get("model") if isinstance(config := args.get("speculative_config"), dict) else None
    named = {
        "tokenizer": other_tokenizer(args),
        "draft model": draft or args.get("speculative_draft_model_path"),
    }
    for key, name in named.items():
        if isinstance(name, str) and "/" in name and not (_is_a_path(name) or locate(job, name).exists()):
            _snapshot(job, key, name, None, with_weights and key != "tokenizer")


def tokenizer_folder(job: Job, model: Path) -> Path:
    if not (name := other_tokenizer(job.engine.args)):
        return model
    return path if (path := locate(job, name)).exists() else _snapshot(job, "tokenizer", name, None, False)


def added_tokens(folder: Path) -> set[str]:
    listed = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {}).values()
    return {token["content"] for token in listed or read_json(folder / "tokenizer.json").get("added_tokens", ())}


def _is_a_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1


def _require_weights(folder: Path) -> None:
    for module in embedding_modules(folder, "Dense"):
        if not _has_weights(folder / module["path"]):
            raise JobError(f"{folder} lacks the weights in {module['path']}. Download or save the model again.")
    present = {path.name for path in folder.iterdir() if path.exists()}
    if not any(name.endswith(WEIGHTS + _OTHER_WEIGHTS) for name in present):
        raise JobError(f"{folder} holds no weights. Download or save the model again.")
    if not _has_weights(folder) and (lacking := sorted(_parts(folder, _WEIGHT_FILES[0]) - present)):
        raise JobError(f"{folder} lacks {lacking[0]}, which its index names. Download or save the model again.")


def _snapshot(job: Job, key: str, name: str, revision: str | None, with_weights: bool) -> Path:
    """A whole copy in the cache is used without asking the Hub."""
    from huggingface_hub import errors, snapshot_download

    download_dir = job.engine.args.get("download_dir")

    def fetch(weights: tuple[str, ...], offline: bool) -> Path:
        with contextlib.nullcontext() if weights else _without_progress_bars():
            folder = snapshot_download(
                name,
                revision=revision,
                cache_dir=locate(job, str(download_dir)) if download_dir else hub_cache(job),
                allow_patterns=[f"*{suffix}" for suffix in (*_SMALL_FILES, *weights)],
                # Many repositories hold the weights again, in other formats. Folders such as 1_Pooling/ are needed.
                ignore_patterns=[f"[!0-9]*/*{suffix}" for suffix in (".json", ".model", *WEIGHTS)] + ["consolidated*"],
                local_files_only=offline,
            )
        return Path(str(folder))

    lacks = "weights in the safetensors or bin format" if with_weights else "config.json, or no tokenizer"
    offline_fix = f"Check its name; without a network, run `hf download {name}` where there is one, or give a folder"
    for offline in (True, False):
        failure = f"it has no {lacks}. Choose a model in the Hugging Face layout"
        for weights in [(suffix,) for suffix in WEIGHTS] if with_weights else [()]:
            try:
                folder = fetch(weights, offline)
            except errors.GatedRepoError:
                failure = "it is gated. Accept its terms on the Hub, and log in with `hf auth login`"
                break
            except errors.RepositoryNotFoundError:
                failure = "the Hub has no model of that name. Check it; for a private one, log in with `hf auth login`"
                break
            except errors.RevisionNotFoundError:
                failure = f"it has no revision '{revision}'. Name one of its branches, tags or commits"
                break
            except Exception as error:  # The Hub's client, and its HTTP library, raise many kinds.
                if not hasattr(error, "snapshot_path"):
                    failure = f"{' '.join(describe(error).split())[:300].rstrip('.')}. {offline_fix}"
                    break
                folder = Path(error.snapshot_path)  # The cache lacks a file, perhaps one that is not needed.
                failure = f"the cache has only part of it. {offline_fix}"
            # A copy without its weights may lack small files too, so the Hub is asked.
            if is_whole(folder, key, with_weights or offline):
                return folder
    raise JobError(f"Cannot get the {key} {name}: {failure}.")


def is_whole(folder: Path, key: str, with_weights: bool = True) -> bool:
    present = {path.name for path in folder.iterdir() if path.exists()}
    if key == "lora":
        return "adapter_config.json" in present and any(f"adapter_model{suffix}" in present for suffix in WEIGHTS)
    pooling, dense = (
        [folder / each["path"] for each in embedding_modules(folder, kind)] for kind in ("Pooling", "Dense")
    )
    if not all((each / "config.json").exists() for each in pooling + dense):
        return False
    if with_weights and not all(map(_has_weights, dense)):  # vLLM would leave that layer out.
        return False
    has_tokenizer = any(name.startswith(("tokenizer.", "vocab.")) or "tiktoken" in name for name in present)
    if key != "draft model" and not (has_tokenizer and "tokenizer_config.json" in present):
        return False
    return key == "tokenizer" or ("config.json" in present and (not with_weights or _has_weights(folder)))


def _has_weights(folder: Path) -> bool:
    return bool(_weight_files(folder))


def _weight_files(folder: Path) -> list[Path]:
    """Return an empty list unless all are there."""
    for name in _WEIGHT_FILES:
        for paths in ([folder / name], [folder / part for part in _parts(folder, name)]):
            if paths and all(path.exists() for path in paths):
                return paths
    return []


def _parts(folder: Path, name: str) -> set[str]:
    return set(read_json(folder / f"{name}.index.json").get("weight_map", {}).values())


def weight_bytes(job: Job, folder: Path, revision: str | None) -> int | None:
    if paths := _weight_files(folder):
        return sum(path.stat().st_size for path in paths)
    for name in _WEIGHT_FILES:
        if total := read_json(folder / f"{name}.index.json").get("metadata", {}).get("total_size"):
            return int(total)
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if revision:
        for name in _WEIGHT_FILES:
            with contextlib.suppress(Exception):  # As many kinds as above. Not knowing the size is only a note.
                return get_hf_file_metadata(hf_hub_url(job.model, name, revision=revision)).size
    return None


def embedding_modules(folder: Path, kind: str = "") -> list[dict[str, Any]]:
    modules = json.loads(path.read_bytes()) if (path := folder / "modules.json").exists() else []
    return [module for module in modules if module["type"].endswith(kind)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise JobError(f"{path} is not a JSON object ({error}). Download or save the model again.") from None
