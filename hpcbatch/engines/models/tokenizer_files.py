"""Loads a model's tokenizer with the class that vLLM uses for it, without importing vLLM."""

import fnmatch
import functools
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcbatch.engines.models.fetching import WEIGHTS, read_json
from hpcbatch.engines.models.resolve import saved_template
from hpcbatch.spec.work import other_tokenizer

# For these model types vLLM ignores the class that tokenizer_config.json names. A test compares the list with vLLM's.
GENERIC_MODEL_TYPES = {"internlm2", "step3_vl", "step3p7", "step5", "step5_vl", "unlimited-ocr", "unlimited_ocr"}


def load_tokenizer(model: str, args: Mapping[str, Any]) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder = corrected_tokenizer(model, args) or other_tokenizer(args) or model
    is_generic = read_json(Path(folder, "config.json")).get("model_type") in GENERIC_MODEL_TYPES
    # In Mistral's own format, the tokenizer would spell out the template's control tokens as text.
    tokenizer = (PreTrainedTokenizerFast if is_generic else AutoTokenizer).from_pretrained(
        folder, trust_remote_code=bool(args.get("trust_remote_code")), mistral_format=False
    )
    if isinstance(template := saved_template(Path(folder)), str) and not isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = template
    return tokenizer


def lower_case(tokenizer: Any) -> None:
    """Make it lower the case of all but its special tokens."""
    from tokenizers import normalizers

    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])


def corrected_tokenizer(model: str, args: Mapping[str, Any]) -> str | None:
    """Return a temporary folder with the right tokenizer class, if the model's own files name a wrong one."""
    folder = Path(other_tokenizer(args) or model).absolute()
    return _with_generic_class(folder).name if _names_a_wrong_class(folder) else None


def _names_a_wrong_class(folder: Path) -> bool:
    """transformers corrects such models by their Hub names, which it cannot see in a folder's path."""
    from transformers.models.auto import tokenization_auto

    settings = read_json(folder / "tokenizer_config.json")
    if "auto_map" in settings or not (folder / "tokenizer.json").exists():
        return False
    if cached := re.search(r"/models--([^/]+)/snapshots/", str(folder)):
        patterns = getattr(tokenization_auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", [])
        if any(fnmatch.fnmatch(cached[1].replace("--", "/").lower(), pattern) for pattern in patterns):
            return True
    # As in copies and fine-tunes of DeepSeek's models: Llama's SentencePiece class drops a byte-level BPE's spaces.
    if not str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        return False
    return (read_json(folder / "tokenizer.json").get("decoder") or {}).get("type") == "ByteLevel"


@functools.cache  # The folder lasts as long as this process.
def _with_generic_class(folder: Path) -> "tempfile.TemporaryDirectory[str]":
    copy = tempfile.TemporaryDirectory(prefix="tokenizer")
    for path in folder.iterdir():
        if path.name != "tokenizer_config.json" and path.suffix not in WEIGHTS:
            Path(copy.name, path.name).symlink_to(path)
    settings = read_json(folder / "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    Path(copy.name, "tokenizer_config.json").write_text(json.dumps(settings))
    return copy
