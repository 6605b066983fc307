"""Turns a program's calls of one model into prompts: rendered, tokenized and hashed."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from hpcbatch.engines.models.tokenizer import Encoder, make_encoder
from hpcbatch.engines.registry import needs_files, unsupported
from hpcbatch.program import ProgramRequest
from hpcbatch.prompts.builder import PromptBuilder
from hpcbatch.spec.job import named_parser
from hpcbatch.spec.models import model_job
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem, ProblemError
from hpcbatch.tasks import task_of
from hpcbatch.worker.model.requests import RequestMaker, make_probe
from hpcbatch.worker.programs.protocol import ProgramSetup


class CallPrompts:
    def __init__(self, setup: ProgramSetup, name: str) -> None:
        self.job = job = model_job(setup.job, name)
        self._model = model = setup.model.named(name)
        self._builder = PromptBuilder(job, setup.plan)
        self.requests = RequestMaker(job, model, setup.plan, context=None)
        self._takes_token_ids = needs_files(job)
        self._refusal = functools.cache(lambda features: unsupported(job, features, model))
        self._encode: Callable[[list[Prompt]], Sequence[Prompt | Problem]] = list
        if self._takes_token_ids and not setup.is_preview:
            self._encode = self.encoder.encode
        self.probe = make_probe(task_of(job), self._encode)

    @functools.cached_property
    def encoder(self) -> Encoder:
        if not self._takes_token_ids:
            raise ValueError(f"the {self.job.engine.name} engine has no tokenizer. Load one at the top of your file")
        return make_encoder(self.job, self._model)

    def build(self, request: ProgramRequest, row: dict[str, Any]) -> Prompt:
        """What would fail in every row raises no CallError, which the program might catch."""
        prompt = self._builder.for_call(request.messages, _plain(request.prompt), _plain(request.settings), row)
        prompt.messages = _plain(prompt.messages)  # Only now, without its images' bytes.
        if reason := self._refusal(frozenset(prompt.features() | {"complete" if prompt.messages is None else "chat"})):
            raise ValueError(reason)
        has_parser = self._model.tool_format or named_parser(self.job.tool_parser)
        if prompt.tools and prompt.tool_choice == "auto" and self._takes_token_ids and not has_parser:
            raise ValueError("no tool call would be found. Set tool_parser, or pass tool_choice='required'")
        if not prompt.tools and request.settings.get("tool_choice", "auto") not in ("auto", "none"):
            raise ValueError("tool_choice asks for a tool, and the call has none. Pass tools")
        return prompt

    def encode(self, prompt: Prompt) -> Prompt:
        self.requests.identify(prompt)
        [encoded] = self._encode([prompt])
        if isinstance(encoded, Problem):
            raise ProblemError(encoded.kind, encoded.message)
        encoded.row_texts = ()
        return encoded


def _plain(value: Any) -> Any:
    """Leave no class of the user's in it, such as an Enum, since the replica could not unpickle that."""
    return json.loads(json.dumps(value))
