"""What the engine is asked for one sample, on its way from a row to a request."""

from array import array
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from hpcbatch.spec.features import sampling_features

Messages = list[dict[str, Any]]
Span = tuple[int, int]


@dataclass(slots=True)
class Image:
    source: str | bytes  # a path, a URL or the content; empty once it is loaded
    base: str = ""  # where a relative path starts
    trusted: bool = False  # hpcbatch listed the file; no row named it
    data: bytes = b""  # these three are set once it is loaded and found sound
    media_type: str = ""
    pixels: int = 0


class Prompt(Struct, gc=False):
    messages: Messages | None = None  # each image is a part {"type": "image"}
    text: str | None = None
    token_ids: "array[int] | None" = None
    images: list[Image] = []
    sampling: dict[str, Any] = {}  # the row's own values
    tools: list[dict[str, Any]] = []
    tool_choice: str = "auto"
    template_kwargs: dict[str, Any] = {}
    dimensions: int | None = None
    row_texts: list[str] = []  # what truncation may shorten, in order
    spans: list[Span] = []  # where those lie among the tokens
    truncated: bool = False

    @property
    def forces_a_call(self) -> bool:
        return bool(self.tools) and self.tool_choice not in ("auto", "none")

    def features(self) -> set[str]:
        if not (self.images or self.tools or self.template_kwargs or self.token_ids or self.sampling):
            return set()
        asked = {
            "images": self.images,
            "tools": self.tools,
            "tool_choice": self.forces_a_call,
            "chat_template_kwargs": self.template_kwargs,
            "prompt_token_ids": self.token_ids,
        }
        return {name for name, value in asked.items() if value} | sampling_features(self.sampling)
