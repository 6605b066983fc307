"""Engines that only take time. Each leaves what it saw in the file that its argument `report` names."""

import asyncio
import itertools
import json
import time
from pathlib import Path

import numpy as np

from hpcbatch.engines import Completion, Embedding, Engine, Scores

ANSWER = "word " * 40


class Instant(Engine):
    """Its embeddings have 384 numbers, as those of small models do."""

    max_in_flight = 1536
    features = frozenset({"chat", "embed", "classify", "score"})
    first_request = None

    async def start(self):
        self.vectors = itertools.cycle(np.random.default_rng(0).standard_normal((10_007, 384), "float32"))

    def note_start(self):
        self.first_request = time.time()
        Path(self.config.args["report"]).write_text(json.dumps({"first_request": self.first_request}))

    async def generate(self, request):
        if self.first_request is None:
            self.note_start()
        return Completion(ANSWER, "stop", 100, 40)

    async def pool(self, requests):
        if self.first_request is None:
            self.note_start()
        if self.config.task == "embed":
            return [Embedding(next(self.vectors), 100) for _ in requests]
        return [Scores([0.5], 100) for _ in requests]

    async def embed(self, request):
        return Embedding(next(self.vectors), 100)


class Slots(Engine):
    """A request holds a slot for as many seconds as its prompt says. It makes two tokens for each look at it."""

    features = frozenset({"chat", "continuation"})

    async def start(self):
        self.count = self.config.args["slots"]
        self.max_in_flight = self.count * 3 // 2  # as for vLLM
        self.slots, self.spans, self.running = asyncio.Semaphore(self.count), [], set()

    async def generate(self, request):
        async with self.slots:
            began = time.monotonic()
            self.running.add(request.partial)
            await asyncio.sleep(float(request.messages[-1]["content"]))
            self.running.remove(request.partial)
            self.spans.append((began, time.monotonic()))
        return Completion(ANSWER, "stop", 100, 40)

    def collect_tokens(self):
        for partial in self.running:
            partial.extend([1, 2])

    def input_ended(self):
        return max(self.spans)[0]

    async def close(self):
        first, last = min(self.spans)[0], self.input_ended()
        busy = sum(max(0, min(end, last) - began) for began, end in self.spans) / (self.count * (last - first))
        Path(self.config.args["report"]).write_text(json.dumps({"busy": busy, "seconds": last - first}))


class Turns(Slots):
    """For a program. The input ends when the last row makes its first call."""

    features = Slots.features

    async def generate(self, request):
        if len(request.messages) == 1:
            self.last_row_began = time.monotonic()
        completion = await super().generate(request)
        with open("calls.log", "a") as log:
            log.write(f"{request.seed}\n")
        return completion

    def input_ended(self):
        return self.last_row_began
