"""Hooks and programs that are given as callables, and how a change to one is noticed."""

import asyncio
import subprocess
import sys

import pytest
from support import ECHO, questions, work_through

import hpcbatch
from hpcbatch.launch.run_builder import RunBuilder
from hpcbatch.spec.loading import change_job

pytestmark = pytest.mark.lengthy
SCRIPT = """
import dataclasses, enum, functools, re
from random import choice
import numpy as np, pydantic
import helper
from hpcbatch.launch.callables import as_source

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

print(as_source(functools.partial(make(2), row=3))[0].split(b"\\n")[0])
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
    with RunBuilder(job, has_gpus=False).opened() as run:
        launch = run.add_launch("here", 0)
    asyncio.run(work_through(launch, [0]))
    launch.mark_ended()

    for name in ("own_words.py", "late.py"):
        (project.path / name).write_text((project.path / name).read_text() + "  # edited")
    assert quick_cli("resume", "out").count(".py was edited") == 2
    assert [row["said"] for row in project.exported()] == [f"QUESTION {number}!" for number in range(4)]
    assert hpcbatch.run(job).status().state == "done"
    with pytest.raises(hpcbatch.JobError, match="a hook is a plain function"):
        hpcbatch.check(change_job(job, {"postprocess": ask}))
