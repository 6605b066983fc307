"""Lets vLLM start on a GPU node that has no network and no compiler. The user's own variables win."""

import importlib.util
import os
import shlex
import sys
import tempfile
from pathlib import Path

from hpcbatch.engines.toolchain import find_c_compiler, find_nvcc, find_zig
from hpcbatch.errors import quoted

# Optional FlashInfer kernels that vLLM would compile with nvcc as it starts.
_FLASHINFER_EXTRAS = (
    "VLLM_USE_FLASHINFER_SAMPLER",
    "VLLM_ALLREDUCE_USE_FLASHINFER",
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER",
)


def adapt_to_toolchain() -> None:
    """Call it before vLLM is imported."""
    env = os.environ
    # The environment's own programs, such as ninja. It need not have been activated.
    env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    defaults: dict[str, str] = {}
    if not importlib.util.find_spec("flashinfer_jit_cache"):
        defaults |= dict.fromkeys(_FLASHINFER_EXTRAS, "0")
    has_own_kernels = env.keys() & {"FLASHINFER_CUBIN_DIR", "FLASHINFER_CUBINS_REPOSITORY"}
    if not (has_own_kernels or importlib.util.find_spec("flashinfer_cubin")):
        # With a repository that is no URL, vLLM chooses kernels that need no download.
        defaults |= {"FLASHINFER_CUBINS_REPOSITORY": "off", "FLASHINFER_NO_DOWNLOAD": "1"}
    if not find_nvcc():
        defaults["VLLM_USE_DEEP_GEMM"] = "0"
    env.update(defaults | dict(env))
    if not find_c_compiler() and (zig := find_zig()):
        env["CC"] = _as_c_compiler(zig)


def _as_c_compiler(zig: str) -> str:
    """Triton takes CC as one program, without arguments. TMPDIR is the job's scratch folder."""
    folder = Path(tempfile.mkdtemp(prefix="zig"))
    cache = quoted(folder)
    script = f'#!/bin/sh\nZIG_GLOBAL_CACHE_DIR={cache} ZIG_LOCAL_CACHE_DIR={cache} exec {shlex.quote(zig)} cc "$@"\n'
    (folder / "cc").write_text(script)
    (folder / "cc").chmod(0o700)
    return str(folder / "cc")
