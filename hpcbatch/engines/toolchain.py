"""The compilers and the GPU driver that this machine offers the engines."""

import ctypes
import importlib.util
import os
import re
import shutil
import sysconfig
from pathlib import Path

from msgspec import Struct


class Toolchain(Struct, frozen=True):
    """None stands for what is missing."""

    driver_cuda: str | None  # the newest CUDA version that the driver runs
    torch_cuda: str | None  # the CUDA version that PyTorch was built for
    nvcc: str | None
    c_compiler: str | None
    python_h: str | None

    def problems(self) -> list[str]:
        found = []
        if self.driver_cuda and self.torch_cuda and _major(self.driver_cuda) < _major(self.torch_cuda):
            found.append(
                f"has a driver for CUDA {self.driver_cuda}, and PyTorch needs CUDA {self.torch_cuda}: install the "
                "engine for an older CUDA, or choose newer nodes with slurm.constraint."
            )
        if not self.c_compiler:
            found.append("has no C compiler, which Triton needs: load one in node.setup, as in `module load gcc`.")
        if not self.python_h:
            found.append("has no Python.h, which Triton needs: install hpcbatch on a Python from uv or conda.")
        return found


def find_toolchain() -> Toolchain:
    header = Path(sysconfig.get_paths()["include"], "Python.h")
    compiler = find_c_compiler() or find_zig()
    return Toolchain(_driver_cuda(), _torch_cuda(), find_nvcc(), compiler, str(header) if header.exists() else None)


def find_nvcc() -> str | None:
    """Look where FlashInfer and DeepGEMM look."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def find_c_compiler() -> str | None:
    """Look where Triton looks."""
    return shutil.which(os.environ["CC"]) if os.environ.get("CC") else shutil.which("gcc") or shutil.which("clang")


def find_zig() -> str | None:
    """The `vllm` extra installs Zig, whose `zig cc` is a C compiler that needs nothing from the system."""
    return shutil.which(f"{folder}/zig") if (folder := _package_folder("ziglang")) else None


def _driver_cuda() -> str | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None


def _torch_cuda() -> str | None:
    """Read from its source, since importing PyTorch is slow."""
    folder = _package_folder("torch")
    found = folder and re.search(r"(?m)^cuda\b.*= *['\"]([\d.]+)", (folder / "version.py").read_text())
    return found[1] if found else None


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _major(version: str) -> int:
    return int(version.partition(".")[0])
