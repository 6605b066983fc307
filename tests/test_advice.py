"""The commands, flags and keys that any message suggests exist, and a path in a command is quoted."""

import ast
import re
import shlex

import pytest
from support import ECHO, ROOT, questions

from hpcbatch.cli import app
from hpcbatch.spec.job import all_keys
from hpcbatch.store.attempts import Attempt

COMMANDS = [name for name in app if not name.startswith("-")]
# Flags of Slurm, Ray, the containers' runtimes, tar and the engines are named in these.
OTHER_PROGRAMS = re.compile(
    r"\b(srun|sbatch|tar|hf download|SGLang)\b|vllm serve|--licenses|--mem-fraction|--whole|--exclusive"
)


def texts_in(path):
    """An f-string's values become {code}."""
    tree = ast.parse(path.read_text())
    parts = {id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(
                p.value if isinstance(p, ast.Constant) else f"{{{ast.unparse(p.value)}}}" for p in node.values
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in parts:
            yield node.value


MESSAGES = [text for path in ROOT.glob("hpcbatch/**/*.py") for text in texts_in(path) if text.count(" ") > 1]


def flags_of(command):
    return {name for argument in app[command].assemble_argument_collection() for name in argument.names}


def test_a_suggested_command_has_its_flags_and_quotes_its_path():
    found = [each for text in MESSAGES for each in re.findall(rf"hpcbatch ({'|'.join(COMMANDS)})\b([^`\n]*)", text)]
    assert len(found) > 30
    for command, rest in found:
        rest = re.split(r"[.,] | -- ", rest)[0]
        assert set(re.findall(r"--[\w-]+", rest)) <= flags_of(command), (command, rest)
        assert re.fullmatch(r"(?! \{).*| \{quoted\(.*", rest), (command, rest)


def test_the_flags_and_keys_that_messages_name_exist():
    known = {"--help"}.union(*map(flags_of, COMMANDS))
    prose = [re.sub(r"\{[^{}]*\}", "{}", text) for text in MESSAGES if re.search(r"[a-z] [a-z]+ [a-z]", text)]
    flags = {flag for text in prose if not OTHER_PROGRAMS.search(text) for flag in re.findall(r"--[a-z][\w-]+", text)}
    sections = "engine|slurm|node|container|timeouts|sampling|read"
    keys = {key for text in prose for key in re.findall(rf"(?<![\w./])(?:{sections})\.[a-z]\w+", text)}
    keys |= {key for text in prose for key in re.findall(r"--set ([a-z_]+)=", text)}
    assert len(flags) > 20 and len(keys) > 30
    assert (flags - known, keys - set(all_keys())) == (set(), set())


@pytest.mark.lengthy
def test_following_the_suggestions_finishes_a_run_in_a_folder_with_a_space(project, quick_cli):
    def follow(message, code=0):
        return quick_cli(*shlex.split(re.findall(r"hpcbatch ([^,`\n]+)", message)[0]), code=code)

    project.write(
        questions(4, **{"is long": [1]}), engine=ECHO, output="my run", shard_rows=2, sampling={"max_tokens": 4}
    )
    project.run_without_ray(shards=[0])
    said = follow(quick_cli("retry", "my run", "--truncated", code=1))
    said = follow(said)
    assert "cut short" not in said and "Wrote 4 rows" in follow(said)
    next((project.path / "my run/data").iterdir()).write_text("damaged")
    assert "Done: 4 rows" in follow(follow(quick_cli("export", "my run", "a.jsonl", code=1)))


WITH_A_BAD_ROW = [
    *[{"prompt": "a b"}] * 20,
    {"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]},
]


def over_the_error_limit(project, monkeypatch):
    project.write(questions(4, REFUSE=[0]), engine=ECHO)
    return project.run_without_ray()


def stopped_trial(project, monkeypatch):
    project.write(questions(8), engine=ECHO, shard_rows=2)
    return project.run_without_ray(shards=[], limit=4)


def trial_with_bad_rows(project, monkeypatch):
    project.write(WITH_A_BAD_ROW, prompt=None, engine=ECHO, sampling={"max_tokens": 1})
    return project.run_without_ray(limit=21)


def out_of_gpu_hours(project, monkeypatch):
    project.write(questions(4), engine=ECHO, shard_rows=2, max_gpu_hours=2)
    run = project.run_without_ray(shards=[0])
    (project.out / "launches/0001/attempt-0").mkdir(exist_ok=True)
    monkeypatch.setattr(Attempt, "gpu_hours", lambda attempt: 3)
    return run


def bad_and_truncated_rows(project, monkeypatch):
    project.write(WITH_A_BAD_ROW, prompt=None, engine=ECHO, sampling={"max_tokens": 1})
    return project.run_without_ray()


def failed_program(project, monkeypatch):
    (project.path / "ask.py").write_text("async def ask(row, llm):\n    return {'a': (await llm.chat(row['q'])).text}")
    project.write(questions(30, REFUSE=[0]), engine=ECHO, prompt=None, program="ask.py:ask", sampling={"max_tokens": 1})
    return project.run_without_ray()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "make",
    [
        over_the_error_limit,
        stopped_trial,
        trial_with_bad_rows,
        out_of_gpu_hours,
        bad_and_truncated_rows,
        failed_program,
    ],
)
def test_each_command_that_status_prints_works_as_it_is(project, quick_cli, monkeypatch, make):
    run = make(project, monkeypatch)
    advised = re.findall(r"(?m)hpcbatch (.+)$", quick_cli("status", run.path))
    assert advised
    for command in advised:  # A retry alone cannot mend a row that is always refused.
        quick_cli(*shlex.split(command), code=int(make is over_the_error_limit and "retry" in command))
    assert run.status().state == "done"
