"""What the tests share: a folder with a job in it, and ways to run and watch that job."""

import asyncio
import base64
import contextlib
import functools
import importlib.metadata
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import psutil
import pytest
import yaml
from fake_engine import Echo, answer_to, long_answer_to
from PIL import Image

import hpcbatch
from hpcbatch.agent.context import Node
from hpcbatch.agent.server import AgentServer
from hpcbatch.launch.opening import opened, reusing
from hpcbatch.launch.resolving import resolve
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.mode import Mode
from hpcbatch.spec.results import sample_seed
from hpcbatch.store.attempts import Start
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch
from hpcbatch.store.progress import Progress, ProgressReader
from hpcbatch.worker.lending import OtherReplicas
from hpcbatch.worker.model.loader import EngineLoader
from hpcbatch.worker.prepare_stage import ShardFeeder
from hpcbatch.worker.preparer import Preparer
from hpcbatch.worker.replica import Replica

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FAKE = "fake_engine:FakeEngine"
STREAMING = "fake_engine:Streaming"
ECHO = "fake_engine:Echo"
SEEDED = "fake_engine:Seeded"
SLURM_CONTROLLER = "10.77.0.254"
CPU_VLLM = {
    "model": MODEL,
    "prompt": "{{ question }} Answer in one sentence.",
    "env": {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    "sampling": {"temperature": 0, "max_tokens": 32},
    "shard_rows": 2,
}
GPU = os.environ.get("TEST_GPU", "")  # The number of a real GPU for the engines. Without it, they use the CPU.
PART_OF_THE_GPU = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 2 << 30} if GPU else {}
VLLM_ARGS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256} | PART_OF_THE_GPU
ENGINE_ARGS = {
    "vllm": VLLM_ARGS,
    "sglang": {
        "dtype": "float32",
        "attention_backend": "torch_native",
        "max_total_tokens": 2048,
        "context_length": 256,
    },
}
QUESTIONS = [json.loads(line) for line in (ROOT / "examples/questions.jsonl").read_text().splitlines()]


def wait_until(condition, what, timeout=240):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.2)
    return result


def questions(count, **special):
    """`special` adds a word to some rows: questions(10, CRASH=[3])."""
    words = {index: f" {word}" for word, indexes in special.items() for index in indexes}
    return [{"id": index, "q": f"question {index}{words.get(index, '')}"} for index in range(count)]


def unbroken(rows):
    """What a run of the default job over these rows must give."""
    return [
        row | {"row_index": index} | _answer(f"Q: {row['q']}", sample_seed(0, index, 0))
        for index, row in enumerate(rows)
    ]


def _answer(prompt, seed):
    tokens = long_answer_to(prompt, seed)
    text = {"generated_text": " ".join(map(str, tokens)) or answer_to(prompt, seed), "finish_reason": "stop"}
    return text | {"num_input_tokens": len(prompt), "num_generated_tokens": len(tokens) or 3, "error": None}


def write_model(folder, **files):
    """The files of a model that no engine could load."""
    folder.mkdir(exist_ok=True)
    usual = {"config.json": "{}", "tokenizer_config.json": '{"chat_template": "x"}', "tokenizer.json": "{}"}
    for name, content in (usual | {"model.safetensors": "weights"} | files).items():
        (folder / name).write_text(content)
    return folder


def packaged(distribution, path):
    return Path(importlib.metadata.distribution(distribution).locate_file(path))


def chat_template(name):
    """A family's real one, as the trl package ships it."""
    return packaged("trl", f"trl/chat_templates/{name}.jinja").read_text()


def snapshot(folder):
    return {str(path): path.read_bytes() if path.is_file() else None for path in sorted(Path(folder).rglob("*"))}


class Project:
    def __init__(self, path):
        self.path = path
        self.out = path / "out"
        self.prefix = []
        self.program = [str(Path(sys.executable).with_name("hpcbatch"))]
        (path / "trace").mkdir()
        shutil.copy(ROOT / "tests/fake_engine.py", path)
        # The mark finds this test's processes, on any node. SPT_NOENV keeps process titles from overwriting it.
        marks = {"TEST_MARK": str(path), "SPT_NOENV": "1"}
        self.env = os.environ | marks | {"FAKE_TRACE": str(path / "trace"), "FAKE_GATE": str(path / "gate")}

    def write(self, rows=None, **settings):
        if rows is not None:
            (self.path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        job = {"input": "rows.jsonl", "output": "out", "model": "none", "prompt": "Q: {{ q }}", "engine": FAKE}
        job = {key: value for key, value in (job | settings).items() if value is not None}
        (self.path / "hpcbatch.yaml").write_text(yaml.safe_dump(job))
        return rows

    def program_stub(self, name, script):
        """It comes first on the path."""
        path = self.path / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/bash\n{script}\n")
        path.chmod(0o755)
        self.env["PATH"] = f"{path.parent}:{self.env['PATH']}"

    def write_site(self, **settings):
        path = Path(self.env["XDG_CONFIG_HOME"], "hpcbatch/site.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(settings))
        return path

    def trace_connections(self):
        """Has strace watch each node's task, and all that it starts. Returns what reads the addresses reached."""
        watch = "strace -f --seccomp-bpf -qq -e trace=connect,sendto,sendmsg -e signal=none"
        watch += f" -o {self.path}/net.$(hostname)"
        self.program_stub(
            "srun",
            'while [[ $1 != */python* ]]; do flags+=("$1"); shift; done\n'
            f'exec {shutil.which("srun")} "${{flags[@]}}" bash -c \'exec {watch} "$@"\' - "$@"',
        )

        def addresses():
            calls = "".join(path.read_text() for path in self.path.glob("net.node*"))
            assert "htons(53)" not in calls, "no name is looked up"
            found = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', calls)
            return set(found) - {"127.0.0.1", "::1", SLURM_CONTROLLER}

        return addresses

    @property
    def job(self):
        return hpcbatch.load_job(self.path / "hpcbatch.yaml")

    @property
    def folder(self):
        return RunFolder(self.out)

    def write_gated(self, count=400, **settings):
        """A job whose last row waits for the gate, so that it cannot end before the test has done its part."""
        return self.write(questions(count, WAIT=[count - 1]), **settings)

    def start(self, *arguments, **options):
        command = [*self.prefix, *self.program, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell makes its background jobs, which this may be, ignore Ctrl-C.
        hear_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, cwd=self.path, env=self.env, preexec_fn=hear_ctrl_c, **pipes | options)

    def finish(self, process, code=0):
        stdout, stderr = process.communicate(timeout=600)
        assert process.returncode == code, f"{stdout}\n{stderr}\n{self.logs()}"
        assert "Traceback" not in stderr
        return stdout + stderr

    def cli(self, *arguments, code=0):
        return self.finish(self.start(*arguments), code)

    def status(self):
        return json.loads(self.cli("status", self.out, "--json"))

    def logs(self):
        paths = [*self.path.glob("*.out"), *self.out.glob("launches/*/*.out"), *self.out.glob("logs/*/*.log")]
        return "\n".join(f"--- {path}\n{path.read_text(errors='replace')[-1500:]}" for path in paths)

    def exported(self, run=None):
        hpcbatch.Run(run or self.out).export(self.path / "export.jsonl")
        return [json.loads(line) for line in (self.path / "export.jsonl").read_bytes().splitlines()]

    def progress(self):
        return ProgressReader(self.folder).read() if self.folder.holds_a_run() else Progress()

    def rows_done(self):
        return self.progress().rows_done

    def wait_for_rows(self, count):
        wait_until(lambda: self.rows_done() >= count, f"{count} saved rows")

    def wait_until_ranks_hold_shards(self, count):
        def holders():
            return sum(bool(json.loads(path.read_text())["held"]) for path in self.out.glob("launches/*/*/rank-*"))

        wait_until(lambda: holders() >= count, f"{count} ranks to hold shards")

    def open_gate(self):
        """Lets the rows that say WAIT finish."""
        (self.path / "gate").touch()

    def events(self, kind):
        lines = [line for path in (self.path / "trace").iterdir() for line in path.read_text().split("\n")[:-1]]
        return sorted((event for event in map(json.loads, lines) if event["event"] == kind), key=lambda e: e["time"])

    def receipts(self):
        return {int(path.name.split(".")[0]): json.loads(path.read_text()) for path in self.out.glob("receipts/[0-9]*")}

    def stops(self):
        """Why each attempt ended; None if it was killed."""
        paths = [attempt / "stop.json" for attempt in sorted(self.out.glob("launches/*/attempt-*"))]
        return [json.loads(path.read_text())["reason"] if path.exists() else None for path in paths]

    def wait_for_attempt(self, count):
        wait_until(lambda: len(self.stops()) >= count, f"attempt {count}", 400)

    def let_finish(self, site, rows, *, redone=0):
        self.open_gate()
        self.cli("status", "out", "--watch")
        assert self.status()["state"] == "done", self.logs()
        assert self.exported() == unbroken(rows)
        assert len(self.events("answer")) <= len(rows) + redone
        assert "exactly once" in self.cli("verify", "out")
        site.wait_until_idle()
        self.assert_nothing_is_left()

    def processes(self, word=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == str(self.path) and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill_everything(self):
        """Frozen first, so that no process sees another die."""
        while processes := self.processes():
            for action in ("suspend", "kill"):
                for process in processes:
                    with contextlib.suppress(psutil.Error):
                        getattr(process, action)()
            time.sleep(0.1)

    def assert_nothing_is_left(self):
        wait_until(lambda: not self.processes(), "the job's processes to end", 20)

    def create_run(self, limit=None, restart=False, reuse=False):
        """Plans the run, and records a launch that is over."""
        resolved = resolve(self.job, Mode(restart, reuse, limit), has_gpus=False)
        with reusing(resolved) as matched, opened(matched) as run:
            launch = run.add_launch("here", 0)
        launch.mark_ended()
        return launch

    def run_without_ray(self, shards=None, **options):
        """Takes the real path from the input to the commit, in this process. An echo stands in for FakeEngine."""
        launch = self.create_run(**options)
        Echo.requests.clear()
        asyncio.run(work_through(launch, shards))
        return hpcbatch.Run(launch.folder.path)

    def results(self, name=None, content=None, **settings):
        """The output rows of a job over this file."""
        if name:
            (self.path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
            settings["input"] = name
        self.write(**settings)
        return self.exported(self.run_without_ray(restart=True).path)

    def refusal(self, **settings):
        with pytest.raises(hpcbatch.JobError) as caught:
            self.write(**settings)
            self.create_run(restart=True)
        return str(caught.value)


class NodeStoppedError(Exception):
    """Holds what the replica passed to the agent's `fail`."""


@contextlib.asynccontextmanager
async def running_replica(launch, shards):
    """Yield a Replica, and a function that feeds it a shard.

    The agent's server, the feeder and the replica are those of a job. They share this process, and do without Ray.
    """
    own = Launch(launch.folder, launch.number)
    if launch.job.engine.name == FAKE:
        own.job = change_job(launch.job, {"engine.name": ECHO})
    loop, loader = asyncio.get_running_loop(), EngineLoader()
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Preparer(launch)) as preparer,
        mock.patch.multiple("hpcbatch.worker.replica", SECONDS_BETWEEN_POLLS=0.005, _SECONDS_BETWEEN_SAVES=0.05),
    ):
        agent = AgentServer(Node(launch, launch.attempt(0), Start("", ["here"], 0, shards), 0, Path(scratch)))
        replica = await Replica.start(
            own, agent, agent.register(os.getpid(), 0), 1, OtherReplicas("alone", None), loader
        )
        feeder = ShardFeeder(agent, preparer.prepare, [functools.partial(replica.submit_threadsafe, loop)])

        async def run():
            await replica.run(loader)
            if agent.failure:
                raise NodeStoppedError(agent.failure)

        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(run())
                try:
                    yield replica, functools.partial(asyncio.to_thread, feeder.feed)
                finally:
                    agent.supervisor.stopping = True
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            replica.close()


async def work_through(launch, shards=None):
    """One shard after another, so that the first always settles the hooks' columns."""
    folder = launch.folder
    shards = sorted(set(range(len(folder.plan.shards))) - folder.committed()) if shards is None else list(shards)
    async with running_replica(launch, shards) as (replica, hand_over):
        for shard in shards:
            await hand_over(shard)
            while replica._queued or len(replica._writers) > replica._deferred:
                await asyncio.sleep(0.001)
        while replica._writers:
            await asyncio.sleep(0.01)


def run_real_engine(project, engine, *arguments, code=0, **args):
    project.env["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    if "kv_cache_memory_bytes" not in args:
        project.env["VLLM_CPU_KVCACHE_SPACE"] = "1"
    settings = [f"--set=engine.args.{key}={json.dumps(value)}" for key, value in (ENGINE_ARGS[engine] | args).items()]
    project.cli("run", *arguments, "--engine", engine, *settings, code=code)
    project.assert_nothing_is_left()


def texts(rows, prefix=""):
    """Each row's answer, or else why it has none."""
    ends = ((row[f"{prefix}error"], row[f"{prefix}generated_text"], row[f"{prefix}finish_reason"]) for row in rows)
    return [error["kind"] if error else reason if text is None else text for error, text, reason in ends]


def picture(colour, file_format="PNG", size=(32, 32)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), file_format)
    return file.getvalue()


def data_uri(colour):
    return f"data:image/png;base64,{base64.b64encode(picture(colour)).decode()}"


@contextlib.contextmanager
def serving(handler):
    """A server of our own on the loopback address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def shell(project, *command):
    """Starts it on the login node, with hpcbatch on the path."""
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"
    program, project.program = project.program, []
    try:
        return project.start(*command)
    finally:
        project.program = program


def sbatch(project, wrapper, *arguments, options=()):
    return project.finish(
        shell(project, "sbatch", "--parsable", *options, ROOT / "slurm" / wrapper, *arguments)
    ).strip()
