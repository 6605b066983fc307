"""Records what a release offers: its public names, and small run folders that it wrote.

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

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from public_names import public_names
from tokenizers import Tokenizer, models, pre_tokenizers

HERE = Path(__file__).resolve().parent
ROOT = Path("/tmp/hb-released")  # As long as the tests' own folders, so that it can be replaced inside a pickle.
HPCBATCH = [sys.executable, "-P", "-m", "hpcbatch"]

ENGINE = '''\
import asyncio, os
from hpcbatch.engines import Completion, Engine, RowError

class Seeded(Engine):
    """Answers with the seed and the prompt. Rows that hold $HOLD never finish, and $REFUSE fails others."""
    cache_tokens = 1_000_000

    def tokens_in_progress(self):
        return super().tokens_in_progress()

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


def write_model(folder):
    folder.mkdir()
    words = ["<unk>", "user", "assistant", "Q:", "question", *map(str, range(12))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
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
    (HERE / f"{commit}.json").write_text(json.dumps(public_names(), indent=1, sort_keys=True) + "\n")
    ROOT.mkdir()
    try:
        write_runs()
        with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as archive:
            # Logs hold the paths of the machine that ran this.
            archive.add(ROOT, ".", filter=lambda member: None if member.name.endswith(".log") else member)
    finally:
        shutil.rmtree(ROOT)
