"""How each family of models marks its reasoning, and whether a prompt asks for any."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hpcbatch.spec.prompt import Thinking

_SWITCHES = ("enable_thinking", "thinking")  # the arguments by which chat templates turn it off
_NEVER = r"(?!)"


@dataclass(frozen=True)
class ReasoningFormat:
    """All texts are regular expressions."""

    sign: str  # in the chat template
    start: str
    end: str
    parsers: Mapping[str, str]  # by engine: its own parser, which holds a constraint back until the reasoning ends
    cue: str = _NEVER  # in a prompt after which the model thinks, although it neither starts nor ends a thought
    header: str = ""  # These two go around an answer, in a format with channels.
    footer: str = _NEVER

    def split(self, text: str, thinking: Thinking) -> tuple[str, str]:
        """Return the reasoning and the answer. Markers inside an answer are ordinary text."""
        if thinking == "no":
            return "", text
        reasoning, start = "", re.match(rf"\s*(?:{self.start})", text)
        if start or thinking == "begun":
            reasoning, text = text[start.end() if start else 0 :], ""
            if end := re.search(rf"(?:{self.end})\s*", reasoning):
                reasoning, text = reasoning[: end.start()], reasoning[end.end() :]
        return reasoning.strip(), re.sub(rf"^(?:{self.header})|(?:{self.footer})\Z", "", text) if self.header else text

    def after(self, prompt: str) -> Thinking | None:
        """Return what the prompt's own markers decide, if anything."""
        if re.search(rf"(?:{self.start})\s*\Z", prompt):
            return "begun"
        return "no" if not self.header and re.search(rf"(?:{self.end})\s*\Z", prompt) else None

    def inside(self, message: str) -> Thinking:
        """For the assistant's message that the model is to continue."""
        if not message.strip():
            return "maybe"
        return "begun" if re.match(rf"\s*(?:{self.start})", message) and not re.search(self.end, message) else "no"

    def expects(self, render: Callable[[dict[str, Any]], str]) -> Thinking:
        """`render` gives the prompt for a plain question, with more arguments for the chat template."""
        if decided := self.after(prompt := render({})):
            return decided
        # Qwen3 thinks unless the template ends the thought for it. Other templates ask for reasoning in words.
        is_switched_on = any(self.after(render({name: False})) == "no" for name in _SWITCHES)
        return "yes" if is_switched_on or re.search(f"{self.start}|{self.cue}", prompt) else "maybe"

    def switch(self, render: Callable[[dict[str, Any]], str]) -> str | None:
        """Return the template's argument that turns the reasoning off, as YAML."""
        choices = {f"{name}: false": {name: False} for name in _SWITCHES} | {
            "reasoning_effort: none": {"reasoning_effort": "none"}
        }
        for words, off in choices.items():
            if self.expects(lambda more, off=off: render({**off, **more})) in ("no", "maybe"):  # type: ignore[misc]
                return words
        return None


def _in_think_tags(vllm: str) -> ReasoningFormat:
    # The last sign is Phi-4-mini-reasoning's. The cues are DeepSeek-R1's, Kimi-K2-Thinking's and that model's.
    return ReasoningFormat(
        r"</?think>|Your name is Phi, an AI math expert",
        "<think>",
        "</think>",
        {"vllm": vllm, "sglang": "deepseek-r1"},
        cue=r"<｜Assistant｜>\Z|<\|im_middle\|>\Z|an AI math expert",  # noqa: RUF001
    )


# The first whose sign is found applies. Run folders store these names.
REASONING_FORMATS = {
    "harmony": ReasoningFormat(
        r"<\|channel\|>",
        r"<\|channel\|>analysis<\|message\|>",
        r"<\|end\|>(?:<\|start\|>assistant)?",
        {"vllm": "openai_gptoss", "sglang": "gpt-oss"},
        cue=r"<\|start\|>assistant\Z",
        header=r"<\|channel\|>(?:final.*?|commentary)<\|message\|>",
    ),
    "muse": ReasoningFormat(
        "<atem:function_calls>",
        r"to=self<\|message\|>",
        r"<\|eom\|>(?:<\|start\|>assistant)?",
        {"vllm": "muse_glimmer", "sglang": "muse"},
        cue=r"<\|start\|>assistant\Z",
        header=r"\s*(?:to=user)?<\|message\|>",
    ),
    "inkling": ReasoningFormat(
        r"<\|content_thinking\|>",
        r"<\|content_thinking\|>",
        r"<\|end_message\|>(?:<\|message_model\|>)?",
        {"vllm": "inkling", "sglang": "inkling"},
        header=r"<\|content_text\|>",
        footer=r"<\|end_message\|>",
    ),
    "gemma4": ReasoningFormat(
        r"<\|channel>",
        r"<\|channel>(?:thought)?",
        r"<channel\|>",
        {"vllm": "gemma4", "sglang": "gemma4"},
        r"<\|think\|>",
    ),
    "mistral": ReasoningFormat(
        r"\[THINK\]",
        r"\[THINK\]",
        r"\[/THINK\]",
        {"vllm": "mistral", "sglang": "mistral"},
        '"reasoning_effort": "high"',
    ),
    "seed_oss": ReasoningFormat(
        "<seed:think>", "<seed:think>", "</seed:think>", {"vllm": "seed_oss"}, r"<seed:bos>assistant\s*\Z"
    ),
    "think": _in_think_tags("deepseek_r1"),
    "think_as_text": _in_think_tags("olmo3"),  # The vocabulary has no tokens for the tags.
}
