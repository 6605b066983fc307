"""Batches of pooled rows give what single rows give."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_engine import Batching, OneByOne, describe
from hypothesis import given
from hypothesis import strategies as st
from support import ECHO, data_uri, questions

import hpcbatch
from hpcbatch.engines import Scores
from hpcbatch.inputs.formats.json_rows import read_lines

pytestmark = pytest.mark.lengthy
ROWS = [*questions(50, REFUSE=[3, 20], NAN=[4, 49]), {"id": 50}, {}]


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "job",
    [
        {"task": "embed"},
        {"task": "embed", "dimensions": 2},
        {"task": "score", "document": "{{ id }}"},
    ],
)
def test_batches_and_whole_columns_give_what_single_rows_give(project, monkeypatch, output_format, job):
    job |= {"format": output_format, "shard_rows": 30, "output_prefix": "my_", "max_error_rate": 1}
    Batching.sizes.clear()
    fast = project.results(rows=ROWS, engine={"name": "fake_engine:Batching", "max_in_flight": 60}, **job)
    schema = hpcbatch.Run("out").to_arrow().schema
    assert (max(Batching.sizes), sum(Batching.sizes)) == (10, 50)
    assert fast[3]["my_error"] == {"kind": "refused", "message": "rows.jsonl, line 4: not this one"}
    assert fast[4]["my_error"]["message"].startswith("rows.jsonl, line 5: the ")
    receipts = {shard: receipt | {"owner": 0, "checksum": 0} for shard, receipt in project.receipts().items()}

    monkeypatch.setattr("hpcbatch.worker.flat_output.takes", lambda plan: False)
    assert project.results(engine="fake_engine:OneByOne", **job) == fast
    assert hpcbatch.Run("out").to_arrow().schema == schema
    assert {shard: receipt | {"owner": 0, "checksum": 0} for shard, receipt in project.receipts().items()} == receipts


def test_a_subclass_with_its_own_embed_is_not_bypassed(project):
    Batching.sizes.clear()
    [row] = project.results(rows=questions(1), engine="fake_engine:Doubling", task="embed")
    assert row["embedding"][1:] == [6, 8] and not Batching.sizes


def test_a_row_with_settings_among_plain_ones_keeps_them(project):
    rows = [{"q": "a b"}, {"q": "a b"}, {"q": "a b", "Sampling Params": {"max_tokens": 1}}, {"q": "a b"}]
    found = project.results(rows=rows * 2, engine=ECHO, shard_rows=8)
    assert [row["generated_text"] for row in found] == ["Q: a b", "Q: a b", "Q:", "Q: a b"] * 2


def test_a_row_that_crashes_a_batch_is_found(project, caplog):
    engine = {"name": "fake_engine:Batching", "max_in_flight": 12}
    rows = hpcbatch.Processor(model="none", task="embed", engine=engine, prompt="{{ q }}")(questions(9, CRASH=[5]))
    assert [row["error"] and row["error"]["kind"] for row in rows] == [*[None] * 5, "engine_crash", *[None] * 3]
    assert "1 row(s) failed" in caplog.text


LINES = [
    b'{"a": 1}',
    b' {"a": NaN} ',
    b"",
    b"[]",
    b'{"a": "\xff"}',
    b'\xef\xbb\xbf{"b":2}',
    b'{"a": "\\ud800"}',
    b"{}\r",
]
LINES += [
    b'{"a": 1e999}',
    b'{"a": 123456789012345678901234567890}',
    b'{"a":' + b"[" * 300 + b"]" * 300 + b"}",
    b"{}\x1a",
]


@given(st.lists(st.sampled_from(LINES), min_size=1, max_size=3), st.sampled_from([b"", b"\n"]))
def test_a_block_of_lines_is_read_as_each_line_is(lines, end):
    whole = read_lines(data := b"\n".join(lines) + end, 5, "utf-8", None)
    assert repr(whole) == repr(read_lines(data, 5, "utf-8", range(sum(map(bool, lines)))))


def test_embeddings_are_written_beside_a_column_of_tensors(project):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2), "float32"))
    pq.write_table(pa.table({"q": ["a", "b"], "tensor": tensors}), "rows.parquet")
    rows = project.results(input="rows.parquet", engine="fake_engine:Batching", task="embed")
    assert [(row["tensor"], row["embedding"][1:]) for row in rows] == [([1] * 4, [3, 4])] * 2


def test_a_classifier_gets_its_images(project, monkeypatch):
    seen = []

    async def classify(self, request):
        seen.append(describe(request.messages[0]["content"]))
        return Scores([1])

    monkeypatch.setattr(OneByOne, "classify", classify)
    rows = [{"messages": [{"role": "user", "content": [{"type": "image", "image": data_uri("red")}]}]}]
    project.results(rows=rows, prompt=None, engine="fake_engine:Batching", task="classify")
    assert seen == ["[red]"]
