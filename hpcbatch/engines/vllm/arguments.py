"""The arguments that vLLM starts with."""

import ast
import dataclasses
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcbatch.engines.base import POOLING, EngineConfig, EngineUnavailableError
from hpcbatch.engines.models.adapters import adapts_embeddings, lora_rank
from hpcbatch.engines.models.tokenizer_files import corrected_tokenizer
from hpcbatch.engines.sources import engine_source
from hpcbatch.errors import JobError, suggest
from hpcbatch.spec.job import Job

_MAX_LOGPROBS = 20
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others
# vLLM makes objects of its other mappings, and of these only on its command line.
_CONFIG_CLASSES = {
    "structured_outputs_config": "StructuredOutputsConfig",
    "reasoning_config": "ReasoningConfig",
    "pooler_config": "PoolerConfig",
}
_MAMBA_BLOCKS = r"exceeds available Mamba cache blocks \((?P<blocks>\d+)\)"
_SHARE_OF_MAMBA_BLOCKS = 0.9  # The free memory, and so the number of blocks, varies a little between starts.


def check_settings(job: Job) -> None:
    sampling, args = job.sampling, job.engine.args
    if (sampling.temperature or 0) > 2:
        raise JobError(f"vLLM takes a temperature of at most 2, not {sampling.temperature:g}. Lower it.")
    if args and (known := _argument_names(job)) and (name := min(args.keys() - known, default=None)):
        raise JobError(f"vLLM has no argument '{name}' (engine.args). {suggest(name, known)}")
    most = max(sampling.logprobs or 0, sampling.prompt_logprobs or 0)
    if most > _MAX_LOGPROBS and "max_logprobs" not in args:
        raise JobError(f"For {most} logprobs per token, vLLM needs --set engine.args.max_logprobs={most}.")


def _argument_names(job: Job) -> list[str]:
    classes = (node for node in engine_source(job, "engine/arg_utils.py").body if isinstance(node, ast.ClassDef))
    lines = (line for node in classes if node.name in ("EngineArgs", "AsyncEngineArgs") for line in node.body)
    return [ast.unparse(line.target) for line in lines if isinstance(line, ast.AnnAssign)]


def engine_args(config: EngineConfig) -> Any:
    import vllm.config
    from vllm import AsyncEngineArgs

    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    if unknown := config.args.keys() - known:
        name = min(unknown)
        raise EngineUnavailableError(f"vLLM has no argument '{name}' (engine.args). {suggest(name, known)}")
    args = {**_layout(config), **_defaults(config), **config.args}
    if tokenizer := corrected_tokenizer(config.model, config.args):
        args["tokenizer"] = tokenizer
    if config.lora and "enable_lora_embedding_modules" in known and adapts_embeddings(Path(config.lora)):
        args.setdefault("enable_lora_embedding_modules", True)  # Releases without this argument always load those.
    for name in (name for name in _CONFIG_CLASSES if isinstance(args.get(name), dict)):
        args[name] = getattr(vllm.config, _CONFIG_CLASSES[name])(**args[name])
    return AsyncEngineArgs(model=config.model, **args)


def _layout(config: EngineConfig) -> dict[str, Any]:
    tp = config.tp // config.attention_dp
    args: dict[str, Any] = {
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": config.pp,
        # Named, because vLLM may otherwise choose its Ray executor.
        "distributed_executor_backend": "mp" if tp * config.pp > 1 else "uni",
    }
    if config.attention_dp > 1:
        args |= {"data_parallel_size": config.attention_dp, "enable_expert_parallel": True}
    if config.leader:
        address, port = config.leader
        args |= {"nnodes": config.nodes, "node_rank": config.node_rank, "master_addr": address, "master_port": port}
        args["data_parallel_rpc_port"] = port + 1
    return args


def _defaults(config: EngineConfig) -> dict[str, Any]:
    # Requests without a seed draw from this one. With vLLM's default, all replicas would draw the same samples.
    # The nodes of one replica must agree on it.
    args: dict[str, Any] = {
        "disable_log_stats": True,
        "seed": config.leader[1] if config.leader else secrets.randbits(31),
    }
    if config.task in POOLING:
        args["runner"] = "pooling"
    elif not config.gpus:  # There vLLM crashes on a request that has a seed and is prefilled in chunks.
        args["enable_chunked_prefill"] = False
    if config.reasoning_parser:  # So that a schema constrains only what follows the reasoning.
        args["reasoning_parser"] = config.reasoning_parser
    if config.lora:
        rank = lora_rank(Path(config.lora))
        args |= {"enable_lora": True, "max_lora_rank": next((each for each in _LORA_RANKS if each >= rank), rank)}
    return args


def args_after_failed_start(cause: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that let the next start succeed, where the failure came from a default of ours.

    A hybrid model needs a Mamba cache block for each sequence. vLLM knows their number only once it has loaded.
    """
    if "max_num_seqs" not in given and (found := re.search(_MAMBA_BLOCKS, cause)):
        return {"max_num_seqs": max(1, int(int(found["blocks"]) * _SHARE_OF_MAMBA_BLOCKS))}
    return {}
