"""A row's prompt is what it would be if the row were alone."""

import datetime
import decimal
import json
import os
import random
import uuid
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ECHO

import hpcbatch

PROMPT = "{{ row }} {{ x | default('-') }} {{ x.strftime('%Z') if x is not mapping and x and x.tzinfo is defined }}"
ZONES = [None, datetime.UTC, zoneinfo.ZoneInfo("Asia/Tokyo"), datetime.timezone(datetime.timedelta(hours=-5))]
JSON_KINDS = [[1990, 2.5, 10**15, 2**70, True], ["a", "007", 3, None], [{"a": 1}, {"b": 2.5, "a": 0.5}, {}]]
JSON_KINDS += [[[1, 2], [2.5], [], [{"a": 1}, {"b": 1}], [{"b": 1, "a": 2}]]]
PYTHON_KINDS = [
    [datetime.datetime(2024, 1, 1, 9, tzinfo=zone) for zone in ZONES],
    [datetime.date(2024, 1, 1), pd.Timestamp("2024-01-01 09:00:00.000000001"), np.datetime64("2024-01-01T09:00:00")],
    [decimal.Decimal("1.5"), decimal.Decimal("2.125"), np.float32(4.3), np.int8(3), uuid.UUID(int=1), b"bytes", "text"],
    [
        {"at": datetime.time(9)},
        {"for": datetime.timedelta(1), "at": 1},
        [b"a", "b"],
        '\0hpcbatch["date", "2020-01-01"]',
    ],
]


@pytest.fixture
def prompts(project, quick_cli, monkeypatch):
    """Return what gives the prompts of some data. The replica runs in this process."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("hpcbatch.processor.in_memory.uses_other_python", lambda _: True)

    def of(data, **settings):
        processor = hpcbatch.Processor(model="none", engine=ECHO, prompt=PROMPT, max_error_rate=1)
        result = processor(data, on_progress=lambda _: None, **settings)
        return [row["generated_text"] for row in (result if isinstance(result, list) else result.to_dict("records"))]

    return of


def random_rows(rng, values):
    rows = [[("id", number), ("x", value), ("y", rng.choice(values))] for number, value in enumerate(values)]
    is_ragged = rng.random() < 0.5
    return [
        dict(rng.sample(row[:2] + row[2:] * rng.randrange(2), 2) if is_ragged else row) | {"x": row[1][1]}
        for row in rows
    ]


@pytest.mark.parametrize("kind", range(len(JSON_KINDS + PYTHON_KINDS)))
def test_in_a_list_and_in_a_data_frame(prompts, kind):
    rows = random_rows(random.Random(kind), (JSON_KINDS + PYTHON_KINDS)[kind])
    assert prompts(rows) == [prompts([row])[0] for row in rows]
    frame = pd.DataFrame({"x": pd.Series([row["x"] for row in rows], dtype=object), "small": np.float32(4.3)})
    frame["when"] = pd.Timestamp("2024-01-01", tz="Europe/Oslo")
    assert prompts(frame) == [prompts(frame.iloc[[position]])[0] for position in range(len(frame))]


def test_the_values_are_the_rows_own(prompts):
    assert prompts([{"x": 1990}, {"x": 2.5}], prompt="{{ x }}") == ["1990", "2.5"]
    assert prompts([{"x": {"a": 1}}, {"x": {"b": 2, "a": 3}}], prompt="{{ x }}") == ['{"a": 1}', '{"b": 2, "a": 3}']
    lists = [{"x": [1, "a"]}, {"x": "no list"}, {"x": [datetime.date(2020, 1, 2)]}]
    assert prompts(lists, prompt="{{ x }}", explode="x") == ["1", "a", None, "2020-01-02"]
    prompts(times := [{"x": each} for each in PYTHON_KINDS[0]], output="out", format="jsonl")
    assert hpcbatch.Run("out").to_arrow()["x"].to_pylist()[2] == times[2]["x"].isoformat()


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_in_files(project, output_format):
    rng = random.Random(0)
    rows = [row for values in JSON_KINDS for row in random_rows(rng, values)]
    expected = [json.dumps(row) for row in rows]
    job = {"engine": ECHO, "prompt": "{{ row }}", "format": output_format, "shard_rows": 4}
    for more in ({}, {"group_by": "id"}):
        assert [row["generated_text"] for row in project.results(rows=rows, **job, **more)] == expected
    assert [row["generated_text"] for row in project.results("all.json", json.dumps(rows), **job)] == expected

    rows = [{"x": 1990, "y": {"a": 1}}, {"y": {"b": 2, "a": 3}, "x": 2.5, "z": "more"}]
    for number, row in enumerate(rows):
        pq.write_table(pa.Table.from_pylist([row]), f"{number}.parquet")
    assert [row["generated_text"] for row in project.results(input="*.parquet", **job)] == list(map(json.dumps, rows))
    trial = project.run_without_ray(limit=2)
    assert [row["generated_text"] for row in project.exported(trial.path)] == list(map(json.dumps, rows))
