"""What a model can do, as far as its config files tell."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcbatch.engines.models.fetching import embedding_modules, read_json
from hpcbatch.engines.models.speech import WHISPER
from hpcbatch.errors import JobError
from hpcbatch.spec.engine_traits import BUILT_IN_ENGINES
from hpcbatch.spec.job import Job
from hpcbatch.spec.section import TaskName

_SCORING_HEAD = re.compile(r"Classification|RewardModel|ForQuestionAnswering|ForMultipleChoice|ForCTC")
_ENCODER = re.compile(r"ForMaskedLM|(?i:bert\w*|mpnet|clip|siglip2?|electra)Model")
# With one of these arguments, the user has told the engine to treat the model as another kind.
_CONVERTING_ARGS = {"runner", "convert", "hf_overrides", "json_model_override_args"}


def made_for(folder: Path) -> TaskName:
    """Return what the model is made for."""
    config = read_json(folder / "config.json")
    name = next(iter(config.get("architectures") or ()), "")
    if name == WHISPER:
        return "transcribe"
    if embedding_modules(folder, "Pooling"):
        return "embed"
    if "ForSequenceClassification" in name:
        own = read_json(folder / "config_sentence_transformers.json")
        is_by_library = own or config.keys() & {"sentence_transformers", "sbert_ce_default_activation_function"}
        # Rerankers that transformers saved differ from reward models in their names alone.
        is_a_reranker = is_by_library or re.search("(?i)rerank|cross-?encoder", str(folder))
        return "score" if is_a_reranker and len(config.get("id2label") or ()) == 1 else "classify"
    return "embed" if _ENCODER.search(name) else "chat"


def check_task(job: Job, folder: Path, task: TaskName) -> None:
    """Refuse a model that would fail to load for this task, or would load with random weights in its head."""
    if job.engine.name not in BUILT_IN_ENGINES or job.engine.args.keys() & _CONVERTING_ARGS:
        return
    config = read_json(folder / "config.json")
    name = next(iter(config.get("architectures") or ()), "")
    is_embedder = bool(embedding_modules(folder, "Pooling"))
    if (task == "transcribe") != (name == WHISPER):
        raise JobError(
            f"{job.model} is a Whisper model, which only transcribes. Set task: transcribe."
            if name == WHISPER
            else f"The task transcribe needs a Whisper model, and {job.model} is not one ({name}). An audio language "
            "model takes the task chat with audio_column. Any server with a transcription API takes --engine openai."
        )
    if task == "transcribe":
        return
    if task in ("classify", "score"):
        if "ForSequenceClassification" not in name:
            raise JobError(
                f"{job.model} is not a sequence classifier ({name or 'its config names no architecture'}), so the task "
                f"{task} would give random scores. Choose a classifier, a reward model or a reranker."
            )
        return
    if _SCORING_HEAD.search(name) and not (task == "embed" and is_embedder):
        wanted = "an embedding model" if task == "embed" else "a language model that generates text"
        raise JobError(
            f"{job.model} is a classifier or scorer ({name}), and cannot do the task {task}. Choose {wanted}"
            + (", or set task: classify or task: score." if "ForSequenceClassification" in name else ".")
        )
    if task == "embed":
        return
    if is_embedder or _ENCODER.search(name):
        raise JobError(
            f"{job.model} is an embedding model or encoder, and cannot generate text. Set task: embed, or choose "
            "another model."
        )
    if config.get("is_encoder_decoder"):
        raise JobError(
            f"{job.model} is an encoder-decoder model ({name}), which cannot do the task {task} here. Choose a "
            "decoder-only language model."
        )


def takes_images(folder: Path, args: Mapping[str, Any]) -> bool:
    limits = args.get("limit_mm_per_prompt")
    if args.get("language_model_only") or (isinstance(limits, dict) and limits.get("image") == 0):
        return False
    # A text model may keep its family's image token ids, and an audio model has a processor too.
    keys = (key for key in read_json(folder / "config.json") if not re.search(r"_token_(id|index)$", key))
    processors = (path.read_text(errors="replace").lower() for path in folder.glob("*processor_config.json"))
    return any(re.search(r"(^|_)(vis|image|img)", key) for key in keys) or any("image" in each for each in processors)
