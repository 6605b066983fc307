"""What a line of a log means, and what to change. To teach `status` a new fault, add a rule here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    kind: str
    pattern: str  # for one line
    cause: str
    fix: str
    engine: str | None = None  # it holds for this one alone
    settings: str = ""  # flags for `resume` while no row is done; {name} is the pattern's group of that name
    follows_others: bool = False  # it is also what the survivors of another fault say


_FIX_FOR_CONTEXT = "Raise engine.tp, or lower engine.args.max_model_len, which takes --reuse once a row is done."
_GPU_MEMORY = r"(CUDA|HIP)( error:)? out of memory|torch\.(cuda\.)?OutOfMemoryError"

# The first rule that matches a line is used.
RULES = (
    Rule(
        "context_too_large",
        r"estimated maximum model length is (?P<tokens>\d+)",
        "The KV cache cannot hold one whole context.",
        _FIX_FOR_CONTEXT,
        settings="--set engine.args.max_model_len={tokens}",
    ),
    Rule(
        "context_too_large",
        r"larger than the (available KV cache memory|maximum number of tokens that can be stored in KV cache)",
        "The KV cache cannot hold one whole context.",
        _FIX_FOR_CONTEXT,
    ),
    Rule(
        "no_room_for_cache",
        r"No available memory for the cache blocks|Not enough memory\. Please try to increase --mem-fraction-static",
        "The weights leave no GPU memory for the KV cache.",
        "Raise engine.tp, or use a quantized model.",
    ),
    Rule(
        "too_many_sequences",
        r"exceeds available Mamba cache blocks \((?P<blocks>\d+)\)",
        "A hybrid model needs a Mamba cache block for each sequence, and has fewer than max_num_seqs.",
        "Set engine.args.max_num_seqs to that number of blocks or less. Where it is unset, the replica lowers it "
        "and loads again.",
        settings="--set engine.args.max_num_seqs={blocks}",
    ),
    Rule(
        "quantization_block",
        r"not divisible by weight quantization block",
        "tp cuts a quantized layer inside a block.",
        "Lower engine.tp, and add GPUs with engine.pp. For a mixture of experts, set engine.attention_dp.",
    ),
    Rule(
        "gpu_in_use",
        r"less than desired GPU memory utilization",
        "Something else holds part of the GPU's memory.",
        "Leave the node out with slurm.exclude, or lower engine.args.gpu_memory_utilization.",
    ),
    Rule(
        "gpu_out_of_memory",
        _GPU_MEMORY,
        "The GPU ran out of memory.",
        "If that was while loading, raise engine.tp. Else lower engine.args.mem_fraction_static.",
        engine="sglang",
    ),
    Rule(
        "gpu_out_of_memory",
        _GPU_MEMORY,
        "The GPU ran out of memory.",
        "If that was while loading, raise engine.tp. Else lower engine.args.gpu_memory_utilization or "
        "engine.args.max_num_seqs for vLLM, and engine.max_in_flight for another engine.",
    ),
    Rule(
        "host_out_of_memory",
        r"oom[-_]kill events?\b|: Out Of Memory|for lack of host memory|Cannot allocate memory|can't allocate memory"
        r"|std::bad_alloc|\bMemoryError\b",
        "The node, or the job's share of it, ran out of memory.",
        "Raise slurm.mem or slurm.mem_per_gpu, or run fewer replicas on a node.",
    ),
    Rule(
        "sigbus",
        r"\*\*\* SIGBUS|Bus error|(signal|by|with) SIGBUS|creating shared memory segment",
        "A process could not use its shared memory (SIGBUS): /dev/shm is probably too small.",
        "Bind the host's /dev/shm into the container, or ask the site for more. `hpcbatch doctor --nodes 1` shows it.",
    ),
    Rule(
        "quota",
        r"Disk quota exceeded|The disk quota is used up",
        "A disk quota is used up, of bytes or of files.",
        "Free some where the message points. If that is your home, set HF_HOME and node.scratch to other places.",
    ),
    Rule(
        "disk_full",
        r"No space left on device|The disk is full",
        "A disk is full.",
        "Free some space where the message points. If that is the node's own disk, set node.scratch to a larger one.",
    ),
    Rule(
        "gpu_fault",
        r"uncorrectable (ECC|NVLink) error|fallen off the bus|the engine cannot be killed",
        "A GPU is faulty or hangs.",
        "Leave the node out with slurm.exclude, and tell the site.",
    ),
    Rule(
        "old_driver",
        r"driver on your system is too old|driver version is insufficient|compiled with an unsupported toolchain",
        "The node's GPU driver is older than the engine's CUDA.",
        "Install the engine for an older CUDA, or choose newer nodes with slurm.constraint.",
    ),
    Rule(
        "unsupported_gpu",
        r"no kernel image is available",
        "The engine was not built for this kind of GPU.",
        "Choose newer GPUs with slurm.gpu_type, or install a build of the engine for these.",
    ),
    Rule(
        "illegal_memory_access",
        r"illegal memory access",
        "A GPU kernel crashed (an illegal memory access).",
        "Try engine.args.enforce_eager=true, a lower engine.args.max_num_batched_tokens, or another "
        "engine.args.attention_backend. If it is always one node, leave it out with slurm.exclude.",
    ),
    Rule(
        "no_nvcc",
        r"Could not find nvcc|nvcc'?:? (command )?not found|nvcc: No such file|No such file or directory: '\S*nvcc'"
        r"|CUDA_HOME environment variable is not set",
        "The engine compiles a GPU kernel, and the node has no nvcc.",
        "Load a CUDA toolkit in node.setup, or install prebuilt kernels with `vllm download-kernels` where there "
        "is a network.",
    ),
    Rule(
        "no_ninja",
        r"No such file or directory: 'ninja'|Ninja is required|ninja: (command )?not found",
        "The engine compiles a GPU kernel, and the node has no ninja.",
        "Install it beside the engine, with `pip install ninja`.",
    ),
    Rule(
        "no_c_compiler",
        r"Failed to find C(\+\+)? compiler|No working C\+\+ compiler found",
        "The engine compiles code as it starts, and the node has no compiler.",
        "Load one in node.setup, as in `module load gcc`, or install one beside vLLM with `pip install ziglang`.",
    ),
    Rule(
        "no_python_headers",
        r"Python\.h: No such file|'Python\.h' file not found",
        "The engine compiles code as it starts, and this Python has no Python.h.",
        "Install hpcbatch on a Python from uv or conda, or ask the site for its Python's development package.",
    ),
    Rule(
        "no_kernels",
        r"FLASHINFER_NO_DOWNLOAD is set",
        "The model needs FlashInfer kernels that are not installed.",
        "Run `vllm download-kernels` in the job's environment, where there is a network.",
    ),
    Rule(
        "limit_reached",
        r"Too many open files|can't start new thread|pthread_create failed",
        "The node allows too few open files, processes or threads.",
        "Ask the site for a higher ulimit -n or -u. `hpcbatch doctor --nodes 1` shows them.",
    ),
    Rule(
        "slow_load",
        r"it did not load in \S+ s",
        "The engine did not load in time.",
        "Raise timeouts.load, or put the model on a faster file system.",
    ),
    Rule(
        "nccl_timeout",
        r"caught collective operation timeout|NCCL.*(timed out|watchdog got stuck)",
        "The GPUs of a replica timed out while waiting for each other (NCCL).",
        "Across nodes, set node.interface to the fast network. Within one, try env.NCCL_P2P_DISABLE=1. If it is "
        "always one node, leave it out with slurm.exclude.",
        follows_others=True,
    ),
    Rule(
        "nccl_error",
        r"NCCL error",
        "The GPUs of a replica cannot reach each other.",
        "Across nodes, set node.interface. For details in the log, set env.NCCL_DEBUG=INFO.",
        follows_others=True,
    ),
    Rule(
        "stall",
        r"it made no progress for \S+ s",
        "The engine held requests and made no progress.",
        "If one step can take that long, raise timeouts.stall. If it is always one node, use slurm.exclude.",
        follows_others=True,
    ),
)
