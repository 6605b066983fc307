"""From hidden states to embeddings for the transformers engine, as the model's sentence-transformers files say."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hpcbatch.engines.base import EngineUnavailableError
from hpcbatch.engines.models.resolve import pooling_of


class Pooling:
    def __init__(self, folder: Path) -> None:
        if (found := pooling_of(folder)) is None:
            raise EngineUnavailableError(f"The transformers engine cannot pool as {folder} asks. Use --engine vllm.")
        self._mode, self._normalizes = found

    def embed(self, model: Any, prompts: list[Sequence[int]]) -> Any:
        width, device = max(map(len, prompts)), model.device
        tokens = torch.tensor([[*prompt, *[0] * (width - len(prompt))] for prompt in prompts], device=device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        mask = torch.arange(width, device=device) < lengths[:, None]
        with torch.inference_mode():
            states = model(input_ids=tokens, attention_mask=mask.long()).last_hidden_state.float()
        if self._mode == "mean":
            vectors = (states * mask[..., None]).sum(1) / lengths[:, None]
        else:
            vectors = states[torch.arange(len(prompts)), lengths - 1 if self._mode == "lasttoken" else 0]
        return (torch.nn.functional.normalize(vectors) if self._normalizes else vectors).cpu().numpy()
