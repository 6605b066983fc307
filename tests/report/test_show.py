"""Reading a run, and comparing two."""

import json
import random
import re

import pytest
from rich.cells import cell_len
from scipy import stats
from support import ECHO, questions

import hpcbatch
from hpcbatch.means import Sum, add_up, numbers_in
from hpcbatch.spec.results import Sample
from hpcbatch.store import journal
from hpcbatch.store.claims import Owner

pytestmark = pytest.mark.lengthy
GRADER = "def grade(row):\n    return row | {'length': len(row['generated_text']), 'found': {'id': row['id']}}\n"
GRADER += "def shout(row):\n    return row | {'q': row['q'].upper()}\n"


@pytest.fixture
def graded(project):
    (project.path / "grade.py").write_text(GRADER)
    return {"engine": ECHO, "postprocess": "grade.py:grade", "max_error_rate": 1, "shard_rows": 4}


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_rows_for_reading(project, quick_cli, graded, monkeypatch, output_format):
    rows = questions(9, REFUSE=[1])
    rows[2]["q"] = "\x1b[2J\x1b]0;title\x07\r\u202e[bold]\nrow 7\n" + "语" * 3000 + "end"
    project.write(rows, **graded, system="Be brief.", format=output_format)
    assert "hpcbatch show " in quick_cli("run", "--limit", 2) and quick_cli("show", "out.trial").count("user:") == 2
    quick_cli("run")
    monkeypatch.setenv("COLUMNS", "50")
    said = quick_cli("show", "out")
    assert said.lstrip().startswith(
        "row 0\n  system: Be brief.\n  user: Q: question 0\n  answer: Be brief. | Q: question 0\n  length: 25\n"
    )
    assert re.findall(r"(?m)^row (\d)", said) == list("01234") and "refused: rows.jsonl, line 2" in said
    assert not re.search("[\x00-\x09\x0b-\x1f\u202e]", said) and "[bold]" in said and "more characters" in said
    assert max(map(cell_len, said.splitlines())) <= 50
    assert quick_cli("show", "out", "--where", "id > 6", "--columns", "found.id").split() == [
        *("row", "7", "found.id:", "7", "row", "8", "found.id:", "8")
    ]
    assert quick_cli("show", "out", "--where", "id == 2", "--columns", "q").count("语") == 3000
    assert "Did you mean 'length'" in quick_cli("show", "out", "--columns", "lenght", code=2)
    for name in ("a.csv", "a.parquet", "a.jsonl"):
        quick_cli("export", "out", name, "--columns", "id,found.id,error.kind")
        assert "found" in quick_cli("export", "out", name, "--columns", "found.typo", code=2)
    assert json.loads((project.path / "a.jsonl").read_text().split()[1]) == {
        "id": 1,
        "found.id": None,
        "error.kind": "refused",
    }
    assert (project.path / "a.csv").read_text().split()[:3] == ["id,found.id,error.kind", "0,0,", "1,,refused"]


@pytest.mark.parametrize(("hook", "sent"), [(None, "Q: question 0"), ("grade.py:shout", "Q: QUESTION 0")])
def test_a_plain_prompt_is_shown_as_it_was_sent(project, graded, hook, sent):
    project.write(questions(1), **graded, task="complete", preprocess=hook)
    assert project.run_without_ray().show()[0].values["prompt"] == sent


def test_rows_that_are_only_in_a_journal(project, quick_cli, graded):
    project.write(questions(8), **graded)
    run, folder = project.run_without_ray(shards=[]), project.folder
    assert "No finished row" in quick_cli("show", "out")
    folder.shard_work(1).mkdir()
    journal.Journal(folder, 1, Owner(1, 0, 0, 0), 0).append([journal.encode(Sample(5, 0, "early", "stop", 1, 1))])
    [row] = run.show()
    assert (row.row_index, row.values) == (5, {"user": "Q: question 5", "answer": "early"})
    assert run.show(where="id == 5") == [row] and not run.show(where="not length"), "it is not graded yet"


def test_a_hooks_column_does_not_hide_the_answer(project, graded):
    (project.path / "grade.py").write_text("def grade(row):\n    return row | {'answer': 42}\n")
    project.write(questions(1), **graded)
    [row] = project.run_without_ray().show()
    assert (row.values["answer"], row.values["column answer"]) == ("Q: question 0", 42)


def test_what_a_new_prompt_has_changed(project, quick_cli, graded):
    project.write(rows := questions(20, REFUSE=[0]), **graded)
    quick_cli("run")
    project.write(**graded, prompt="Q: {{ q }}{{ '!' * (id % 4) }}")
    quick_cli("run", "--reuse")
    found, changes = hpcbatch.Run("out").compare("out.old-1", head=2), [number % 4 for number in range(1, 20)]
    assert (found.paired_by, found.pairs, found.agreeing, found.failed) == ("row_index", 20, 5, (1, 1))
    assert found.means["length"].pairs == 19 and found.means["length"].difference == pytest.approx(30 / 19)
    assert found.means["length"].interval == pytest.approx(stats.ttest_1samp(changes, 0).confidence_interval(), 1e-4)
    assert [row.values["generated_text"] for row in found.rows][1] == ("Q: question 2!!", "Q: question 2")
    said = quick_cli("show", "out", "out.old-1")
    assert "and 5 (25%) agree" in said and "user, B: Q: question 1\n" in said and "1.579 (1.038 to 2.119)" in said

    project.write([{"id": 99, "q": "new"}, *rows[:0:-1]], **graded)
    quick_cli("run", "--reuse")
    for on in (None, "id"):
        found = hpcbatch.Run("out").compare("out.old-1", on=on)
        assert (found.pairs, found.agreeing, found.unpaired) == (19, 19, (1, 1)), "the rows have moved"
    assert hpcbatch.Run("out").compare("out.old-2", where="id < 4", columns=["length"]).pairs == 3
    for flag in ("--on", "--columns"):
        assert "No row has a value in 'found.typo'" in quick_cli("show", "out", "out.old-1", flag, "found.typo", code=2)
    assert "no column 'typo'" in quick_cli("show", "out", "out.old-1", "--on", "typo", code=2)


def test_intervals_are_those_of_the_textbooks():
    chance = random.Random(0)
    for count in (2, 3, 4, 10, 200):
        values = [chance.gauss(5, 2) for _ in range(count)]
        alone = add_up((row, {"x": [value]}) for row, value in enumerate(values))["x"]
        assert alone.interval() == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), 2e-3)
        copied = add_up((row, numbers_in({"x": [value] * 8}, None, 8)) for row, value in enumerate(values))["x"]
        assert copied.interval() == pytest.approx(alone.interval()), "equal samples tell no more than one"
        for right in (0, 1, count):
            shares = add_up((row, {"x": [float(row < right)]}) for row in range(count))["x"]
            assert shares.interval() == pytest.approx(
                stats.binomtest(right, count).proportion_ci(method="wilson"), 1e-5
            )
            copied = add_up((row, {"x": [float(row < right)] * 4}) for row in range(count))["x"]
            assert copied.interval() == pytest.approx(shares.interval())
    assert (Sum(3, 4) + alone).interval() is None, "an older receipt has no squares"


@pytest.mark.parametrize("is_exploded", [False, True])
def test_the_samples_of_a_row_count_as_one(project, is_exploded):
    (project.path / "own.py").write_text("async def solve(row, llm):\n    return {'x': row['id'] * 1.5}\n")
    job = {"explode": "tries"} if is_exploded else {"sampling": {"n": 3}}
    rows = [{"id": number, "tries": [1, 2, 3]} for number in range(5)]
    project.write(rows, **job, engine=ECHO, prompt=None, program="own.py:solve", shard_rows=6)
    expected = stats.ttest_1samp([1.5 * number for number in range(5)], 0).confidence_interval()
    assert project.run_without_ray().status().column_intervals["x"] == pytest.approx(tuple(expected), abs=0.01)


def test_a_hooks_list_counts_though_it_leaves_samples_out(project):
    (project.path / "own.py").write_text("def grade(row):\n    return row | {'right': [row['id'] == 3] * row['id']}\n")
    project.write(questions(4), engine=ECHO, postprocess="own.py:grade", sampling={"n": 3})
    assert project.run_without_ray().status().column_means["right"] == 3 / 6


def test_no_interval_is_given_where_a_rows_items_lie_apart(project, quick_cli, graded):
    rows = [row | {"voice": ["a", "b", "c"]} for row in questions(12)]
    for own, flags in ((rows, []), (rows[1:], ["--reuse", "--prompt", "{{ voice }} {{ '!' * id }}"])):
        project.write(own, **graded, explode="voice", group_by="voice", prompt="{{ voice }} {{ q }}")
        quick_cli("run", *flags)
    run = hpcbatch.Run("out")
    assert "length" in run.status().column_means and not run.status().column_intervals
    assert [bool(run.compare("out.old-1", on=on).means["length"].interval) for on in (None, "id")] == [False, True]
