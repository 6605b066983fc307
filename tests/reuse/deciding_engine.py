"""Deterministic engines whose answers depend on all that could decide a real model's, but for the seed."""

import json
import os
import zlib
from pathlib import Path
from typing import ClassVar

from engine_style import STYLE

from hpcbatch.engines import Completion, Embedding, Engine, Scores, TokenLogprobs
from hpcbatch.spec.features import ALL_FEATURES


class OnText(Engine):
    features = ALL_FEATURES - {"continuation", "on_overflow", "prompt_token_ids", "chat_template"}
    asked: ClassVar[list] = []

    async def start(self):
        config = self.config
        folders = [Path(each) for each in (config.model, config.lora) if each]
        files = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*"))]
        settings = [config.task, config.reasoning_parser, config.tool_parser, config.args.get("dtype"), config.url]
        self.own = [STYLE, os.environ.get("MOOD"), files, settings]

    def number(self, request):
        self.asked.append(request)
        sampling = {key: value for key, value in request.sampling.items() if key != "max_tokens"}
        asked = [list(request.token_ids) or [request.messages, request.text, request.document], request.language]
        asked += [sampling, request.tools, request.tool_choice, request.chat_template_kwargs, len(request.images)]
        return zlib.crc32(json.dumps([self.own, asked], default=repr, sort_keys=True).encode())

    async def generate(self, request):
        number = self.number(request)
        words = [str(number + position) for position in range(2 + number % 7)]
        kept = words[: request.sampling.get("max_tokens")]
        scores = [TokenLogprobs(token, "w", -(number % 97) / 9) for token in request.token_ids]
        return Completion(
            " ".join(kept),
            "stop" if kept == words else "length",
            len(request.token_ids),
            len(kept),
            prompt_logprobs=scores if "prompt_logprobs" in request.sampling else None,
        )

    async def embed(self, request):
        return Embedding([1.0, 2.0, 3.0, self.number(request) % 97], 1)

    async def classify(self, request):
        return Scores([self.number(request) % 97], 1)

    async def transcribe(self, request):
        return Completion(str(self.number(request) + len(request.audio[0].samples)), "stop", 1, 1)


class OnTokens(OnText):
    takes_token_ids = True
    features = ALL_FEATURES - {"continuation"}

    async def start(self):
        await super().start()
        self.context_length = self.config.args.get("max_model_len", 64)
