"""What a model takes as audio, and the tokens that ask Whisper for a transcript."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpcbatch.engines.models.fetching import read_json
from hpcbatch.errors import JobError, suggest
from hpcbatch.spec.job import Job
from hpcbatch.spec.work import AudioInput

WHISPER = "WhisperForConditionalGeneration"
# Their processors split long audio. Others drop what is past their feature extractor's chunk_length.
_SPLITTING = re.compile(r"Voxtral|Ultravox|AudioFlamingo|GlmAsr|MiniCPMO|Qwen3Omni|Qwen3ASR")
_GEMMA_SECONDS = 30  # Its files do not say so.
_OWN_TOKENS = 5  # the special tokens in Whisper's prompt


def takes_audio(folder: Path) -> bool:
    config = read_json(folder / "config.json")
    keys = (key for each in (config, config.get("thinker_config") or {}) for key, value in each.items() if value)
    return any(re.search("audio|speech|sound", key) and not re.search(r"_token_(id|index)$", key) for key in keys)


def audio_input(folder: Path) -> AudioInput:
    processor = read_json(folder / "processor_config.json")
    extractor = read_json(folder / "preprocessor_config.json") | (processor.get("feature_extractor") or {})
    name = str(read_json(folder / "config.json").get("architectures"))
    seconds = _GEMMA_SECONDS if "Gemma" in name else None if _SPLITTING.search(name) else extractor.get("chunk_length")
    return AudioInput(extractor.get("sampling_rate") or AudioInput().rate, seconds)


def check_language(job: Job, folder: Path) -> None:
    known = list(Whisper(folder).languages) or ["en"]
    if job.language not in (None, *known):
        raise JobError(f"language: {job.model} has no language '{job.language}'. {suggest(job.language or '', known)}")


class Whisper:
    def __init__(self, folder: Path) -> None:
        self._settings = settings = read_json(folder / "config.json") | read_json(folder / "generation_config.json")
        if "no_timestamps_token_id" not in settings:
            raise JobError(
                f"{folder} lacks Whisper's task tokens in generation_config.json. Copy that file from the model "
                "that this one was tuned from."
            )
        named = settings.get("lang_to_id", {}) if settings.get("is_multilingual") else {}
        self.languages: dict[str, int] = {name.strip("<|>"): token for name, token in named.items()}
        self.start: int = settings["decoder_start_token_id"]
        self.end: int = settings["eos_token_id"]
        self.suppressed: list[int] = settings.get("suppress_tokens") or []  # They describe sounds, and are no speech.
        self.longest_context: int = settings["max_target_positions"] // 2 - _OWN_TOKENS

    def prompt(self, context: Sequence[int], language: int | None) -> list[int]:
        """`language` is its token, or None for a model that knows only English."""
        settings = self._settings
        before = [settings["prev_sot_token_id"], *context] if context else []
        task = [] if language is None else [language, settings["task_to_id"]["transcribe"]]
        return [*before, self.start, *task, settings["no_timestamps_token_id"]]

    def sampling(self, asked: Any, prompt: list[int]) -> dict[str, Any]:
        room = self._settings["max_target_positions"] - len(prompt)
        limit = {"max_tokens": min(asked.get("max_tokens", room), room)}
        return {"temperature": 0, **asked, **limit, "logit_bias": dict.fromkeys(self.suppressed, -100)}

    def text(self, tokenizer: Any, tokens: Sequence[int]) -> str:
        """The tokens from the end of text on are control tokens and timestamps."""
        return str(tokenizer.decode([token for token in tokens if token < self.end]))
