"""From hidden states to embeddings for the transformers engine, as the model's sentence-transformers files say."""

from pathlib import Path
from typing import Any

import torch

from hpcbatch.engines.base import EngineConfig, EngineUnavailableError
from hpcbatch.engines.models.sentence_transformers import pooling_of, read_transformer_settings
from hpcbatch.engines.models.tokenizer_files import lower_case


class Pooler:
    def __init__(self, config: EngineConfig, tokenizer: Any) -> None:
        folder = Path(config.model)
        if (pooling := pooling_of(folder)) is None:
            raise EngineUnavailableError(f"The transformers engine cannot pool as {folder} asks. Use --engine vllm.")
        self._pooling, self._skipped = pooling, 0
        if config.unpooled_prompt:
            if read_transformer_settings(folder).get("do_lower_case"):
                lower_case(tokenizer)
            tokens = tokenizer(config.unpooled_prompt)["input_ids"]
            self._skipped = len(tokens) - (tokens[-1] in tokenizer.all_special_ids)

    def read(self, output: Any, mask: Any) -> Any:
        states, lengths = output.last_hidden_state.float(), mask.sum(1)
        if self._pooling.mode == "mean":
            mask = mask[:, self._skipped :, None]
            vectors = (states[:, self._skipped :] * mask).sum(1) / mask.sum(1).clamp(min=1)
        else:
            position = lengths - 1 if self._pooling.mode == "lasttoken" else self._skipped
            vectors = states[torch.arange(len(states)), position]
        return torch.nn.functional.normalize(vectors) if self._pooling.normalizes else vectors
