"""The vLLM engine. These modules import vLLM only when they use it, so a login node can load them."""

from hpcbatch.engines.vllm.engine import VllmEngine

__all__ = ["VllmEngine"]
