"""vLLM's reasoning and tool-call parsers, used as its server uses them."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hpcbatch.engines.base import EngineConfig, Request
from hpcbatch.spec.results import ToolCall

_ADJUSTED_FLAGS = ("skip_special_tokens", "spaces_between_special_tokens")
# Set by a parser whose grammar covers the reasoning too. The second is its name in older versions.
_GRAMMAR_FLAGS = ("_grammar_from_parser", "_grammar_from_tool_parser")


@dataclass
class Parser:
    """For one request."""

    parser: Any
    chat: Any
    prompt: list[int]
    finds_calls: bool

    def parse(self, text: str, answer: Sequence[int]) -> tuple[str | None, str, list[ToolCall] | None]:
        """Return the answer's reasoning, its content and its tool calls."""
        reasoning, content, calls = self.parser.parse(
            text, self.chat, enable_auto_tools=self.finds_calls, model_output_token_ids=answer
        )
        return reasoning, content or "", [ToolCall(call.name, call.arguments) for call in calls or []] or None

    def tokens_in_reasoning(self, answer: list[int]) -> int:
        """Return how many of the answer's first tokens leave the reasoning open."""

        def has_ended(count: int) -> bool:
            return bool(self.parser.is_reasoning_end(self.prompt + answer[:count]))

        return bisect.bisect(range(1, len(answer) + 1), False, key=has_ended)


class Parsers:
    def __init__(self, tokenizer: Any, model_config: Any, config: EngineConfig) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._model_config = model_config
        self._is_harmony = model_config.hf_config.model_type == "gpt_oss" and config.task == "chat"
        self._parses_all = bool(config.reasoning_parser or config.tool_parser)
        self._reasoning_parser = config.reasoning_parser or ("openai_gptoss" if self._is_harmony else None)
        if self._parses_all:
            self._kind(tokenizer, None, model_config=model_config)  # Fails now if it does not suit the model.

    @functools.cached_property
    def _kind(self) -> Any:
        from vllm.parser import ParserManager

        return ParserManager.get_parser(
            tool_parser_name=self._config.tool_parser,
            reasoning_parser_name=self._reasoning_parser,
            enable_auto_tools=bool(self._config.tool_parser),
            model_name=self._config.model,
            is_harmony=self._model_config.hf_config.model_type == "gpt_oss",
        )

    def prepare(self, request: Request, params: dict[str, Any], options: dict[str, Any]) -> Parser | None:
        """Let the parser change `params`, the arguments of SamplingParams, and `options`, those of `generate`."""
        # gpt-oss always answers in channels, so a constraint needs its parser even if the job names none.
        if not (self._parses_all or (self._is_harmony and "structured_outputs" in params)):
            return None
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        template_kwargs, tokens = dict(request.chat_template_kwargs), list(request.token_ids)
        finds_calls = bool(request.tools and self._config.tool_parser and request.tool_choice == "auto")
        tools = {"tools": list(request.tools), "tool_choice": "auto"} if finds_calls else {}
        chat = ChatCompletionRequest(messages=[], chat_template_kwargs=template_kwargs, **tools)
        chat.structured_outputs = params.get("structured_outputs")
        chat.parallel_tool_calls = request.parallel_tool_calls
        parser = self._kind(
            self._tokenizer, chat.tools, chat_template_kwargs=template_kwargs, model_config=self._model_config
        )
        if hasattr(parser, "set_prompt_token_ids"):
            parser.set_prompt_token_ids(tokens)
        chat = parser.adjust_request(chat)
        params["structured_outputs"] = chat.extract_structured_outputs()
        for name in _ADJUSTED_FLAGS:
            params.setdefault(name, getattr(chat, name))
        if self._reasoning_parser:
            has_own_grammar = any(getattr(chat, name, False) for name in _GRAMMAR_FLAGS)
            options["reasoning_ended"] = has_own_grammar or parser.is_reasoning_end(tokens)
            options["reasoning_parser_kwargs"] = {"chat_template_kwargs": template_kwargs}
        return Parser(parser, chat, tokens, finds_calls)
