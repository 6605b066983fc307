"""A value reaches the prompt as its user sees it in a table, whatever its type."""

import csv
import datetime as dt
import io
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import texts

from hpcbatch.inputs.rows import numbered
from hpcbatch.prompts.templates import Template
from hpcbatch.spec.results import ProblemError

NOON, NAN = dt.datetime(2024, 3, 1, 12), float("nan")
SINGLE, MAP = pa.float32(), pa.map_(pa.string(), pa.float32())
PRINTED = [
    (pa.array([True]), "True"),
    (pa.array([1], pa.int8()).cast(pa.bool8()), "True"),
    (pa.array([-7], pa.int8()), "-7"),
    (pa.array([2**64 - 1], pa.uint64()), "18446744073709551615"),
    (pa.array(np.array([0.1], "float16")), "0.1"),
    (pa.array([4.3], SINGLE), "4.3"),
    (pa.array([1234567.125]), "1234567.125"),
    (pa.array([float("inf")], SINGLE), "inf"),
    (pa.array([Decimal("0.00000001")], pa.decimal128(12, 8)), "0.00000001"),
    (pa.array([Decimal("12.50")], pa.decimal256(40, 2)), "12.50"),
    *((pa.array(["Où?"], kind), "Où?") for kind in (pa.string(), pa.large_string(), pa.string_view())),
    *((pa.array(["Où?".encode()], k), "Où?") for k in (pa.binary(), pa.large_binary(), pa.binary(4), pa.binary_view())),
    *((pa.array([NOON.date()], kind), "2024-03-01") for kind in (pa.date32(), pa.date64())),
    *((pa.array([dt.time(9, 5)], kind), "09:05:00") for kind in (pa.time32("s"), pa.time64("ns"))),
    *((pa.array([NOON], pa.timestamp(unit)), "2024-03-01 12:00:00") for unit in ("s", "ms", "us", "ns")),
    *((pa.array([NOON], pa.timestamp(unit, "+01:00")), "2024-03-01 13:00:00+01:00") for unit in ("us", "ns")),
    *(
        (pa.array([span], pa.duration(unit)), str(pd.Timedelta(span)))
        for unit in ("us", "ns")
        for span in (dt.timedelta(1, 7200), dt.timedelta(seconds=-1.5))
    ),
    (pa.array([(1, 2, 3 * 10**9)], pa.month_day_nano_interval()), "1 months 2 days 3 seconds"),
    (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), "00000000-0000-0000-0000-000000000001"),
    (pa.array(['{"a": 1}'], pa.json_()), '{"a": 1}'),
    (pa.array([4.3], SINGLE).dictionary_encode(), "4.3"),
    (pa.RunEndEncodedArray.from_arrays([1], pa.array([4.3], SINGLE)), "4.3"),
    (pa.UnionArray.from_sparse(pa.array([1], pa.int8()), [pa.array([1]), pa.array([b"a"])]), "a"),
    *(
        (pa.array([[4.3, None, NAN]], kind), "[4.3, null, null]")
        for kind in (pa.list_(SINGLE), pa.large_list(SINGLE), pa.list_(SINGLE, 3), pa.list_view(SINGLE))
    ),
    (pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[0.1, 0.2]], "float32")), "[0.1, 0.2]"),
    (pa.array([["it's <é>"]]), '["it\'s <é>"]'),
    (pa.array([[NOON]]), '["2024-03-01 12:00:00"]'),
    (pa.array([{"t": NOON.date(), "b": b"x", "y": True}]), '{"t": "2024-03-01", "b": "x", "y": true}'),
    (pa.array([[("a", 4.3), ("b", None)]], MAP), '{"a": 4.3, "b": null}'),
    (pa.array([[]], MAP), "{}"),
    (pa.array([[{"m": [("a", 0.1)]}]], pa.list_(pa.struct({"m": MAP}))), '[{"m": {"a": 0.1}}]'),
]


def rendered(source, **columns):
    [row] = numbered(pa.table(columns), 1).values()
    try:
        return Template("prompt", source).render(row)[0]
    except ProblemError as error:
        return error.problem.kind


@pytest.mark.parametrize(("column", "text"), PRINTED, ids=[str(column.type) for column, _ in PRINTED])
def test_every_arrow_type_however_the_template_prints_it(column, text):
    ways = "{{ v }}|{{ '' ~ v }}|{{ [v] | join }}|{{ v | trim }}|{{ '%s' % (v,) }}|{{ row.v }}"
    assert rendered(ways, v=column).split("|") == [text] * 6


@pytest.mark.parametrize(
    ("source", "value", "text"),
    [
        ("{{ v }}", NAN, "missing_column"),
        ("{{ row['v'] }}", NAN, "missing_column"),
        ("{% if v %}yes{% endif %}{{ v | default('-') }}{{ v is none }}", NAN, "-True"),
        ("{{ v | join(', ') }}", ["a", None], "missing_column"),
        ("{{ v | select | join(', ') }}", [1.5, NAN, None], "1.5"),
        ("{{ 'x' ~ v.a }}", {"a": NAN}, "missing_column"),
        ("{{ v.a is none }} {{ v.a == none }} {{ v.a or 'no' }}", {"a": NAN}, "True True no"),
        ("{{ v }}", b"\xff\xd8", "bad_prompt"),
        ("{{ v | length }}", b"\xff\xd8", "2"),
        ("{{ v.decode() }}", b"ok", "ok"),
        ("{{ v | tojson }}", {"a": "<b> & 'é'", "n": NAN}, '{"a": "<b> & \'é\'", "n": null}'),
        ("{{ '<' + v | tojson(indent=1) }}", [NOON], '<[\n "2024-03-01 12:00:00"\n]'),
        ("{{ v[:1] }} {{ v | reverse | list }}", ["a", "b"], '["a"] ["b", "a"]'),
        ("{{ v | map(attribute='a') }} {{ v[0].keys() }}", [{"a": 1}], '[1] ["a"]'),
        ("{{ '' ~ v[:1] }} {{ v | reverse }} {{ '%s' | format(v | list) }}", ["a"], '["a"] ["a"] ["a"]'),
        ("{{ v.a is sameas none }} {{ v.a | default('-') }}", {"a": None}, "True -"),
        ("{{ v.hex() }}{% filter upper | trim %} a {% endfilter %}", b"hi", "6869A"),
        ("{% for g in v | groupby('a') %}{{ g.grouper }}{% endfor %}", [{"a": 1}], "1"),
        ("{{ v.strftime('%d %B') }} {{ v.year }}", NOON, "01 March 2024"),
    ],
)
def test_missing_values_bytes_and_json(source, value, text):
    assert rendered(source, v=pa.array([value])) == text


def test_a_map_loops_as_pairs_and_is_looked_up_by_key():
    source = "{% for k, x in v %}{{ k }}={{ x }} {% endfor %}{% for k, x in v.items() %}{{ k }} {% endfor %}{{ v.a }}"
    assert rendered(source, v=pa.array([[("a", 4.3)]], MAP)) == "a=4.3 a 4.3"
    numbered_keys = pa.array([[(1, "one"), (0, "zero")]], pa.map_(pa.int8(), pa.string()))
    assert (
        rendered("{{ v[1] }} {{ 0 in v }} {{ v.get(2, '-') }} {{ v.keys() }}", v=numbered_keys) == "one True - [1, 0]"
    )


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def test_from_a_file_to_the_model(project):
    lines = '{"q": "Why?", "hint": NaN}\n{"q": NaN, "hint": "h"}\n'
    rows = project.results("a.jsonl", lines, prompt="{{ q }}{% if hint %} Hint: {{ hint }}{% endif %}")
    assert texts(rows) == ["Why?", "missing_column"]
    content = parquet(prompt=["Où?".encode()], r=pa.array([4.3], SINGLE))
    assert texts(project.results("a.parquet", content, prompt="{{ prompt }} rated {{ r }}")) == ["Où? rated 4.3"]
    assert texts(project.results("a.parquet", content, prompt=None)) == ["Où?"]


def test_a_csv_export_writes_values_as_a_spreadsheet_takes_them(project, cli):
    times = {unit: pa.array([NOON] * 3, pa.timestamp(unit, "UTC")) for unit in ("ns", "us")}
    spans = {f"for_{unit}": pa.array([dt.timedelta(1, 5)] * 3, pa.duration(unit)) for unit in ("ns", "us")}
    numbers = pa.array([NAN, 4.3, float("inf")], SINGLE)
    project.results("a.parquet", parquet(q=["a"] * 3, x=numbers, **times, **spans))
    cli("export", "out", "a.csv")
    rows = list(csv.DictReader(io.StringIO((project.path / "a.csv").read_text())))
    assert [row["x"] for row in rows] == ["", "4.3", "inf"]
    assert rows[0]["ns"] == rows[0]["us"] == "2024-03-01T12:00:00Z" and rows[0]["for_ns"] == rows[0]["for_us"]
