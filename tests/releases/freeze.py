"""Records what a release offers: the names that its user docs show, and small run folders that it wrote.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE .venv/bin/python tests/releases/freeze.py COMMIT

writes COMMIT.json and COMMIT.tar.xz beside this file. test_releases.py holds later code to them.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from public_names import documented, public_names
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import hpcbatch

HERE = Path(__file__).resolve().parent
ROOT = Path("/tmp/hb-released")  # As long as the tests' own folders, so that it can be replaced inside a pickle.
HPCBATCH = [sys.executable, "-P", "-m", "hpcbatch"]

ENGINE = '''\
import asyncio, os
from hpcbatch.engines import Completion, Engine, RowError

class Seeded(Engine):
    """Answers with the seed and the prompt. Rows that hold $HOLD never finish, and $REFUSE fails others."""

    async def generate(self, request):
        prompt = request.messages[-1]["content"][-20:] if request.messages else str(list(request.token_ids))
        if os.environ.get("HOLD", "\\0") in prompt:
            await asyncio.Event().wait()
        if os.environ.get("REFUSE", "\\0") in prompt:
            raise RowError("not now")
        with open("asked", "a") as file:
            print(prompt, file=file)
        return Completion(f"{request.seed} {prompt}", "stop", len(prompt), 2)

class SeededTokens(Seeded):
    takes_token_ids = True

class Continuing(Seeded):
    """Saves two tokens before it answers, and logs the saved tokens that it continues from."""
    features = frozenset({"chat", "continuation"})

    async def generate(self, request):
        if saved := list(request.partial.token_ids):
            with open("asked", "a") as file:
                print("after", saved, file=file)
        else:
            request.partial.extend([7, 8])
        answer = await super().generate(request)
        return Completion(answer.text, "stop", answer.num_input_tokens, 2, token_ids=[7, 8])

class Spelling(Engine):
    """Answers with all that it was asked."""
    features = frozenset({"chat", "complete", "transcribe", "json_schema", "reasoning_parser"})

    async def generate(self, request):
        if "json_schema" in request.sampling:
            return Completion('{"score": 1, "more": 2}', "stop", 1, 2)
        asked = list(request.messages), list(request.token_ids), self.config.reasoning_parser
        return Completion(f"<think>so</think> {asked}", "stop", 1, 2)

    async def transcribe(self, request):
        return Completion(f"{len(request.audio[0].samples)} samples", "stop", 1, 2)

class SpellingTokens(Spelling):
    takes_token_ids = True
'''
HOOKS = """\
def before(row):
    return None if row["id"] == 2 else row | {"q": row["q"].upper(), "doubled": 2 * row["id"]}

def after(row):
    return row | {"length": len(row["generated_text"])}

def tool(number):
    with open("asked", "a") as file:
        print("tool", number, file=file)
    return 2 * number

async def program(row, llm):
    first = await llm.chat(f"first {row['id']}")
    doubled = await llm.step(tool, row["id"])
    return {"first": first.text, "doubled": doubled, "second": (await llm.chat(f"Q: {row['q']}")).text}
"""
ROWS = [{"id": n, "q": f"question {n}" + " late" * (n in (5, 10)) + " odd" * (n in (1, 5, 10))} for n in range(12)]


def make(name, rows=ROWS, **settings):
    folder = ROOT / name
    folder.mkdir()
    (folder / "engine.py").write_text(ENGINE)
    (folder / "hooks.py").write_text(HOOKS)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    job = {"input": "rows.jsonl", "output": "out", "model": "none", "prompt": "Q: {{ q }}", "engine": "engine:Seeded"}
    (folder / "hpcbatch.yaml").write_text(json.dumps(job | {"shard_rows": 4} | settings))
    return folder


def call(folder, *arguments, **env):
    subprocess.run([*HPCBATCH, *arguments], cwd=folder, env=os.environ | env, check=True)


def kill_at(folder, rows_done, *arguments):
    """Kills the command and all that it started, once this many rows are saved and the late ones are in flight."""
    process = psutil.Popen([*HPCBATCH, *arguments], cwd=folder, env=os.environ | {"HOLD": "late"})
    status = [*HPCBATCH, "status", "out", "--json"]
    while (
        f'"rows_done": {rows_done},' not in subprocess.run(status, cwd=folder, capture_output=True, text=True).stdout
        or len(list(folder.glob("out/work/*/claim.*"))) < 2
    ):
        time.sleep(1)
    time.sleep(3)
    processes = [process, *process.children(recursive=True)]
    for action in ("suspend", "kill"):
        for each in processes:
            getattr(each, action)()
    process.wait()


def record_end(folder):
    """Saves the rows that the release gives when it finishes this run, and leaves the run as it is."""
    shutil.copytree(folder / "out", folder / "kept")
    call(folder, "run")
    call(folder, "export", "out", "expected.jsonl")
    shutil.rmtree(folder / "out")
    (folder / "kept").rename(folder / "out")
    (folder / "asked").unlink(missing_ok=True)


def write_model(folder, ending="assistant"):
    folder.mkdir()
    words = ["<unk>", "user", "assistant", "Q:", "question", *map(str, range(12)), "<s>", "<think>", "</think>"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", words.index("<s>"))])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}" + ending
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text("{}")
    (folder / "generation_config.json").write_text('{"temperature": 0.6}')
    (folder / "model.safetensors").write_text("weights")


def write_unfinished_work():
    """Returns killed runs with saved tokens, hook results, a program's calls, and answers that --reuse kept."""
    folders = [
        make("continuing", engine="engine:Continuing"),
        make("postprocessed", postprocess="hooks.py:after"),
        make("program", prompt=None, program="hooks.py:program"),
    ]
    for folder in folders:
        kill_at(folder, 10, "run")
    call(reusing := make("reusing", [row for row in ROWS if "late" not in row["q"]]), "run")
    (reusing / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    kill_at(reusing, 10, "run", "--reuse")
    return [*folders, reusing]


def write_runs_with_old_defaults():
    """Finished runs of jobs that 8c40c5b was the last to answer in this way, or to accept."""
    turns = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": "an answer"}]
    text, tokens = {"engine": "engine:Spelling"}, {"engine": "engine:SpellingTokens", "model": "./model"}
    schema = {"type": "object", "properties": {"score": {"type": "integer"}}}
    segments = [{"audio": "half-silent.wav", "offset": n, "duration": 1} for n in range(8)]
    folders = [
        make("answered", [{"messages": turns, "system": "Be brief."}] * 8, prompt=None, **text),
        make("empty", [{"q": ""}] * 8, system="codebook.md", **text),
        make("thinking", sampling={"max_tokens": 8}, **tokens),
        make("bos", task="complete", prompt="<s> {{ q }}", **tokens),
        make("cp1252", input="rows.csv", **text),
        make("splits", input="data", **text),
        make("parsed", format="parquet", sampling={"json_schema": schema}, **text),
        make("segments", segments, task="transcribe", prompt=None, **text),
    ]
    (ROOT / "empty/codebook.md").write_text("Code each answer.")
    write_model(ROOT / "thinking/model", ending="assistant <think> {# </think> #}")
    write_model(ROOT / "bos/model")
    (ROOT / "cp1252/rows.csv").write_text("q\n" + "café\n" * 8, "cp1252")
    (ROOT / "splits/data").mkdir()
    for split in ("train", "test"):
        shutil.copy(ROOT / "splits/rows.jsonl", ROOT / f"splits/data/{split}.jsonl")
    soundfile.write(ROOT / "segments/half-silent.wav", np.repeat([0.5, 0, 0, 0], 16_000), 1000)
    for folder in folders:
        call(folder, "run")
        call(folder, "export", "out", "expected.jsonl")


def write_runs():
    grouped = [row | {"topic": row["id"] % 3} for row in ROWS]
    finished = [
        make("jsonl", sampling={"seed": 7}),
        make("parquet", input="rows.parquet"),
        make("hooks", preprocess="hooks.py:before", postprocess="hooks.py:after", format="parquet"),
        make("samples", sampling={"n": 3}, format="jsonl.zst"),
        make("grouped", grouped, group_by="topic"),
        make("tokens", model="./model", engine="engine:SeededTokens"),
    ]
    write_model(ROOT / "tokens/model")
    for folder in finished:
        call(folder, "run")
    kill_at(killed := make("killed", sampling={"n": 2}), 10, "run")
    call(retrying := make("retrying"), "run", REFUSE="odd")
    kill_at(retrying, 10, "retry", "out", "--failed")
    for folder in (*finished, killed, retrying, *write_unfinished_work()):
        record_end(folder)

    queued = make("queued", node={"python": "python"}, slurm={"gpus_per_node": 0}, sampling={"seed": 7})
    (queued / "bin").mkdir()
    for name, output in {"sbatch": "Submitted batch job 999999", "srun": ""}.items():
        (queued / "bin" / name).write_text(f"#!/bin/sh\necho {output}\n")
        (queued / "bin" / name).chmod(0o755)
    call(
        queued, "submit", PATH=f"{queued}/bin:{Path(sys.executable).parent}:{shutil.which('env').removesuffix('/env')}"
    )
    shutil.rmtree(queued / "bin")
    shutil.copy(ROOT / "jsonl/expected.jsonl", queued)


if __name__ == "__main__":
    [commit] = sys.argv[1:]
    os.environ |= {"XDG_STATE_HOME": os.devnull, "PYTHONDONTWRITEBYTECODE": "1", "CUDA_VISIBLE_DEVICES": ""}
    names = documented(public_names(), Path(hpcbatch.__file__).parent.parent)
    (HERE / f"{commit}.json").write_text(json.dumps(names, indent=1, sort_keys=True) + "\n")
    ROOT.mkdir()
    try:
        write_runs()
        if commit == "8c40c5b":
            write_runs_with_old_defaults()
        with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as archive:
            # Logs hold the paths of the machine that ran this.
            archive.add(ROOT, ".", filter=lambda member: None if member.name.endswith(".log") else member)
    finally:
        shutil.rmtree(ROOT)
