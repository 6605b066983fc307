"""Hooks and programs that are given as callables, and how a change to one is noticed."""

import asyncio
import base64
import importlib
import re
import subprocess
import sys

import pytest
from support import ECHO, questions, work_through

import hpcbatch
from hpcbatch.launch.opening import opened
from hpcbatch.launch.resolving import resolve
from hpcbatch.spec.loading import change_job

pytestmark = pytest.mark.lengthy
SCRIPT = """
import dataclasses, enum, functools, re
from random import choice
import numpy as np, pydantic
import helper
from hpcbatch.launch.code.callables import as_source

WORDS, LIMIT, WEIGHTS, UNUSED = {"one", "two", "three"}, 5, np.arange(4), 1

class Kind(enum.Enum):
    A = "a"

@dataclasses.dataclass
class Rule:
    pattern: re.Pattern = re.compile("a+")

    @property
    def size(self):
        return 7

class Answer(pydantic.BaseModel):
    score: int = pydantic.Field(le=10)

@functools.cache
def depth(number, step=1):
    return number and depth(number - step)

def tool(city: str):
    return choice([Answer, tool.cost, helper.SIZE])

tool.cost, helper.SIZE = 11, 13

def make(scale):
    return lambda row: [Rule().size, Kind.A, depth(LIMIT), WORDS, WEIGHTS * scale, helper.clean, tool, 1 in {"x", "y"}]

print(as_source(functools.partial(make(2), row=3)).split(b"\\n")[0])
"""
CHANGES = {
    '"two"': '"four"',
    ", 5,": ", 6,",
    "arange(4)": "arange(5)",
    '"a"': '"b"',
    "a+": "a*",
    "return 7": "return 8",
}
CHANGES |= {"step=1": "step=2", "make(2)": "make(3)", "row=3": "row=4", "* scale": "+ scale"}
CHANGES |= {"le=10": "le=9", "city: str": "city: int", "= 11": "= 12", ", 13": ", 14"}


def test_the_fingerprint_changes_with_all_that_the_function_uses_and_with_nothing_else(project):
    (project.path / "helper.py").write_text("def clean(row): return row")
    sources = [
        SCRIPT,
        SCRIPT.replace(", 1\n", ", 2\n# A comment.\n"),
        *(SCRIPT.replace(*each) for each in CHANGES.items()),
    ]
    program = "import sys\nfor source in sys.argv[1:]: exec(source, globals())"

    def fingerprints(seed, *sources):
        env = project.env | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", program, *sources], env=env, text=True).splitlines()

    first, same, *changed = fingerprints("1", *sources)
    assert [first, first] == [same, *fingerprints("2", SCRIPT)]
    assert len({first, *changed}) == 1 + len(CHANGES)


def test_a_job_takes_callables_and_its_run_keeps_them(project, quick_cli, caplog):
    (project.path / "own_words.py").write_text("ENDING = '?'")
    sys.path.append(str(project.path))
    (project.path / "late.py").write_text("change = str.upper")
    import own_words

    own_words.ENDING = "!"

    def shout(row):
        import late

        return row | {"q": late.change(row["q"])}

    async def ask(row, llm):
        return {"said": (await llm.chat(row["q"] + own_words.ENDING)).text}

    project.write(questions(4), engine=ECHO, prompt=None, shard_rows=2)
    assert "question 0!" in hpcbatch.check(change_job(project.job, {"program": ask})).first_prompt
    job = change_job(project.job, {"program": ask, "preprocess": shout})
    assert job.program is ask
    with opened(resolve(job, has_gpus=False)) as run:
        launch = run.add_launch("here", 0)
    asyncio.run(work_through(launch, [0]))
    launch.mark_ended()

    for name in ("own_words.py", "late.py"):
        (project.path / name).write_text((project.path / name).read_text() + "  # edited")
    assert quick_cli("resume", "out", code=2).count(".py was edited") == 2
    quick_cli("resume", "out", "--ignore-edits")
    assert [row["said"] for row in project.exported()] == [f"QUESTION {number}!" for number in range(4)]
    for name in ("own_words.py", "late.py"):
        (project.path / name).write_text((project.path / name).read_text().removesuffix("  # edited"))
    assert hpcbatch.run(job).status().state == "done"
    with pytest.raises(hpcbatch.JobError, match="a hook is a plain function"):
        hpcbatch.check(change_job(job, {"postprocess": ask}))


HELPERS = """
import dataclasses, os, threading
LIMIT = 5
KEY = "Bearer " + os.environ["GRADER_API_KEY"]
SETTINGS, MISSING, LOCK = {"level": 1, "cast": int}, object(), threading.Lock()
class Config:
    level = 1
@dataclasses.dataclass
class Rule:
    level: int = 1
RULE = Rule()
def limit(row): return row | {"seen": [LIMIT, "old"]}
def levels(row, default=MISSING):
    return row | {"seen": [Config.level, SETTINGS["level"], RULE.level, int(default is MISSING)]}
RNG = __import__('random').Random()
def draw(): return int(RNG.random())
def key(row): return row | {"seen": len(KEY)}
"""


@pytest.fixture
def helpers(project, quick_cli, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", "sesame-0123456789")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(project.path)
    (project.path / "own_helpers.py").write_text(HELPERS)
    project.write(questions(1), engine=ECHO)
    yield importlib.import_module("own_helpers")
    del sys.modules["own_helpers"]


def seen(project, hook, **mode):
    hpcbatch.run(change_job(project.job, {"postprocess": hook}), **mode)
    return project.exported()[0]["seen"]


def test_a_callable_runs_with_the_values_that_it_has_now(project, helpers):
    assert seen(project, helpers.levels) == [1, 1, 1, 1]
    helpers.Config.level, helpers.SETTINGS["level"], helpers.RULE.level = 2, 3, 4
    assert seen(project, helpers.levels, reuse=True) == [2, 3, 4, 1]

    def through_the_module(row):
        with helpers.LOCK:
            return row | {"seen": helpers.RULE.level}

    assert seen(project, through_the_module, reuse=True) == 4
    helpers.RULE.level = 5
    with pytest.raises(hpcbatch.JobError, match="a value that it uses, has changed"):
        seen(project, through_the_module)


def test_values_are_found_through_a_modules_attributes(project, helpers):
    def hook(row):
        import own_helpers

        return row | {"seen": [own_helpers.limit({})["seen"][0], helpers.Config.level, helpers.key({}), helpers.draw()]}

    helpers.LIMIT, helpers.Config.level, helpers.key = 7, 8, lambda row: 9
    assert seen(project, hook) == [7, 8, 9, 0]
    helpers.RNG.random()
    assert seen(project, hook) == [7, 8, 9, 0], "a generator's state is no change"
    helpers.LIMIT = 6
    assert seen(project, hook, reuse=True) == [6, 8, 9, 0]


def test_an_edited_module_never_runs_with_its_old_values(project, quick_cli, helpers):
    assert seen(project, helpers.limit) == [5, "old"]
    (project.path / "own_helpers.py").write_text(HELPERS.replace("= 5", "= 9").replace('"old"', '"new"'))
    with pytest.raises(hpcbatch.JobError, match=r"importlib\.reload"):
        seen(project, helpers.limit, reuse=True)
    quick_cli("resume", "out", "--reuse")
    assert project.exported()[0]["seen"] == [9, "new"]

    importlib.reload(helpers).LIMIT = 7
    assert seen(project, helpers.limit, reuse=True) == [7, "new"]
    (project.path / "own_helpers.py").write_text(HELPERS)
    assert "Repeat the call in Python" in quick_cli("resume", "out", "--reuse", code=2)


def test_a_key_from_the_environment_is_not_saved_and_may_be_replaced(project, quick_cli, helpers, monkeypatch):
    own = helpers.KEY
    for hook in (helpers.key, lambda row: row | {"seen": len(own)}):
        assert seen(project, hook, restart=True) == len(own)
        [copy] = project.out.glob("*.postprocess.py")
        assert b"sesame" not in base64.b64decode(re.search(r"b64decode\(b'(.*?)'", copy.read_text())[1])
    monkeypatch.setenv("GRADER_API_KEY", "sesame-rotated")
    own = "Bearer sesame-rotated"
    assert seen(project, hook) == len("Bearer sesame-0123456789"), "it is the same run"
    monkeypatch.delenv("GRADER_API_KEY")
    assert "$GRADER_API_KEY, which is not saved" in quick_cli("resume", "out", "--reuse", code=2)
