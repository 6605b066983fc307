"""vLLM's reasoning and tool-call parsers, used as its server uses them."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hpcbatch.engines.base import EngineConfig, Request
from hpcbatch.spec.results import ToolCall

_ADJUSTED_FLAGS = ("skip_special_tokens", "spaces_between_special_tokens")
# Set by a parser whose grammar covers the reasoning too. The second is its name in older versions.
_GRAMMAR_FLAGS = ("_grammar_from_parser", "_grammar_from_tool_parser")
_NOT_THINKING = {"enable_thinking": False, "thinking": False}


@dataclass
class Parser:
    """For one request."""

    parser: Any  # vLLM's, or None if there is nothing for it to find
    chat: Any
    finds_calls: bool
    split_reasoning: Callable[[str], tuple[str, str]] | None
    has_reasoning_ended: Callable[[list[int]], bool]  # after these tokens of the answer

    def parse(self, text: str, answer: Sequence[int]) -> tuple[str | None, str, list[ToolCall] | None]:
        """Return the answer's reasoning, its content and its tool calls."""
        own, text = self.split_reasoning(text) if self.split_reasoning else (None, text)
        if self.parser is None:
            return own, text, None
        reasoning, content, calls = self.parser.parse(
            text, self.chat, enable_auto_tools=self.finds_calls, model_output_token_ids=answer
        )
        found = [ToolCall(call.name, call.arguments) for call in calls or []] or None
        if own is None:
            return reasoning, content or "", found
        return own, content or "" if found else text, found

    def tokens_in_reasoning(self, answer: list[int]) -> int:
        """Return how many of the answer's first tokens leave the reasoning open."""
        return bisect.bisect(range(1, len(answer) + 1), False, key=lambda n: self.has_reasoning_ended(answer[:n]))


class Parsers:
    def __init__(self, tokenizer: Any, model_config: Any, config: EngineConfig) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._model_config = model_config
        self._is_harmony = model_config.hf_config.model_type == "gpt_oss" and config.task == "chat"
        self._parses_all = bool(config.reasoning_parser or config.tool_parser)
        self._reasoning_parser = config.reasoning_parser or ("openai_gptoss" if self._is_harmony else None)
        self._kind = functools.cache(self._parser_class)
        if self._parses_all:  # Fails now if it does not suit the model.
            self._kind(self._reasoning_parser)(tokenizer, None, model_config=model_config)

    def _parser_class(self, reasoning_parser: str | None) -> Any:
        from vllm.parser import ParserManager

        return ParserManager.get_parser(
            tool_parser_name=self._config.tool_parser,
            reasoning_parser_name=reasoning_parser,
            enable_auto_tools=bool(self._config.tool_parser),
            model_name=self._config.model,
            is_harmony=self._model_config.hf_config.model_type == "gpt_oss",
        )

    def prepare(self, request: Request, params: dict[str, Any], options: dict[str, Any]) -> Parser | None:
        """Let the parser change `params`, the arguments of SamplingParams, and `options`, those of `generate`."""
        # gpt-oss always answers in channels, so a constraint needs its parser even if the job names none.
        if not (self._parses_all or (self._is_harmony and "structured_outputs" in params)):
            return None
        finds_calls = bool(request.tools and self._config.tool_parser and request.tool_choice == "auto")
        template_kwargs, tokens = dict(request.chat_template_kwargs), list(request.token_ids)
        split, has_own_grammar = request.split_reasoning, False
        if not split or (self._reasoning_parser and params.get("structured_outputs")):
            parser, chat = self._adjust(self._reasoning_parser, request, params, template_kwargs, finds_calls)
            has_own_grammar = any(getattr(chat, name, False) for name in _GRAMMAR_FLAGS)
        if self._reasoning_parser:
            options["reasoning_parser_kwargs"] = {"chat_template_kwargs": template_kwargs}
            options["reasoning_ended"] = has_own_grammar or (
                not request.thinks if split else parser.is_reasoning_end(tokens)
            )
        if not split:
            return Parser(parser, chat, finds_calls, None, lambda more: bool(parser.is_reasoning_end(tokens + more)))
        # The tool parser gets only what follows the reasoning.
        parser, chat = self._adjust(None, request, params, _NOT_THINKING, True) if finds_calls else (None, None)
        return Parser(parser, chat, finds_calls, split, functools.partial(self._has_an_answer, split))

    def _has_an_answer(self, split: Callable[[str], tuple[str, str]], tokens: list[int]) -> bool:
        """Whether any further text would be part of the answer."""
        return bool(split(self._tokenizer.decode(tokens, skip_special_tokens=False) + ".")[1])

    def _adjust(
        self,
        reasoning_parser: str | None,
        request: Request,
        params: dict[str, Any],
        template_kwargs: dict[str, Any],
        finds_calls: bool,
    ) -> tuple[Any, Any]:
        """Return vLLM's parser, and the request that it goes by."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        tools = {"tools": list(request.tools), "tool_choice": "auto"} if finds_calls else {}
        chat = ChatCompletionRequest(messages=[], chat_template_kwargs=template_kwargs, **tools)
        chat.structured_outputs = params.get("structured_outputs")
        chat.parallel_tool_calls = request.parallel_tool_calls
        parser = self._kind(reasoning_parser)(
            self._tokenizer, chat.tools, chat_template_kwargs=template_kwargs, model_config=self._model_config
        )
        if hasattr(parser, "set_prompt_token_ids") and not request.split_reasoning:
            parser.set_prompt_token_ids(list(request.token_ids))
        chat = parser.adjust_request(chat)
        params["structured_outputs"] = chat.extract_structured_outputs()
        for name in _ADJUSTED_FLAGS:
            params.setdefault(name, getattr(chat, name))
        return parser, chat
