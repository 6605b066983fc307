"""vLLM's own chat rendering, for the models whose prompts it builds in Python and not from a Jinja template."""

import copy
from collections.abc import Mapping
from typing import Any

from hpcbatch.engines.base import EngineConfig
from hpcbatch.engines.models.chat_template import with_both_reasoning_keys
from hpcbatch.engines.vllm.arguments import engine_args
from hpcbatch.spec.prompt import Messages, parts_of

_MISTRAL_ID_LENGTH = 9


class VllmRenderer:
    def __init__(self, model: str, args: Mapping[str, Any]) -> None:
        from vllm.config import DeviceConfig, VllmConfig
        from vllm.renderers import ChatParams
        from vllm.renderers.registry import renderer_from_config
        from vllm.utils.mistral import is_mistral_tokenizer

        model_config = engine_args(
            EngineConfig(model=model, args={**args, "mm_processor_cache_gb": 0})
        ).create_model_config()
        model_config.quantization = None  # vLLM would check it against this machine's GPU.
        self._renderer = renderer_from_config(VllmConfig(model_config=model_config, device_config=DeviceConfig("cpu")))
        self._params = ChatParams
        self.tokenizer = self._renderer.tokenizer
        self._is_mistral = is_mistral_tokenizer(self.tokenizer)

    def render(self, messages: Messages, tools: list[dict[str, Any]], options: dict[str, Any]) -> str | list[int]:
        # vLLM changes the tool calls in place.
        shaped = [self._shape(message) for message in copy.deepcopy(messages)]
        options = options | {"tools": copy.deepcopy(tools) or None, "tokenize": self._is_mistral}
        _, prompt = self._renderer.render_messages(shaped, self._params(chat_template_kwargs=options))
        return list(prompt["prompt_token_ids"]) if "prompt_token_ids" in prompt else str(prompt["prompt"])

    def _shape(self, message: dict[str, Any]) -> dict[str, Any]:
        if any(part["type"] == "audio" for part in parts_of(message)):
            raise ValueError("audio needs a Jinja template; set chat_template, or engine.args.tokenizer_mode: hf")
        if any(part["type"] != "text" for part in parts_of(message)):
            if self._is_mistral:
                raise ValueError("images do not go with Mistral's own format; set engine.args.tokenizer_mode: hf")
            message["content"] = [part if part["type"] == "text" else _blank_image() for part in parts_of(message)]
        if not self._is_mistral:
            return with_both_reasoning_keys(message)
        # As vLLM's server does: Mistral takes no longer ids.
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
            if key in holder:
                holder[key] = holder[key][-_MISTRAL_ID_LENGTH:]
        if "reasoning_content" in message:
            message.setdefault("reasoning", message.pop("reasoning_content"))
        return message


def _blank_image() -> dict[str, Any]:
    """It only makes vLLM write the placeholder. The engine gets the real image."""
    from PIL import Image

    return {"type": "image_pil", "image_pil": Image.new("RGB", (32, 32))}
