"""vLLM on its async API, with the batch limits of its offline API."""

import asyncio
import copy
import dataclasses
import itertools
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hpcbatch.engines.base import Completion, Embedding, Engine, EngineConfig, EngineUnavailableError, Request, refusal
from hpcbatch.engines.detokenizer import detokenize
from hpcbatch.engines.model import lora_rank
from hpcbatch.errors import suggest
from hpcbatch.spec.features import ALL_FEATURES
from hpcbatch.spec.results import Logprob, TokenLogprobs, ToolCall
from hpcbatch.spec.sampling import CONSTRAINTS

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others
_NEED_DECODING = ("stop", "logprobs", "prompt_logprobs")


class VllmEngine(Engine):
    takes_token_ids = True
    features = ALL_FEATURES

    async def start(self) -> None:
        import vllm
        import vllm.exceptions
        from vllm.inputs import tokens_input
        from vllm.lora.request import LoRARequest
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        self._llm = AsyncLLM.from_engine_args(
            self._engine_args(vllm.AsyncEngineArgs),
            # Any other context gets the small batches of a latency-minded server.
            usage_context=UsageContext.LLM_CLASS,
        )
        self._count_steps()
        self._ids = itertools.count()
        self._tokens_input = tokens_input
        self._params = vllm.SamplingParams
        self._pooling_params = vllm.PoolingParams
        self._structured = StructuredOutputsParams
        self._lora = LoRARequest("adapter", 1, self.config.lora) if self.config.lora else None
        self._parsers = (
            _Parsers(self._llm, self.config) if self.config.reasoning_parser or self.config.tool_parser else None
        )
        self._final_only = RequestOutputKind.FINAL_ONLY
        self._row_errors = getattr(vllm.exceptions, "VLLMClientError", ValueError)  # ValueError in 0.26
        self.context_length = self._llm.model_config.max_model_len
        # Half as many again wait in its queue, so that a free slot is filled in the very next step.
        self.max_in_flight = self._llm.vllm_config.scheduler_config.max_num_seqs * 3 // 2
        if self.config.task != "embed":
            self.cache_tokens = getattr(self._llm.vllm_config.cache_config, "kv_cache_size_tokens", None)
        # A copy, since a tokenizer refuses to change its settings while another thread uses it.
        self._decoder = copy.deepcopy(getattr(self._llm.renderer.tokenizer, "backend_tokenizer", None))
        self._decoding = ThreadPoolExecutor(1, "decode")

    async def follow(self) -> None:
        """The workers of `vllm serve --headless`, configured exactly as on the first node."""
        import vllm
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.executor.multiproc_executor import MultiprocExecutor

        args = self._engine_args(vllm.AsyncEngineArgs)
        config = args.create_engine_config(usage_context=UsageContext.LLM_CLASS, headless=True)
        MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)

    def _count_steps(self) -> None:
        """A stat logger would be the public way, but it turns on statistics for every token."""
        self._steps = 0
        process_outputs = self._llm.output_processor.process_outputs

        def counting(*args: Any, **kwargs: Any) -> Any:
            self._steps += 1
            return process_outputs(*args, **kwargs)

        self._llm.output_processor.process_outputs = counting

    def _engine_args(self, kind: Any) -> Any:
        config = self.config
        known = [field.name for field in dataclasses.fields(kind)]
        for name in config.args.keys() - known:
            raise EngineUnavailableError(f"vLLM has no argument '{name}' (engine.args). {suggest(name, known)}")
        defaults: dict[str, Any] = {
            # Named, because inside Ray vLLM may otherwise choose its Ray executor.
            "distributed_executor_backend": "mp" if config.tp * config.pp > 1 else "uni",
            "disable_log_stats": True,
        }
        if config.leader:
            defaults |= {"nnodes": config.nodes, "node_rank": config.node_rank}
            defaults["master_addr"], defaults["master_port"] = config.leader
        if config.task == "embed":
            defaults["runner"] = "pooling"
        elif not config.gpus:  # There vLLM crashes on a request that has a seed and is prefilled in chunks.
            defaults["enable_chunked_prefill"] = False
        if config.reasoning_parser:  # So that a schema constrains only what follows the reasoning.
            defaults["reasoning_parser"] = config.reasoning_parser
        if config.lora:
            rank = lora_rank(Path(config.lora))
            defaults |= {"enable_lora": True, "max_lora_rank": next((r for r in _LORA_RANKS if r >= rank), rank)}
        return kind(
            model=config.model,
            tensor_parallel_size=config.tp,
            pipeline_parallel_size=config.pp,
            **{**defaults, **config.args},
        )

    async def generate(self, request: Request) -> Completion:
        sampling = dict(request.sampling)
        options: dict[str, Any] = {}
        parse = None
        try:
            if self._parsers:
                parse = self._parsers.prepare(request, sampling, options)
            params = self._sampling_params(sampling, request.seed)
            prompt = await self._prompt(request)
        except (ValueError, self._row_errors) as error:
            raise refusal(error) from error
        output = await self._last(
            self._llm.generate(prompt, params, str(next(self._ids)), lora_request=self._lora, **options)
        )
        if (reason := output.outputs[0].finish_reason) in ("abort", "error"):
            raise RuntimeError(f"vLLM ended a request with '{reason}'")
        return await asyncio.wrap_future(self._decoding.submit(self._completion, output, params, parse))

    def _completion(self, output: Any, params: Any, parse: Any) -> Completion:
        answer = output.outputs[0]
        text = answer.text
        if not params.detokenize:
            shown = answer.token_ids[:-1] if answer.finish_reason == "stop" else answer.token_ids
            text = detokenize(self._decoder, output.prompt_token_ids, shown, params.skip_special_tokens)
        reasoning, text, calls = parse(text, answer.token_ids) if parse else (None, text, None)
        return Completion(
            text,
            answer.finish_reason,
            len(output.prompt_token_ids),
            len(answer.token_ids),
            token_ids=answer.token_ids,
            logprobs=_logprobs(answer.token_ids, answer.logprobs, params.logprobs),
            prompt_logprobs=_logprobs(output.prompt_token_ids, output.prompt_logprobs, params.prompt_logprobs),
            reasoning=reasoning,
            tool_calls=calls,
            num_cached_tokens=output.num_cached_tokens,
        )

    async def embed(self, request: Request) -> Embedding:
        prompt, params = await self._prompt(request), self._pooling_params(task="embed")
        output = await self._last(self._llm.encode(prompt, params, str(next(self._ids)), lora_request=self._lora))
        return Embedding(output.outputs.data.float().numpy(), len(request.token_ids))

    def _sampling_params(self, sampling: Mapping[str, Any], seed: int) -> Any:
        values = {key: value for key, value in sampling.items() if key not in CONSTRAINTS}
        for key in sampling.keys() & CONSTRAINTS:
            values["structured_outputs"] = self._structured(**{key.removesuffix("_schema"): sampling[key]})
        if "logit_bias" in values:
            values["logit_bias"] = {int(token): bias for token, bias in values["logit_bias"].items()}
        # vLLM decodes each token on the event loop, which only stop strings and logprobs need.
        values["detokenize"] = self._decoder is None or not values.keys().isdisjoint(_NEED_DECODING)
        return self._params(**values, seed=seed, output_kind=self._final_only)

    async def _prompt(self, request: Request) -> Any:
        if not request.images:
            return self._tokens_input(list(request.token_ids))
        prompt = {"prompt_token_ids": list(request.token_ids), "multi_modal_data": {"image": list(request.images)}}
        try:
            return await self._llm.renderer.process_for_engine_async(prompt, time.time())
        except (RuntimeError, IndexError, AssertionError) as error:  # How it says that placeholders and images differ.
            raise refusal(error) from error

    async def _last(self, outputs: AsyncIterator[Any]) -> Any:
        try:
            [output] = [last async for last in outputs]
        except self._row_errors as error:
            if self._llm.errored:
                raise
            raise refusal(error) from error
        return output

    def progress(self) -> float:
        return self._steps

    def tokens_in_progress(self) -> int:
        states = self._llm.output_processor.request_states.values()
        return sum(len(state.detokenizer.output_token_ids) for state in states if state.detokenizer)

    async def close(self) -> None:
        self._llm.shutdown()


def _logprobs(tokens: Sequence[int], places: Any, count: int | None) -> list[TokenLogprobs] | None:
    """Each place maps token ids to their logprob and rank. The prompt's first place is empty."""
    if count is None or places is None:
        return None
    entries = []
    for token, place in zip(tokens, places, strict=True):
        ranked = sorted((place or {}).items(), key=lambda item: item[1].rank)[:count]
        top = [Logprob(other, each.decoded_token, each.logprob) for other, each in ranked]
        own = place[token] if place else None
        entries.append(TokenLogprobs(token, own and own.decoded_token, own and own.logprob, top))
    return entries


class _Parsers:
    """vLLM's reasoning and tool-call parsers, used as its server uses them."""

    def __init__(self, llm: Any, config: EngineConfig) -> None:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.parser import ParserManager

        self._config = config
        self._tokenizer = llm.renderer.tokenizer
        self._model_config = llm.model_config
        self._chat_request = ChatCompletionRequest
        self._kind = ParserManager.get_parser(
            tool_parser_name=config.tool_parser,
            reasoning_parser_name=config.reasoning_parser,
            enable_auto_tools=bool(config.tool_parser),
            model_name=config.model,
            is_harmony=llm.model_config.hf_config.model_type == "gpt_oss",
        )
        self._kind(self._tokenizer, None, model_config=self._model_config)  # Fails now if it does not suit the model.

    def prepare(self, request: Request, sampling: dict[str, Any], options: dict[str, Any]) -> Any:
        """Adds what the parser needs to `sampling` and to the options of `generate`. Returns the parsing function."""
        template_kwargs = dict(request.chat_template_kwargs)
        finds_calls = bool(request.tools and self._config.tool_parser and request.tool_choice == "auto")
        tools = {"tools": list(request.tools), "tool_choice": "auto"} if finds_calls else {}
        chat = self._chat_request(messages=[], chat_template_kwargs=template_kwargs, **tools)
        parser = self._kind(
            self._tokenizer, chat.tools, chat_template_kwargs=template_kwargs, model_config=self._model_config
        )
        sampling.setdefault("skip_special_tokens", parser.adjust_request(chat).skip_special_tokens)
        if self._config.reasoning_parser:
            options["reasoning_ended"] = parser.is_reasoning_end(list(request.token_ids))
            options["reasoning_parser_kwargs"] = {"chat_template_kwargs": template_kwargs}

        def parse(text: str, tokens: Sequence[int]) -> tuple[str | None, str, list[ToolCall] | None]:
            reasoning, content, calls = parser.parse(
                text, chat, enable_auto_tools=finds_calls, model_output_token_ids=tokens
            )
            return reasoning, content or "", [ToolCall(call.name, call.arguments) for call in calls or []] or None

        return parse
