"""This node's GPUs, and the variables that select among them.

NVIDIA has one mask. AMD has two that stack: ROCR's selects among the node's GPUs, and HIP's, or CUDA's, among those.
"""

import os
import subprocess
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcbatch.errors import JobError

MASKS = CUDA, HIP, ROCR = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_AMD_DRIVER = Path("/dev/kfd")
_AMD_CARDS = Path("/sys/class/drm")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int


def is_amd(env: Mapping[str, str]) -> bool:
    """Slurm sets all three masks, unless the site has told it the maker."""
    return not _NVIDIA_DRIVER.exists() and (HIP in env or ROCR in env or _AMD_DRIVER.exists())


def visible_gpus(env: Mapping[str, str]) -> list[str]:
    """Return their numbers or UUIDs."""
    cuda, hip, rocr = (_listed(env.get(name)) for name in MASKS)
    inner = hip if is_amd(env) and hip is not None else cuda
    if is_amd(env) and rocr is not None:
        indexes = [str(index) for index in range(len(rocr))]
        # Slurm writes the node's numbers into every mask, and stacked they would select other GPUs, or none.
        return inner if inner is not None and inner != rocr and set(inner) <= set(indexes) else indexes
    return [str(number) for number in range(len(installed_gpus()))] if inner is None else inner


def mask_for(gpus: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """vLLM refuses to start on ROCm when these two differ."""
    return dict.fromkeys((CUDA, HIP) if is_amd(env) else (CUDA,), ",".join(gpus))


def settle_masks(env: MutableMapping[str, str]) -> None:
    """Make the masks agree, as Ray and the engines require."""
    if not is_amd(env):
        env.pop(HIP, None)
        env.pop(ROCR, None)
    elif env.keys() & MASKS:
        env.update(mask_for(visible_gpus(env), env))
    env.pop("GPU_DEVICE_ORDINAL", None)  # Slurm's fourth mask, which HIP would stack on the others.


def chosen_mask(chosen: Sequence[int | str], env: Mapping[str, str]) -> dict[str, str]:
    names = [str(gpu).strip() for gpu in chosen]
    stacks = is_amd(env) and ROCR in env
    known = (_listed(env[ROCR]) or []) if stacks else visible_gpus(env)
    is_open = not env.keys() & MASKS
    for name in names:
        if names.count(name) > 1 or not (name in known or (is_open and name.startswith(("GPU-", "MIG-")))):
            raise JobError(
                f"--gpus names '{name}'{' twice' if names.count(name) > 1 else ''}, and this process has the GPUs: "
                f"{', '.join(known) or 'none'}. Name each once, as in --gpus 2,3."
            )
    if stacks:
        return {ROCR: ",".join(names)} | mask_for([str(index) for index in range(len(names))], env)
    # CUDA's own order is by speed, and nvidia-smi's by slot.
    return mask_for(names, env) | ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if is_open else {})


def installed_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        sizes = sorted(_AMD_CARDS.glob("renderD*/device/mem_info_vram_total")) if _AMD_DRIVER.exists() else []
        reachable = [size for size in sizes if os.access(f"/dev/dri/{size.parents[1].name}", os.R_OK)]
        return [Gpu("AMD", int(size.read_text())) for size in reachable]
    rows = (line.rpartition(", ") for line in listing.splitlines())
    return [Gpu(name, int(size) << 20 if size.isdecimal() else 0) for name, _, size in rows if name]


def memory_of(chosen: Sequence[str], env: Mapping[str, str]) -> int | None:
    """Return the memory of the chosen GPUs, else of the visible ones. If those are uncertain, take the largest."""
    installed, gpus = installed_gpus(), chosen or visible_gpus(env)
    if any(gpu.startswith("MIG-") for gpu in gpus):
        return None
    # Only --gpus is known to count as the driver's tool does.
    is_sure = chosen and all(gpu.isdecimal() and int(gpu) < len(installed) for gpu in chosen)
    sizes = [gpu.memory for gpu in installed]
    return (min(sizes[int(gpu)] for gpu in chosen) if is_sure else max(sizes, default=0)) or None


def _listed(mask: str | None) -> list[str] | None:
    if mask is None:
        return None
    return [gpu.strip() for gpu in mask.split(",") if gpu.strip() not in ("", "-1", "NoDevFiles")]
