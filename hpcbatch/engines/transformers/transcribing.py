"""Whisper's encoder and its prompts, for the transformers engine."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoFeatureExtractor

from hpcbatch.engines.base import Request
from hpcbatch.engines.models.speech import Whisper


class Transcribing:
    def __init__(self, folder: Path) -> None:
        self.whisper = Whisper(folder)
        self._extractor = AutoFeatureExtractor.from_pretrained(folder)

    def listen(self, model: Any, requests: Sequence[Request]) -> tuple[Any, list[Request]]:
        """Return the encoder's states, and the requests with their whole prompts."""
        whisper, [rate] = self.whisper, {request.audio[0].sample_rate for request in requests}
        features = self._extractor(
            [each.audio[0].samples for each in requests], sampling_rate=rate, return_tensors="pt"
        )
        languages = [whisper.languages.get(request.language or "") for request in requests]
        with torch.inference_mode():
            states = model.get_encoder()(features.input_features.to(model.device, model.dtype)).last_hidden_state
            if whisper.languages and None in languages:  # A job names the language of all rows, or of none.
                starts = torch.full((len(requests), 1), whisper.start, device=model.device)
                known = list(whisper.languages.values())
                logits = model(encoder_outputs=(states,), decoder_input_ids=starts).logits[:, -1, known]
                languages = [known[index] for index in logits.argmax(-1).tolist()]
        prompts = [whisper.prompt(each.token_ids, language) for each, language in zip(requests, languages, strict=True)]
        return states, [
            replace(request, token_ids=prompt, sampling=whisper.sampling(request.sampling, prompt))
            for request, prompt in zip(requests, prompts, strict=True)
        ]
