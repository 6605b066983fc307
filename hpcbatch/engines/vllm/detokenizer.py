"""Turns a whole answer's tokens into the text that vLLM would have built token by token."""

from collections.abc import Sequence
from typing import Any

_CONTEXT_TOKENS = 8
_BROKEN = "\ufffd"


def detokenize(tokenizer: Any, prompt: Sequence[int], answer: Sequence[int], skip_special_tokens: bool) -> str:
    """`tokenizer` is one of the `tokenizers` library. Of its methods, `decode_batch` lets other threads run."""
    # Many tokenizers drop the space before a text's first word, so the answer is decoded after the prompt's end.
    tail = list(prompt[-_CONTEXT_TOKENS:])
    before, whole = tokenizer.decode_batch([tail, [*tail, *answer]], skip_special_tokens)
    if before and whole.startswith(before) and _BROKEN not in whole:
        return str(whole[len(before) :])

    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(ids=list(prompt), skip_special_tokens=skip_special_tokens)
    try:
        return "".join(stream.step(tokenizer, token) or "" for token in answer)
    except Exception:  # Its plain error for bytes that are no UTF-8.
        return str(tokenizer.decode(list(answer), skip_special_tokens))
