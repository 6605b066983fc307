"""The values that a sample gives to the output."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from hpcbatch.spec.logprobs import PackedLogprobs
from hpcbatch.spec.results import Sample

PACKED = ("logprobs", "prompt_logprobs")
NOT_IN_SAMPLES = ("row_index", "prompt_logprobs", "input_token_ids", "prompt_truncated", "samples")


def sample_values(sample: Sample, optional: Iterable[str] = ()) -> dict[str, Any]:
    values: dict[str, Any] = {
        "row_index": sample.row,
        "generated_text": sample.text,
        "finish_reason": sample.finish_reason,
        "num_input_tokens": sample.input_tokens,
        "num_generated_tokens": sample.generated_tokens,
        "error": sample.error and msgspec.to_builtins(sample.error),
    }
    for name in optional:
        value = getattr(sample.details, name, None)
        if value is not None and name == "parsed":
            values[name] = json.loads(value)
        elif value is not None and name == "embedding":
            values[name] = np.frombuffer(value, "<f4")
        elif value is not None and name in PACKED:
            values[name] = PackedLogprobs(value)
        else:
            values[name] = msgspec.to_builtins(value)
    return values


def is_any_truncated(samples: list[Sample]) -> bool:
    return any(sample.details and sample.details.prompt_truncated for sample in samples)
