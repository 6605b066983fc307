"""What a LoRA adapter holds, and which engines can load it."""

import re
from pathlib import Path

from hpcbatch.engines.models.fetching import read_json
from hpcbatch.errors import JobError
from hpcbatch.spec.job import Job

# Options of PEFT that change more than the low-rank matrices.
_OTHER_KINDS = (
    "use_dora",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
    "trainable_token_indices",
)
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq", re.IGNORECASE)
_BYTES_OF_NAMES = 16 << 20  # Both formats list their tensors first.


def lora_rank(folder: Path) -> int:
    config = read_json(folder / "adapter_config.json")
    return int(max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()]))


def adapts_embeddings(folder: Path) -> bool:
    with next(folder.glob("adapter_model.*")).open("rb") as file:
        return bool(re.search(rb"lora_embedding_A|lm_head\.lora_A", file.read(_BYTES_OF_NAMES)))


def check_adapter(job: Job, folder: Path) -> None:
    """vLLM and SGLang would fail at the first request, or leave a part of the adapter out."""
    if job.engine.name not in ("vllm", "sglang"):
        return
    config = read_json(folder / "adapter_config.json")
    found = [name for name in _OTHER_KINDS if config.get(name)]
    found += ["bias"] if config.get("bias", "none") != "none" else []
    found += ["peft_type"] if config.get("peft_type", "LORA") != "LORA" else []
    found += ["init_lora_weights"] if _CHANGES_THE_BASE.match(str(config.get("init_lora_weights"))) else []
    found += ["modules_to_save"] if set(config.get("modules_to_save") or ()) - {"classifier", "score"} else []
    if found:
        raise JobError(
            f"The adapter {job.lora} has {found[0]}: {config[found[0]]}, which the {job.engine.name} engine cannot "
            "load. Merge it into the model with PEFT's merge_and_unload, and name that as 'model'. Or use "
            "--engine transformers."
        )
