"""What determines a run's results, and so may not change when it resumes."""

from typing import Any

from msgspec import Struct

from hpcbatch.spec.job import Job

# Engine arguments that change speed or memory use only. Any other counts as part of the work.
TUNING_ARGS = frozenset(
    """
    async_scheduling attention_backend batch_size block_size compilation_config cpu_offload_gb
    cudagraph_capture_sizes disable_custom_all_reduce disable_log_stats distributed_executor_backend
    download_dir enable_chunked_prefill enable_expert_parallel enable_prefix_caching enforce_eager
    gpu_memory_utilization kv_cache_memory_bytes long_prefill_token_threshold max_cudagraph_capture_size
    max_model_len max_num_batched_tokens max_num_seqs max_retries num_gpu_blocks_override
    safetensors_load_strategy swap_space timeout trust_remote_code
    """.split()  # noqa: SIM905
)


class Model(Struct, frozen=True):
    """The job's model, pinned."""

    location: str  # a local folder, or the name as given for an engine that loads no files
    revision: str | None = None  # the Hub commit
    fingerprint: str | None = None  # for a folder of the user's, which has no commit
    chat_template: str | None = None  # its checksum
    sampling_defaults: dict[str, Any] = {}


def effective_sampling(job: Job, model: Model) -> dict[str, Any]:
    return model.sampling_defaults | job.sampling.model_dump(exclude_none=True)


def describe_work(job: Job, model: Model, output_format: str) -> dict[str, Any]:
    """Unset values are left out, so that a run stays valid when later releases add keys."""
    work = {
        "model": f"a folder with checksum {model.fingerprint}" if model.fingerprint else job.model,
        "revision": model.revision or job.revision,
        "chat template": model.chat_template,
        "engine.name": job.engine.name,
        "system": job.system,
        "prompt": job.prompt,
        "format": output_format,
        "output_prefix": job.output_prefix or None,
        **{f"sampling.{key}": value for key, value in effective_sampling(job, model).items()},
        **{f"read.{key}": value for key, value in job.read.model_dump().items()},
        **{f"engine.args.{key}": value for key, value in job.engine.args.items() if key not in TUNING_ARGS},
    }
    return {key: value for key, value in work.items() if value is not None}


def work_differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def show(value: Any) -> str:
        return "unset" if value is None else repr(value)

    return [
        f"{key} was {show(before.get(key))}, and is now {show(now.get(key))}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def context_shrank(before: Job, now: Job) -> str | None:
    """Unset means the model's whole context."""
    old, new = (job.engine.args.get("max_model_len") for job in (before, now))
    if isinstance(new, int) and new > 0 and (old is None or (isinstance(old, int) and new < old)):
        return f"engine.args.max_model_len was {old or 'the whole context'}, and may only grow, not be {new}"
    return None
