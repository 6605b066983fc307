"""From input files to output rows, through the plan, the readers, the prompts and the commit."""

import datetime
import decimal
import gzip
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import questions, texts

import hpcbatch
from hpcbatch.inputs.reader import InputChangedError
from hpcbatch.worker.preparer import Preparer

JSONL = '{"q": "café"}\n{"q": "b"}\n{"q": "c"}\n'


@pytest.mark.parametrize(
    "content",
    [
        JSONL.encode("utf-8-sig"),
        JSONL.encode("utf-16"),
        f"\ufeff{JSONL}".encode("utf-16-be"),
        JSONL.replace("\n", "\r\n"),
        "\n \n" + JSONL.replace("\n", "\n\n"),
        JSONL.rstrip(),
        gzip.compress(JSONL.encode(), mtime=0),
        pa.compress(JSONL.encode(), "zstd", asbytes=True),
    ],
    ids=["bom", "utf-16", "utf-16-be", "crlf", "blank-lines", "no-last-newline", "gzip", "zstd"],
)
def test_json_lines_as_people_save_them(project, content):
    rows = project.results("rows.jsonl", content, shard_rows=2)
    assert [(row["row_index"], row["q"], row["generated_text"]) for row in rows] == [
        (0, "café", "Q: café"),
        (1, "b", "Q: b"),
        (2, "c", "Q: c"),
    ]


@pytest.mark.parametrize("bad_row", [0, 99])
def test_one_bad_byte_does_not_turn_utf8_into_windows_1252(project, bad_row):
    lines = [b'{"q": "plain words"}'] * 100
    lines[50], lines[bad_row] = '{"q": "café"}'.encode(), b'{"q": "caf\xe9"}'
    answers = texts(project.results("rows.jsonl", b"\n".join(lines)))
    assert (answers[50], answers[bad_row], answers.count("Q: plain words")) == ("Q: café", "malformed_row", 98)


CSV = 'id,q\n007,"café, ""x""\nmore"\n1e3,b\n'


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        'id;q\r\n007;"café, ""x""\nmore"\r\n;\r\n1e3;b',
        'id\tq\n007\t"café, ""x""\nmore"\n1e3\tb\n',
        'id, "q"\n007, "café, ""x""\nmore"\n1e3, b\n',
        "sep=,\n" + CSV,
        "My questions, 2026\n\n" + CSV,
        "q,\n" + CSV,
        CSV.replace("id,q", " id , Q "),
    ],
    ids=[
        "clean",
        "bom",
        "utf-16",
        "semicolons",
        "tabs",
        "spaces",
        "sep",
        "title",
        "title-like-a-column",
        "header",
    ],
)
def test_csv_as_people_save_it(project, content):
    rows = project.results("rows.csv", content)
    assert [(row["id"], row["generated_text"]) for row in rows] == [("007", 'Q: café, "x"\nmore'), ("1e3", "Q: b")]


def test_a_broken_csv_line_spoils_only_itself(project):
    rows = project.results("rows.csv", 'id,q\n1,"open\n2,b\n3,c,extra\n4\n5,"e"\n')
    assert texts(rows) == ["malformed_row", "Q: b", "malformed_row", "missing_column", "Q: e"]
    assert rows[2]["error"]["message"].startswith("rows.csv, line 4: 3 cells, where the header has 2")


def test_json_values_pass_through_as_written(project):
    line = '{"q": "a", "big": 123456789012345678901234567890, "f": 1.10, "nan": NaN, "n": {"x": [1, "b"]}}'
    project.results("rows.jsonl", line + "\n")
    assert (project.out / "data/00000.jsonl").read_text().startswith(line[:-1] + ',"row_index":0,')


def test_broken_json_lines_become_error_rows_with_file_and_line(project):
    lines = [b'{"q": "\xc3\xa9"}', b"", b'{"q": ', b"7", b"{}", b'{"q": null}', b'{"q": "\xff"}', b'{"q": "\\ud800"}']
    lines += [b"[" * 5000, b'{"q": "{{ 7 * 7 }}"}']
    rows = project.results("rows.jsonl", b"\n".join(lines), shard_rows=3)
    assert texts(rows) == [
        *["Q: é", "malformed_row", "malformed_row", "missing_column", "missing_column"],
        *["malformed_row", "bad_prompt", "too_large", "Q: {{ 7 * 7 }}"],
    ]
    places = [row["error"]["message"].partition(":")[0] for row in rows[1:-1]]
    assert places == [f"rows.jsonl, line {number}" for number in range(3, 10)]
    assert [row["row_index"] for row in rows] == list(range(9))
    assert hpcbatch.Run(project.out).status().errors == {
        "malformed_row": 3,
        "too_large": 1,
        "missing_column": 2,
        "bad_prompt": 1,
    }


@pytest.mark.parametrize("group_rows", [3, 100])
def test_parquet_keeps_its_types_in_small_and_large_row_groups(project, group_rows):
    table = pa.table(
        {
            "q": [f"q{index}" for index in range(25)],
            "small": pa.array(range(25), pa.int8()),
            "money": [decimal.Decimal("1.10")] * 25,
            "when": pa.array([datetime.datetime(2026, 1, 2)] * 25, pa.timestamp("ms")),
            "raw": [b"\x00\xff"] * 25,
            "nested": [{"a": [1.5, None]}] * 25,
            "kind": pa.array(["x", "y"] * 12 + ["z"]).dictionary_encode(),
        }
    )
    pq.write_table(table, project.path / "rows.parquet", row_group_size=group_rows)
    rows = project.results(input="rows.parquet", shard_rows=7)
    assert texts(rows) == [f"Q: q{index}" for index in range(25)]
    assert (rows[0]["money"], rows[0]["when"], rows[0]["raw"]) == ("1.10", "2026-01-02T00:00:00", "AP8=")
    written = pq.read_table(project.out / "data").select(table.column_names)
    assert written.schema == table.schema and written.to_pylist() == table.to_pylist()
    assert max(shard.rows for shard in project.folder.plan.shards) <= 7
    assert bool(list(project.out.glob("*.spool"))) == (group_rows == 100), "only what cannot be sliced is copied"


def test_parquet_shards_of_uneven_json_rows_share_one_schema(project):
    rows = [
        {"q": "a", "n": 1, "mixed": 1},
        {"q": "b", "n": 2.5, "mixed": "x", "late": {"k": [1]}},
        {"q": "c", "id": 2**70},
    ]
    project.results(rows=rows, format="parquet", shard_rows=1)
    assert len({pq.read_schema(path) for path in (project.out / "data").iterdir()}) == 1
    table = pq.read_table(project.out / "data").to_pydict()
    assert (table["n"], table["mixed"]) == ([1, 2.5, None], ["1", '"x"', None])
    assert (table["late"], table["id"]) == ([None, {"k": [1]}, None], [None, None, str(2**70)])


def test_small_files_merge_and_large_ones_split(project):
    (project.path / "in [1]/deep").mkdir(parents=True)
    for name, count in {"a.jsonl": 1, "b.jsonl": 2, "deep/c.jsonl": 9, "empty.jsonl": 0, ".hidden.jsonl": 1}.items():
        (project.path / "in [1]" / name).write_text("".join(f'{{"q": "{name} {i}"}}\n' for i in range(count)))
    for marker in ("_SUCCESS", "README.md", "dataset_info.json"):
        (project.path / "in [1]" / marker).write_text("{}")
    rows = project.results(input="in [1]", shard_rows=5)
    assert [row["q"] for row in rows] == [
        "a.jsonl 0",
        "b.jsonl 0",
        "b.jsonl 1",
        *[f"deep/c.jsonl {i}" for i in range(9)],
    ]
    assert [shard.rows for shard in project.folder.plan.shards] == [5, 5, 2]


def test_a_wide_glob_leaves_out_the_runs_own_output(project):
    assert len(project.results(rows=questions(5), input="**/rows.jsonl")) == 5
    (project.path / "export.jsonl").unlink()
    project.write(input="**/*.jsonl")
    assert project.run_without_ray().status().rows_total == 5


def test_rows_bring_their_own_messages_or_prompt(project):
    chat = [{"role": "user", "content": "hi"}]
    own_system = [{"role": "system", "content": "own"}, *chat]
    rows = [{"messages": chat, "prompt": "unused"}, {"prompt": "plain"}, chat, {"messages": own_system}]
    rows += [{"messages": json.dumps(chat)}, {"messages": [{"role": "user"}]}, {"other": 1}]
    found = project.results(rows=rows, prompt=None, system="be kind")
    assert texts(found) == [
        *["be kind | hi", "be kind | plain", "be kind | hi", "own | hi", "be kind | hi"],
        *["bad_prompt", "missing_column"],
    ]
    assert found[2]["messages"] == chat


def test_templates_may_test_for_a_value_and_are_sandboxed(project):
    rows = [{"q": "a", "Hint Text": "h"}, {"q": "b", "Hint Text": None}, {"q": "c"}, {"q": "escape"}]
    prompt = "{{ q }}{% if hint_text %} ({{ row['Hint Text'] }}){% endif %}"
    prompt += "{{ q.__class__.__mro__ if q == 'escape' else '' }}"
    found = project.results(rows=rows, prompt=prompt)
    assert texts(found) == ["a (h)", "b", "c", "bad_prompt"]


def test_samples_and_the_output_prefix(project):
    [row] = project.results(
        rows=[{"q": "a", "error": "mine"}], sampling={"n": 2}, output_prefix="x_", format="jsonl.zst"
    )
    sample = {
        "generated_text": "Q: a",
        "finish_reason": "stop",
        "num_input_tokens": 1,
        "num_generated_tokens": 2,
        "error": None,
    }
    assert (row["error"], row["x_error"], row["x_samples"]) == ("mine", None, [sample, sample])
    assert hpcbatch.Run(project.out).verify().ok


def test_a_trial_is_a_fixed_random_sample_that_replaces_the_last(project):
    project.write(questions(500))
    first = project.exported(project.run_without_ray(limit=20).path)
    indexes = [row["row_index"] for row in first]
    assert len(indexes) == 20 and indexes == sorted(indexes) and indexes[-1] > 250
    assert all(row["id"] == row["row_index"] for row in first)
    project.write(prompt="New: {{ q }}")
    second = project.exported(project.run_without_ray(limit=20).path)
    assert texts(second) == [f"New: question {index}" for index in indexes]
    assert [path.name for path in project.path.glob("out*")] == ["out.trial"]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_every_shard_is_checked_as_it_is_read(project, name):
    def write(word):
        rows = [{"q": "same"}] * 4 + [{"q": word}] * 4
        (project.path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        pq.write_table(pa.Table.from_pylist(rows), project.path / "rows.parquet", row_group_size=4)

    write("old")
    project.write(input=name, shard_rows=4)
    preparer = Preparer(project.create_run())
    write("new")
    assert len(preparer.prepare(0).rows) == 4
    with pytest.raises(InputChangedError, match=f"{name} has changed"):
        preparer.prepare(1)


def test_parquet_values_that_python_cannot_hold_block_nothing(project):
    never = pa.array([2**63 - 1, 0], pa.int64()).cast(pa.timestamp("us"))
    broken = pa.array([b"a\xff", b"b"]).view(pa.string())
    table = pa.table({"q": broken, "until": never, "nested": pa.StructArray.from_arrays([never], ["at"])})
    pq.write_table(table, project.path / "rows.parquet")
    rows = project.results(input="rows.parquet")
    assert texts(rows) == ["Q: a\ufffd", "Q: b"] and rows[1]["nested"] == {"at": "1970-01-01T00:00:00"}
    assert pq.read_table(project.out / "data")["until"].combine_chunks() == never


def test_a_row_of_data_is_never_taken_for_the_header(project):
    rows = project.results("rows.csv", "question\nfirst\nQuestion; why\nlast\n", prompt="{{ question }}")
    assert texts(rows) == ["first", "Question; why", "last"]
    (project.path / "rows.csv").write_text("id,kind,body\n1,video,a\n2,prompt,b\n3,audio,c\n")
    assert "The columns are: id, kind, body. If the header is further down" in project.refusal(
        input="rows.csv", prompt=None
    )
    assert texts(project.results("rows.csv", "Title\nid,Q (en)\n1,a\n", prompt="{{ row['Q (en)'] }}")) == ["a"]


def test_a_table_without_a_header_keeps_its_first_row(project, quick_cli):
    lines = ["1_1\t-0.9\tno picture, and no sound\n", '1_2\t2\t"Best ever\n']
    for name in ("rows.tsv", "rows.txt"):
        (project.path / name).write_text("".join(lines))
    assert "'-0.9' looks like a value" in quick_cli("init", "--input", "rows.tsv", code=2)
    project.write(input="rows.tsv", prompt="{{ row }}")
    assert "'-0.9' looks like a value" in quick_cli("check", code=2)
    assert "looks like" not in quick_cli("check", "--set", "read.header_line=1")
    project.write(input="rows.txt", prompt="{{ text }}")
    assert "tabs included" in quick_cli("check")

    names = ["id", "score", "q"]
    assert "not read as CSV" in project.refusal(input="rows.txt", read={"columns": names})
    assert "have 3 cell(s)" in project.refusal(input="rows.tsv", read={"columns": ["a", "q"]})
    assert texts(project.results("one.csv", "a, b\nc\n", read={"columns": ["q"]})) == ["Q: a, b", "Q: c"]
    (project.path / "first.csv").write_text("ID,Score,Q\n0,1,a\n")
    rows = project.results(input=["first.csv", "rows.txt"], read={"columns": names, "format": "csv"})
    assert [list(map(row.get, names)) for row in rows] == [["0", "1", "a"], *(line[:-1].split("\t") for line in lines)]
    saved_by_excel = "\ufeff1;2;a\r\n\r\n3;4;b\r\n"
    assert [row["id"] for row in project.results("rows.csv", saved_by_excel, read={"columns": names})] == ["1", "3"]
    assert texts(project.results("rows.csv", "x,y,z\n1,2,3\n", read={"columns": names, "header_line": 1})) == ["Q: 3"]


@pytest.mark.parametrize("header", ["q,2019,2020", ",0,1", "0,1,2"])
def test_years_and_the_default_names_of_pandas_are_a_header(project, cli, header):
    (project.path / "rows.csv").write_text(f"{header}\na,b,2\n")
    project.write(input="rows.csv", prompt=f"{{{{ row['{header.split(',')[1]}'] }}}}")
    assert json.loads(cli("check", "--json"))["first_prompt"].endswith("b")


def test_tsv_with_and_without_quoting(project):
    cells = ['"Best ever', '"Hello" he said', 'the screen is 15"']
    assert (
        texts(project.results("rows.tsv", "id\tq\n" + "".join(f"1\t{c}\n" for c in cells), prompt="{{ q }}")) == cells
    )
    assert texts(project.results("rows.tsv", 'id\tq\n1\t"a ""b"""\n', prompt="{{ q }}")) == ['a "b"']
    assert texts(project.results("rows.csv", 'q\n"a"\n', prompt="{{ q }}", read={"quoted": False})) == ['"a"']


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("{{ namespace }} {{ range(2) | list }}", {"namespace": "a"}, "a [0, 1]"),
        ("{{ order.items }}", {"order": {"items": 3}}, "3"),
        ("{{ order.items }}", {"order": {}}, "missing_column"),
        ("{{ meta.title }}", {"meta": {"title": None}}, "missing_column"),
        ("{{ row['a b'] }}", {"a b": None}, "missing_column"),
        ("{{ C }}", {"C++": "other", "C": None}, "missing_column"),
    ],
)
def test_a_template_prints_the_rows_own_value_or_nothing(project, template, row, expected):
    assert texts(project.results(rows=[row], prompt=template)) == [expected]


@pytest.mark.parametrize("name", ["rows.csv", "rows.txt", "rows.jsonl", "rows.json"])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "café"),
        ("cp1250", "Děkuji, zboží"),
        ("cp1254", "Teşekkür"),
        ("cp932", "コーヒー"),
        ("utf-16-le", "tea"),
    ],
)
def test_no_encoding_is_guessed(project, name, encoding, text):
    row = json.dumps({"text": text}, ensure_ascii=False)
    forms = {".csv": "text\n" + f'"{text}"\n' * 3, ".txt": f"{text}\n" * 3, ".jsonl": f"{row}\n" * 3}
    (project.path / name).write_text(forms.get(name[4:], f"[{row},\n{row},\n{row}]"), encoding)
    said = project.refusal(input=name, prompt="{{ text }}")
    assert "read.encoding" in said and "cp1252" in said
    assert texts(project.results(input=name, prompt="{{ text }}", read={"encoding": encoding})) == [text] * 3


def test_a_stray_bad_line_of_json_lines_is_one_error_row(project):
    stray = b'{"q": "it\x92s"}\n{"q": "a"}\n' + '{"q": "café"}'.encode()
    assert texts(project.results("rows.jsonl", stray)) == ["malformed_row", "Q: a", "Q: café"]


def test_the_texts_of_a_webdataset_follow_the_same_rule(project):
    with tarfile.open(project.path / "rows.tar", "w") as tar:
        for number, encoding in enumerate(["utf-8", "utf-16", "cp1250"]):
            (project.path / "member").write_text("zboží", encoding)
            tar.add(project.path / "member", f"{number}.txt")
    job = {"input": "rows.tar", "prompt": "{{ txt }}"}
    assert texts(rows := project.results(**job)) == ["zboží", "zboží", "malformed_row"]
    assert "read.encoding" in rows[2]["error"]["message"]
    assert texts(project.results(**job, read={"encoding": "cp1250"}))[2] == "zboží"


def test_partition_folders_and_linked_ones(project):
    pq.write_to_dataset(pa.table({"q": ["a", "b"], "lang": ["de", "en/GB"]}), "elsewhere", partition_cols=["lang"])
    (project.path / "in").mkdir()
    (project.path / "in/linked").symlink_to(project.path / "elsewhere")
    (project.path / "in/circle").symlink_to(project.path / "in")
    rows = project.results(input="in", prompt="{{ lang }} {{ q }}")
    assert texts(rows) == ["de a", "en/GB b"] and rows[0]["lang"] == "de"


def test_columns_that_the_output_could_not_hold_are_refused_at_once(project):
    def write(name, **columns):
        with pa.ipc.new_file(project.path / name, (table := pa.table({"q": ["a"], **columns})).schema) as file:
            file.write_table(table)

    write("a.arrow", at=pa.array([datetime.datetime(2026, 1, 1)], pa.timestamp("ns")))
    write("b.arrow", at=pa.array([datetime.datetime(2026, 1, 1)], pa.timestamp("us")))
    assert len(project.results(input="*.arrow")) == 2
    write("b.arrow", at=pa.array([datetime.datetime(9999, 1, 1)], pa.timestamp("us")))
    assert "differ in the type of 'at'" in project.refusal(input="*.arrow")
    write("b.arrow", empty=[{}])
    assert "Parquet cannot hold the column 'empty'" in project.refusal(input="b.arrow")


def test_odd_rows_stop_nothing(project):
    rows = [{"q": "a", "\ud800": 1}, {"q": "b", "sampling_params": {"json_schema": {"$schema": []}}}]
    found = project.results(rows=[*rows, {"q": "c", "deep": {"\ud800": 1}}], format="parquet")
    assert texts(found) == ["malformed_row", "bad_prompt", "Q: c"] and found[2]["deep"] == {"\ud800": 1}
