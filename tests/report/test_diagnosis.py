"""`status` names the first real cause, and what to change."""

import errno
import shlex

import pytest
from staging import Stage
from support import ECHO, questions

import hpcbatch
from hpcbatch.host.oom import OomWatch
from hpcbatch.report.rules import RULES
from hpcbatch.store.files import explain_storage_fault
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.launches import timestamp

PREFIX = "\x1b[0;36m(EngineCore pid=812)\x1b[0m ERROR 01-01 10:00:00 [core.py:1104] "
LAST_TRACEBACK = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
GPU_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.96 GiB."
NCCL = (
    "[rank1]:[E101 ProcessGroupNCCL.cpp:683] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
)
CONTEXT = (
    "ValueError: To serve at least one request with the model's max seq len (40960), (5.62 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (2.1 GiB). "
)
LINES = [
    ("context_too_large", f"{CONTEXT}Based on the available memory, the estimated maximum model length is 15280. "),
    ("context_too_large", CONTEXT),
    ("no_room_for_cache", "ValueError: No available memory for the cache blocks. Try increasing it."),
    ("gpu_in_use", "ValueError: Free memory on device on startup is less than desired GPU memory utilization (0.9)."),
    ("gpu_out_of_memory", GPU_MEMORY),
    ("gpu_out_of_memory", "RuntimeError: HIP out of memory."),
    ("host_out_of_memory", "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
    ("sigbus", "Fatal Python error: Bus error"),
    ("quota", "OSError: [Errno 122] Disk quota exceeded: '/home/me/.triton'"),
    ("disk_full", "OSError: [Errno 28] No space left on device"),
    ("gpu_fault", "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
    ("old_driver", "RuntimeError: The NVIDIA driver on your system is too old (found version 11040)."),
    ("old_driver", "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain."),
    ("too_many_sequences", "ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (512). Each decode"),
    (
        "quantization_block",
        "ValueError: Weight input_size_per_partition = 192 is not divisible by weight quantization block_k = 128.",
    ),
    ("unsupported_gpu", "RuntimeError: CUDA error: no kernel image is available for execution on the device"),
    ("illegal_memory_access", "RuntimeError: CUDA error: an illegal memory access was encountered"),
    ("no_nvcc", "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist"),
    ("no_nvcc", "/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found"),
    ("no_ninja", "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'"),
    ("no_c_compiler", "RuntimeError: Failed to find C compiler. Please specify via CC environment variable"),
    ("no_python_headers", "/tmp/a/cuda_utils.c:5:10: fatal error: Python.h: No such file or directory"),
    ("no_kernels", "RuntimeError: Artifact not found locally. FLASHINFER_NO_DOWNLOAD is set — refusing to download."),
    ("limit_reached", "RuntimeError: can't start new thread"),
    ("slow_load", "it did not load in 3600 s (timeouts.load)"),
    ("nccl_timeout", NCCL),
    ("nccl_error", "RuntimeError: NCCL error: unhandled system error"),
    ("stall", "it made no progress for 600 s (timeouts.stall)"),
]


def diagnoses():
    return hpcbatch.Run("out").status().diagnoses


def test_every_rule_has_a_line():
    assert {kind for kind, _ in LINES} == {rule.kind for rule in RULES}


@pytest.mark.parametrize(("kind", "line"), LINES)
def test_the_cause_is_found_under_later_tracebacks(project, cli, kind, line):
    stage = Stage(project).begin()
    noise = "WARNING 01-01 [x.py:1] Could not cache it: No space left on device\n"
    log = stage.death(1, 5, "KeyError: 'rank'", f"{noise}{PREFIX}{line}\n" + f"{LAST_TRACEBACK}\n" * 2000)
    stage.beat(1, failure="the engine failed to start: KeyError: 'rank'.")
    stage.end("failed", "On node2, the engine failed to start: KeyError: 'rank'.")
    [found] = diagnoses()
    assert (found.kind, found.node, found.log) == (kind, "node2", str(log)) and found.evidence.endswith(line.strip())
    said = " ".join(cli("status", "out").split())
    assert said.index(found.cause) < said.index("KeyError") and found.fix in said
    assert "log out/logs/0002-0/node2-replica-0.log" in said
    with pytest.raises(hpcbatch.RunFailedError) as caught:
        hpcbatch.Run("out").wait()
    assert found.fix in str(caught.value)


def test_the_context_that_fits_is_offered(project, cli):
    stage = Stage(project, shards=[]).begin(nodes=1)
    stage.beat(0, counters=Counters())
    stage.death(0, 5, LINES[0][1])
    assert "hpcbatch resume out --set engine.args.max_model_len=15280" in cli("status", "out")
    stage.beat(0, counters=Counters(saved_tokens=9))
    assert diagnoses()[0].command is None, "the context of a run with saved work may not shrink"


def test_the_earliest_death_counts_unless_it_only_followed_another(project, cli):
    stage = Stage(project).begin(4)
    stage.death(0, 10, "EngineDeadError", NCCL)
    assert [(each.kind, each.node) for each in diagnoses()] == [("nccl_timeout", "node1")]
    stage.death(1, 30, "OSError: [Errno 28] No space left on device")
    stage.death(2, 20, GPU_MEMORY)
    assert [(each.kind, each.node) for each in diagnoses()] == [("gpu_out_of_memory", "node3")]


def test_a_replica_across_nodes_points_to_the_node_at_fault(project, cli):
    stage = Stage(project).begin(1)
    other = stage.log("node9-replica-0", GPU_MEMORY)
    stage.death(0, 10, f"its part on node9 died: it said little (see {other})", NCCL)
    assert [(each.kind, each.node, each.log) for each in diagnoses()] == [("gpu_out_of_memory", "node9", str(other))]


def test_slurm_tells_of_a_task_that_was_killed_for_memory(project, cli):
    stage = Stage(project).begin()
    (stage.launch.path / "7_0_log.out").write_text("srun: error: node2: task 1: Out Of Memory\n")
    stage.end("node_lost", then="PENDING")
    assert [(each.kind, each.node) for each in diagnoses()] == [("host_out_of_memory", "node2")]
    stage.begin().queue("RUNNING")
    assert [each.kind for each in diagnoses()] == ["host_out_of_memory"], "it explains the restart"
    stage.end("time_limit").begin().end("failed", "Too many errors.")
    assert diagnoses() == [], "the attempts share the log"


def test_what_stopped_the_run_comes_before_what_it_survived(project, cli):
    stage = Stage(project).begin()
    stage.death(0, 10, GPU_MEMORY)
    assert diagnoses()[0].cause == "The GPU ran out of memory. The run went on."
    stage.end("storage", explain_storage_fault(OSError(errno.EDQUOT, "")))
    assert [each.kind for each in diagnoses()] == ["quota"]


def test_a_job_that_failed_beside_a_live_one(project, cli):
    now = timestamp()
    (stage := Stage(project, alongside=True).begin(time=now)).death(1, 10, GPU_MEMORY)
    stage.end("failed")
    Stage(project, alongside=True).begin(time=now)
    assert [(each.kind, each.node) for each in diagnoses()] == [("gpu_out_of_memory", "node2")]


def test_only_a_recent_kill_for_memory_explains_a_death(tmp_path, monkeypatch):
    monkeypatch.setattr("hpcbatch.host.oom._COUNTERS", counters := tmp_path / "vmstat")
    counters.write_text("pgfault 9\noom_kill 4\n")
    now = 0
    watch = OomWatch(lambda: now)
    assert not watch.has_killed_lately()
    counters.write_text("pgfault 9\noom_kill 5\n")
    now = 10
    watch.poll()
    assert watch.has_killed_lately()
    now = 100
    assert not watch.has_killed_lately()


def test_a_death_that_no_rule_knows_is_still_told(project, cli):
    stage = Stage(project).begin()
    stage.death(1, 9, "KeyError: 'later'")
    log = stage.death(0, 3, "KeyError: 'first'")
    [found] = diagnoses()
    assert (found.cause, found.evidence, found.log) == (
        "Processes died 2 times. The run went on.",
        "KeyError: 'first'",
        str(log),
    )
    stage.end("time_limit", then="RUNNING").begin()
    assert diagnoses() == []


def test_a_slow_node_is_named_and_an_idle_one_is_not(project, cli):
    stage = Stage(project).begin(5)
    stage.beat(4, counters=Counters(999, 30, tokens=50, busy_seconds=15, full_seconds=15))  # It has only just loaded.
    for rank, (tokens, seconds) in enumerate([(9000, 90), (10_000, 100), (2500, 100), (1200, 12)]):
        stage.beat(rank, counters=Counters(99, 99, tokens=tokens, busy_seconds=100, full_seconds=seconds))
    [found] = diagnoses()
    assert (found.node, found.cause) == ("node3", "node3 is slow, down to 25% of the others' throughput.")


@pytest.mark.parametrize(
    ("program", "full", "found"), [(95, 20, ["slow_program"]), (95, 95, []), (30, 20, [])], ids=["slow", "full", "tail"]
)
def test_a_busy_program_is_named_only_while_the_engine_waits(project, program, full, found):
    Stage(project).begin().beat(
        0, counters=Counters(9, 9, busy_seconds=100, full_seconds=full, program_seconds=program)
    )
    assert [each.kind for each in diagnoses()] == found


def test_truncation_comes_with_the_command_that_cures_it(project, cli, quick_cli):
    project.results(rows=questions(100, **{"is long": range(38)}), engine=ECHO, sampling={"max_tokens": 3})
    [found] = diagnoses()
    assert found.cause == "38% of answers hit max_tokens."
    assert "hpcbatch retry out --truncated --max-tokens 12\n" in cli("status", "out")
    quick_cli(*shlex.split(found.command)[1:])
    assert diagnoses() == [] and hpcbatch.Run("out").status().rows_truncated == 0
    cli("report", "out", "report.html")
    assert "38 truncated rows, with max_tokens 12" in (project.path / "report.html").read_text()


def test_no_more_tokens_are_offered_than_the_context_holds(project):
    for context, command in [(8, "--max-tokens 8"), (3, "None")]:
        engine = {"name": ECHO, "args": {"max_model_len": context}}
        project.results(rows=questions(1, **{"is long": [0]}), engine=engine, sampling={"max_tokens": 3})
        assert str(diagnoses()[0].command).endswith(command)


@pytest.mark.ray
@pytest.mark.slow
def test_a_real_sigbus_in_an_engines_child_is_named_though_the_run_recovers(project):
    project.env["FAKE_SIGBUS_ONCE"] = str(project.path / "mapped")
    project.write(questions(50))
    project.cli("run")
    status = project.status()
    [found] = status["diagnoses"]
    assert (status["state"], found["kind"]) == ("done", "sigbus") and found["log"].endswith("-replica-0.log")
    assert list(project.out.glob("logs/*/*-ray/raylet.out")), "Ray's logs are saved from scratch"
    said = project.cli("logs", "out")
    assert "Fatal Python error: Bus error" in said and "Ray's own logs were saved to out/logs/0001-0/" in said
    project.cli("report", "out", "report.html")
    assert (project.path / "report.html").read_text().count('<rect class="death"') == 1
