"""export's options, and its training files."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ECHO, data_uri, picture, questions

import hpcbatch

pytestmark = pytest.mark.lengthy
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def exported(name="rows.jsonl", **options):
    count = hpcbatch.Run("out").export(name := f"made.{name.partition('.')[2]}", **options)
    with open(name, "rb") as file:
        rows = pq.read_table(file).to_pylist() if name.endswith("parquet") else list(map(json.loads, file))
    assert count == len(rows)
    return rows


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_the_options_apply_in_order(project, output_format, name):
    rows = [
        row | {"tags": ["x", "y"][: row["id"] % 3], "by": {"score": row["id"] or None, "flags": [row["id"] > 0, False]}}
        for row in questions(6, REFUSE=[4])
    ]
    project.results(rows=rows, format=output_format, sampling={"n": 2}, shard_rows=2, group_by="q", output_prefix="a_")
    chosen = {"explode": "a_samples", "where": "a_sample_index == 1 and not a_error and id > 1"}
    assert exported(name, **chosen, columns=["a_generated_text", "id"], head=2) == [
        {"a_generated_text": f"Q: question {n}", "id": n} for n in (2, 3)
    ]
    assert [(row["id"], row["tags"]) for row in exported(name, explode="tags", head=3)] == [
        (1, "x"),
        (2, "x"),
        (2, "y"),
    ]
    for where, ids in {
        "by.score < 2 or id == 5": [1, 5],
        "by.score is none": [0],
        "by.score == none": [0],
        "a_error.kind == 'refused'": [4],
        "a_generated_text.endswith('3') or 'y' in tags": [2, 3, 5],
        "false": [],
        "tags and tags != ['x'] and by.flags|max": [2, 5],
        "by.flags[0] == true and true in by.flags and id < 2": [1],
    }.items():
        assert [row["id"] for row in exported(name, where=where)] == ids, where
    for options, message in [
        ({"where": "idd > 1"}, "no column 'idd'. Did you mean 'id'"),
        ({"where": "not idd", "head": 1}, "no column 'idd'"),
        ({"columns": ["tag"], "head": 1}, "no column 'tag'"),
        ({"explode": "tag"}, "'tag'. Did you mean 'tags'"),
        ({"where": "{{ id }} >"}, "not a valid expression"),
        ({"where": "id = 1"}, "Use == to compare"),
        ({"where": "by.flags"}, "neither true nor false"),
        ({"where": "not by['flags']"}, "neither true nor false"),
        ({"where": "tags != 'x'"}, r"compared with a single value.*tags\[sample_index\]"),
        ({"where": "tags[tag_index] == 'x'"}, "no column 'tag_index'. Add --explode tags"),
        ({"where": "q > 1"}, "fails on a row in which q is 'question 0'"),
    ]:
        with pytest.raises(hpcbatch.JobError, match=message):
            exported(name, **options)


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_messages_are_what_was_sent_even_when_the_input_is_gone(project, quick_cli, monkeypatch, output_format):
    (project.path / "hooks.py").write_text(
        "import random\nhook = lambda row: row | {'q': f'{row[\"q\"]} {random.random()}'}"
    )
    job = {"system": "Be {{ id }}.", "preprocess": "hooks.py:hook", "keep_columns": ["id"], "group_by": "odd"}
    rows = [row | {"odd": row["id"] % 2} for row in questions(4, REFUSE=[2])]
    project.write(rows, engine=ECHO, sampling={"n": 2}, format=output_format, shard_rows=2, max_error_rate=1, **job)
    quick_cli("run")
    assert "1 rows are left out" in quick_cli("export", "out", "a.jsonl", "--format", "messages")
    monkeypatch.setenv("FAKE_LENIENT", "1")
    quick_cli("retry", "out", "--failed")
    (project.path / "rows.jsonl").unlink()
    found = exported(format="messages", explode="samples", columns=["id"])
    assert [row["id"] for row in found] == [0, 0, 1, 1, 2, 2, 3, 3]
    for row in found:
        system, user, answer = row["messages"]
        assert (system, user["role"]) == ({"role": "system", "content": f"Be {row['id']}."}, "user")
        assert answer == {"role": "assistant", "content": f"{system['content']} | {user['content']}"}
    assert exported("a.parquet", format="messages", explode="samples", columns=["id"]) == found


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_samples_keep_their_rows_hook_error_and_dates_compare_as_text(project, output_format, name):
    (project.path / "hooks.py").write_text("hook = lambda row: row | {'score': 1 // row['id']}")
    rows = [row | {"day": datetime.date(2024, 1, 1 + row["id"])} for row in questions(3)]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    project.results(input="rows.parquet", format=output_format, sampling={"n": 2}, postprocess="hooks.py:hook")
    assert [row["id"] for row in exported(name, explode="samples", where="not error")] == [1, 1, 2, 2]
    assert len(exported(name, explode="samples", format="messages")) == 4
    for options, count in (({}, 1), ({"explode": "samples"}, 2)):
        assert [row["id"] for row in exported(name, where="day == '2024-01-02'", **options)] == [1] * count


def test_messages_with_a_begun_answer_and_with_images(project):
    turns = [{"role": "user", "content": "SAY=b"}, {"role": "assistant", "content": "SAY=a"}]
    job = {"prompt": None, "engine": ECHO}
    project.results(rows=[{"messages": turns}], chat_template_kwargs={"continue_final_message": True}, **job)
    assert exported(format="messages")[0]["messages"] == [turns[0], {"role": "assistant", "content": "SAY=aa"}]

    (project.path / "a.png").write_bytes(picture("red"))
    project.results(rows=[{"prompt": "?", "image": "a.png"}], **job)
    [row] = exported(format="messages")
    assert row["images"] == [str(project.path / "a.png")]
    assert [each["content"] for each in row["messages"]] == [
        [{"type": "image"}, {"type": "text", "text": "?"}],
        [{"type": "text", "text": "[red] ?"}],
    ]
    project.results(rows=[{"prompt": "?", "image": data_uri("red")}], **job)
    with pytest.raises(hpcbatch.JobError, match="bytes inside its input"):
        exported(format="messages")


@pytest.mark.model
def test_a_training_file_with_tools_loads_and_passes_through_a_chat_template(project, model):
    import datasets
    from transformers import AutoTokenizer

    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    rows = [
        {"messages": [{"role": "user", "content": parts}]},
        {"messages": [{"role": "user", "content": "?"}], "tools": TOOLS},
    ]
    project.results(rows=rows, prompt=None, engine=ECHO)
    found = exported(format="messages")
    assert found[1]["tools"] == TOOLS
    assert found[1]["messages"][1]["tool_calls"] == [{"type": "function", "function": {"name": "add", "arguments": {}}}]
    loaded = datasets.load_dataset("json", data_files="made.jsonl", cache_dir="cache")["train"]
    texts = [
        AutoTokenizer.from_pretrained(model).apply_chat_template(row["messages"], tokenize=False) for row in loaded
    ]
    assert texts[0].endswith("user\none\ntwo<|im_end|>\n<|im_start|>assistant\none two<|im_end|>\n") and len(texts) == 2
