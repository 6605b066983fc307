"""The versions of what runs here. They are read from metadata, which takes no GPU and no time."""

import contextlib
import functools
import importlib.metadata
import platform

_PACKAGES = ("hpcbatch", "ray", "vllm", "sglang", "torch", "transformers")


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in (f"{name}-cpu", name):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(distribution)
    return found
