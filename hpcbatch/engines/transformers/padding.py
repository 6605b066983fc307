"""Runs prompts of different lengths through a model, so that each gets what it would get alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpcbatch.engines.base import Request

Read = Callable[[Any, Any], Any]  # from the model's output and the attention mask: a vector for each prompt
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class Batches:
    """Most models ignore padding on the right. XLNet reads the last position, and some have no mask.

    So the first batch that needs padding tests that, and other models get only prompts of one length together.
    """

    def __init__(self, model: Any, read: Read) -> None:
        self._model, self._read = model, read
        self._pad = model.config.get_text_config().pad_token_id
        self._ignores_padding: bool | None = None

    def run(self, requests: Sequence[Request]) -> list[Any]:
        lengths = [len(request.token_ids) for request in requests]
        # A decoder finds its last token by the padding token. Without one, it takes one prompt at a time.
        if self._pad is None and hasattr(self._model, "score"):
            return [self._together([request])[0] for request in requests]
        if self._ignores_padding is None and min(lengths) < max(lengths):
            short, long = (requests[lengths.index(choose(lengths))] for choose in (min, max))
            [alone], [padded, _] = self._together([short]), self._together([short, long])
            limit = _TOLERANCE.get(self._model.dtype, 0) * abs(alone).max()
            self._ignores_padding = bool(abs(alone - padded).max() <= limit)
        groups: dict[int, list[int]] = {}
        for position, length in enumerate(lengths):
            groups.setdefault(0 if self._ignores_padding else length, []).append(position)
        found: dict[int, Any] = {}
        for positions in groups.values():
            found |= dict(zip(positions, self._together([requests[each] for each in positions]), strict=True))
        return [found[position] for position in range(len(requests))]

    def _together(self, requests: Sequence[Request]) -> Any:
        width = max(len(request.token_ids) for request in requests)

        def padded(rows: Sequence[Sequence[int]], value: int) -> Any:
            return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows], device=self._model.device)

        tokens = [request.token_ids for request in requests]
        mask = padded([[1] * len(row) for row in tokens], 0)
        inputs = {"input_ids": padded(tokens, self._pad or 0), "attention_mask": mask}
        if any(request.token_type_ids for request in requests):
            inputs["token_type_ids"] = padded([request.token_type_ids for request in requests], 0)
        with torch.inference_mode():
            return self._read(self._model(**inputs), mask).float().cpu().numpy()
