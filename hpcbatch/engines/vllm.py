"""vLLM on its async API, with the batch limits of its offline API."""

import dataclasses
import itertools
from typing import Any

from hpcbatch.engines.base import Completion, Engine, EngineUnavailableError, Request, RowError
from hpcbatch.errors import suggest


class VllmEngine(Engine):
    takes_token_ids = True

    async def start(self) -> None:
        import vllm
        import vllm.exceptions
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind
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
        self._final_only = RequestOutputKind.FINAL_ONLY
        self._row_errors = getattr(vllm.exceptions, "VLLMClientError", ValueError)  # ValueError in 0.26
        self.context_length = self._llm.model_config.max_model_len
        # Half as many again wait in its queue, so that a free slot is filled in the very next step.
        self.max_in_flight = self._llm.vllm_config.scheduler_config.max_num_seqs * 3 // 2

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
        defaults = {
            # Named, because inside Ray vLLM may otherwise choose its Ray executor.
            "distributed_executor_backend": "mp" if config.tp * config.pp > 1 else "uni",
            "disable_log_stats": True,
        }
        return kind(
            model=config.model,
            tensor_parallel_size=config.tp,
            pipeline_parallel_size=config.pp,
            **{**defaults, **config.args},
        )

    async def generate(self, request: Request) -> Completion:
        params = self._params(**request.sampling, seed=request.seed, output_kind=self._final_only)
        prompt = self._tokens_input(list(request.token_ids))
        try:
            [output] = [last async for last in self._llm.generate(prompt, params, str(next(self._ids)))]
        except self._row_errors as error:
            if self._llm.errored:
                raise
            raise RowError(str(error)) from error
        answer = output.outputs[0]
        if answer.finish_reason in ("abort", "error"):
            raise RuntimeError(f"vLLM ended a request with '{answer.finish_reason}'")
        return Completion(answer.text, answer.finish_reason, len(request.token_ids), len(answer.token_ids))

    def progress(self) -> float:
        return self._steps

    async def close(self) -> None:
        self._llm.shutdown()
