"""The outputs of a sequence classification head, for the transformers engine."""

from collections.abc import Sequence
from typing import Any

import torch

from hpcbatch.engines.base import Request


def logits_of(model: Any, requests: Sequence[Request]) -> list[list[float]]:
    # A decoder finds its last token by the padding token. Without one, it takes one prompt at a time.
    pad = model.config.get_text_config().pad_token_id
    if pad is None and len(requests) > 1:
        return [logits_of(model, [request])[0] for request in requests]
    width = max(len(request.token_ids) for request in requests)

    def padded(rows: Sequence[Sequence[int]], value: int) -> Any:
        return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows], device=model.device)

    tokens = [request.token_ids for request in requests]
    inputs = {"input_ids": padded(tokens, pad or 0), "attention_mask": padded([[1] * len(row) for row in tokens], 0)}
    if any(request.token_type_ids for request in requests):
        inputs["token_type_ids"] = padded([request.token_type_ids for request in requests], 0)
    with torch.inference_mode():
        return list(model(**inputs).logits.float().tolist())
