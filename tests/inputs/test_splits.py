"""A data set's splits are never merged, and a part of one is not taken for the whole."""

import re
import shlex
import sys

import pytest
from support import picture

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: easy, path: a.jsonl}
  - {split: hard, path: b.jsonl}
---
"""
SHARDS = ["data/easy-00000-of-00002.jsonl", "data/easy-00001-of-00002.jsonl", "data/hard-00000-of-00001.jsonl"]


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        contents = {"README.md": CARD.encode(), "png": picture("red")}
        (folder / name).write_bytes(contents.get(name) or contents.get(name[-3:]) or b'{"q": "%s"}\n' % name.encode())


@pytest.mark.parametrize(
    ("names", "first"),
    [
        (["data/test-00000-of-00001.jsonl", "data/train-00000-of-00001.jsonl"], 1),
        (SHARDS, 2),
        (["test/0.jsonl", "test/1.jsonl", "train/0.jsonl"], 2),
        (["sums_dev.jsonl", "sums_training.jsonl"], 1),
        (["holdout.jsonl", "train.jsonl"], 1),
        (["a.jsonl", "b.jsonl", "README.md"], 1),
        (["test/cat/0.png", "test/dog/0.png", "train/cat/0.png"], 2),
    ],
)
def test_a_folder_of_several_splits_is_refused_with_fixes_that_work(project, quick_cli, names, first):
    write(project.path / "my data", names)
    project.write(input="my data", prompt="{{ row }}", engine="fake_engine:Echo")
    one, every = re.search(r"Name one, as in (.+), or all of them: (.+)", quick_cli("check", code=2)).groups()
    assert f"{first} rows" in quick_cli("check", *shlex.split(one))
    assert f"{len(set(names) - {'README.md'})} rows" in quick_cli("check", *shlex.split(every))


@pytest.mark.parametrize(
    "names",
    [
        SHARDS[:2],
        ["part-0.jsonl", "latest.jsonl", "2024/contest.jsonl"],
        ["train.png", "test.png"],
        ["train/0.png", "bus/0.png"],
    ],
)
def test_one_split_is_read(project, names):
    write(project.path / "in", names)
    assert len(project.results(input="in", prompt="{{ row }}", engine="fake_engine:Echo")) == len(names)


@pytest.mark.lengthy
def test_a_cache_that_another_program_filled_works_offline_if_it_is_whole(project):
    def plan(name, path="", code=0):
        project.write(input=f"hf://datasets/lab/{name}{path}", output=name)
        return project.finish(project.start("-c", script), code)

    cached = {"whole": SHARDS, "shards": SHARDS[:1], "card": ["README.md", "a.jsonl"]}
    for name, names in cached.items():
        write((home := project.path / f"cache/datasets--lab--{name}") / "snapshots" / ("a" * 40), names)
        (home / "refs").mkdir()
        (home / "refs/main").write_text("a" * 40)
    script = "import sys; from hpcbatch.cli import execute; sys.exit(execute(['check']))"
    project.program = [sys.executable]
    project.env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(project.path / "cache")}
    assert "several splits or subsets: easy, hard. Name one, as in hf://datasets/lab/whole/data/easy-*" in plan(
        "whole", code=2
    )
    assert "2 rows" in plan("whole", "/data/easy-*")
    assert "1 of the 2 files" in plan("shards", code=2) and "it lacks b.jsonl" in plan("card", code=2)
