"""Turns a whole answer's tokens into the text that vLLM would have built token by token."""

from collections.abc import Sequence
from typing import Any

_CONTEXT_TOKENS = 8
_UNFINISHED = "\ufffd"


def detokenize(tokenizer: Any, prompt: Sequence[int], answer: Sequence[int], skip_special_tokens: bool) -> str:
    """`tokenizer` is one of the `tokenizers` library. Of its methods, `decode_batch` lets other threads run."""
    # Many tokenizers drop the space before a text's first word, so the answer is decoded after the prompt's end.
    tail = list(prompt[-_CONTEXT_TOKENS:])
    before, whole = tokenizer.decode_batch([tail, [*tail, *answer]], skip_special_tokens)
    if not (before and whole.startswith(before)) or before.endswith(_UNFINISHED):
        before, whole = tokenizer.decode_batch([list(prompt), [*prompt, *answer]], skip_special_tokens)
        before = before.rstrip(_UNFINISHED)
    if not whole.startswith(before):
        before, [whole] = "", tokenizer.decode_batch([list(answer)], skip_special_tokens)
    return str(whole[len(before) :].rstrip(_UNFINISHED))
