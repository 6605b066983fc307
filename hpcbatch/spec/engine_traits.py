"""What sets each engine apart, for the code that lays a job out, checks it and reports on it.

These are a table, and not attributes of the engines' classes, so that `status` imports no engine and no user's code.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineTraits:
    """The defaults are for a user's own engine."""

    path: str | None = None  # where its class is; that module imports the engine's library only in `start`
    packages: tuple[str, ...] = ()  # that the nodes need
    lora_packages: tuple[str, ...] = ()  # and those that they also need for an adapter
    is_local: bool = False  # It runs the job's model files as they are, so any such engine gives the same answers.
    is_server: bool = False  # It sends its requests to engine.url, and takes no GPU.
    can_split: bool = True  # a model over several GPUs
    has_prefix_cache: bool = True
    needs_a_whole_context: bool = True  # It does not load unless its KV cache holds one context.
    context_arg: str = "max_model_len"
    auto_context: int | None = None  # the value of that argument by which it fits the context to its memory
    long_context_variable: str | None = None  # Unless this is set, it refuses a context longer than the model's.
    may_take_all_memory: bool = False  # It may fill a GPU, unless the job gives it a share.
    needs_group_ports: bool = False  # Its attention groups meet on fixed ports, unless it is given others.


BUILT_IN_ENGINES = {
    "vllm": EngineTraits(
        "hpcbatch.engines.vllm:VllmEngine",
        ("vllm",),
        is_local=True,
        auto_context=-1,
        long_context_variable="VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        may_take_all_memory=True,
    ),
    "sglang": EngineTraits(
        "hpcbatch.engines.sglang:SglangEngine",
        ("sglang",),
        is_local=True,
        needs_a_whole_context=False,
        context_arg="context_length",
        needs_group_ports=True,
    ),
    "transformers": EngineTraits(
        "hpcbatch.engines.transformers.engine:TransformersEngine",
        ("torch", "transformers"),
        lora_packages=("peft",),
        is_local=True,
        can_split=False,
        has_prefix_cache=False,
        needs_a_whole_context=False,
    ),
    "openai": EngineTraits("hpcbatch.engines.openai:OpenAIEngine", is_server=True, can_split=False),
}
_OWN = EngineTraits()


def traits_of(name: str) -> EngineTraits:
    return BUILT_IN_ENGINES.get(name, _OWN)
