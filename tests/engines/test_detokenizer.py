"""Decoding an answer at once gives what the tokenizers library's stream, which vLLM uses, gives token by token."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hpcbatch.engines.vllm.detokenizer import detokenize


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    """As Llama 2's: it drops a first space, and spells unknown letters in bytes."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


TEXTS = st.lists(st.sampled_from(["a", " a", "b", " ", "é", "🙂", "<end>", "<end>" * 9]), max_size=8).map("".join)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@settings(max_examples=300, deadline=None)
@given(prompt=TEXTS, answer=TEXTS, skips=st.booleans())
def test_the_text_is_the_streams(make, prompt, answer, skips):
    (tokenizer := make()).add_special_tokens(["<end>"])
    prompt, answer = (tokenizer.encode(text).ids for text in (f"b{prompt}", answer))
    stream = decoders.DecodeStream(ids=prompt, skip_special_tokens=skips)
    assert detokenize(tokenizer, prompt, answer, skips) == "".join(stream.step(tokenizer, n) or "" for n in answer)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_a_letter_that_max_tokens_cut_in_half_is_left_out_and_no_other(make):
    tokenizer = make()
    assert detokenize(tokenizer, tokenizer.encode("b").ids, tokenizer.encode(" aé🙂").ids[:-1], True) == " aé"
