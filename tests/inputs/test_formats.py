"""The formats beyond JSON Lines, CSV and Parquet, and the limits on a row."""

import gzip
import hashlib
import io
import json
import multiprocessing
import pickle
import subprocess
import sys
import tarfile
import tracemalloc
import urllib.parse
from http.server import BaseHTTPRequestHandler

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from installing import SYSTEM_PYTHON
from support import ECHO, ROOT, picture, serving, texts

from hpcbatch import JobError
from hpcbatch.inputs.formats import json_document
from hpcbatch.launch.retry import begin_retry
from hpcbatch.store.epochs import Retry

ROWS = [{"q": 'café "]}\\', "n": 10**30}, {"q": "b", "deep": [{"x": []}]}, {"q": "c"}]
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
DOCUMENTS = {
    "indented": ARRAY,
    "one-line": json.dumps(ROWS),
    "a-row-a-line": "[" + ",\n".join(map(json.dumps, ROWS)) + "]",
    "bracket-apart": "[" + ",\n".join(map(json.dumps, ROWS)) + "\n]",
    "last-comma": "[\n" + "".join(json.dumps(row) + ",\n" for row in ROWS) + "]",
    "objects": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "two-arrays": json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:]),
    "cr": "\r".join(map(json.dumps, ROWS)),
    "crlf-bom": ARRAY.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": ARRAY.encode("utf-16"),
    "gzip": gzip.compress(ARRAY.encode(), mtime=0),
}


@pytest.mark.parametrize("form", DOCUMENTS)
def test_json_documents(project, form):
    rows = project.results("rows.json", DOCUMENTS[form], shard_rows=2)
    assert [{key: row[key] for key in given} for row, given in zip(rows, ROWS, strict=True)] == ROWS
    assert texts(rows) == [f"Q: {row['q']}" for row in ROWS]


VALUES = st.recursive(
    st.text('a"\\[]{},\n') | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"\\}'), inner, max_size=3),
    max_leaves=8,
)


@given(values=st.lists(VALUES, max_size=4), chunk=st.integers(1, 9), indent=st.sampled_from([None, 1]))
@settings(max_examples=150, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_the_scanner_finds_each_item_wherever_its_chunks_end(tmp_path, monkeypatch, values, chunk, indent):
    monkeypatch.setattr(json_document, "_CHUNK", chunk)
    (tmp_path / "a.json").write_text(json.dumps(values, indent=indent))
    found = json_document._Scanner(tmp_path / "a.json", io.StringIO((tmp_path / "a.json").read_text())).rows()
    assert [json.loads(row) for _, row in found] == [
        {"text": each} if isinstance(each, str) else each for each in values
    ]


@pytest.mark.skipif(not SYSTEM_PYTHON.exists(), reason="the system has no Python")
def test_the_scanner_stops_at_an_open_string_on_the_systems_python_too():
    """Debian 12 has 3.11.2, whose possessive repeats have a fault."""
    code = """import pickle, sys
assert sys.version_info < (3, 11) or pickle.load(sys.stdin.buffer).match('a "b}').end() == 2"""
    subprocess.run([SYSTEM_PYTHON, "-c", code], input=pickle.dumps(json_document._UP_TO_A_BRACKET), check=True)


def test_a_broken_item_of_an_array_spoils_only_itself(project):
    rows = project.results("rows.json", '[\n{"q": "a"},\n{\n "q": "open\n},\n{"q": oops},\n7,\n{"q": "z"}\n]')
    assert texts(rows) == ["Q: a", "malformed_row", "malformed_row", "malformed_row", "Q: z"]
    assert [row["error"]["message"].partition(":")[0] for row in rows[1:4]] == [
        f"rows.json, line {n}" for n in (3, 6, 7)
    ]
    assert texts(project.results("rows.jsonl", '[1, 2\n{"q": "a"}\n')) == ["malformed_row", "Q: a"]


def test_json_that_holds_its_rows_some_other_way(project):
    assert texts(project.results("rows.json", '["one", "two"]', prompt=None)) == ["one", "two"]
    staff = [{"q": "a", "role": "admin", "content": "x"}, {"q": "b", "role": "dev", "content": "y"}]
    assert texts(project.results("rows.json", json.dumps(staff))) == ["Q: a", "Q: b"]
    (project.path / "rows.json").write_text(json.dumps({"version": 2, "data": ROWS}, indent=1))
    assert "--set explode=data" in project.refusal(input="rows.json")
    rows = project.results(input="rows.json", explode="data")
    assert [(row["version"], row["data_index"], row["q"]) for row in rows] == [(2, n, ROWS[n]["q"]) for n in range(3)]
    for by_column in ({"q": {"0": "a", "1": "b"}}, {"q": ["a", "b"], "id": [1, 2]}):
        (project.path / "rows.json").write_text(json.dumps(by_column))
        assert "orient='records'" in project.refusal(input="rows.json")


TEXT = ' café, "x"\n\n{{ 7 * 7 }}\n'


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.rstrip().encode("utf-8-sig"),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=["clean", "utf-16-crlf", "bom", "gzip"],
)
def test_each_line_of_plain_text_is_a_prompt(project, content):
    rows = project.results("rows.txt", content, prompt=None)
    assert [row["text"] for row in rows] == texts(rows) == [' café, "x"', "{{ 7 * 7 }}"]


TABLE = pa.table({"q": [f"q{n}" for n in range(25)], "small": pa.array(range(25), pa.int8())})


@pytest.mark.parametrize(
    ("form", "batch_rows"), [("stream", 1), ("stream", 10), ("file", 10), ("dictionary", 10), ("zst", 10)]
)
def test_arrow(project, form, batch_rows):
    table = TABLE.set_column(0, "q", TABLE["q"].dictionary_encode()) if form == "dictionary" else TABLE
    with (pa.ipc.new_file if form == "file" else pa.ipc.new_stream)(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, batch_rows)
    content = pa.compress(sink.getvalue(), "zstd", asbytes=True) if form == "zst" else sink.getvalue()
    assert texts(project.results("rows.arrow", content, shard_rows=7)) == [f"Q: q{n}" for n in range(25)]
    written = pq.read_table(project.out / "data").select(table.column_names)
    assert written.schema == table.schema and written.to_pylist() == table.to_pylist()
    assert [shard.rows for shard in project.folder.plan.shards] == [7, 7, 7, 4]
    assert bool(list(project.out.glob("*.spool"))) == (form != "stream"), "only what cannot be sliced is copied"


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


MEMBERS = {
    "./a.jpg": picture("red", "JPEG"),
    "./._a.jpg": b"litter",
    "./a.txt": "café".encode(),
    "./a.json": b'{\n"w": 1}',
    f"{'long/' * 40}b.PNG": picture("blue"),
    f"{'long/' * 40}b.txt": b"two",
    "README": b"no sample",
    "c.json": b"{broken",
    "c.png": picture("red"),
    "d.png": picture("green"),
    "d.txt": b"four",
    "d.npy": b"\x00\xff",
}


@pytest.mark.parametrize("name", ["rows.tar", "rows.tar.gz"])
def test_webdataset(project, name):
    content = gzip.compress(tar_of(MEMBERS)) if name.endswith("gz") else tar_of(MEMBERS)
    rows = project.results(name, content, prompt="{{ txt }}", engine=ECHO, shard_rows=3)
    assert texts(rows) == ["[red] café", "[blue] two", "malformed_row", "[green] four"]
    assert rows[2]["error"]["message"].startswith(f"{name}, sample 3")
    table = pq.read_table(project.out / "data").to_pydict()
    assert table["__key__"] == ["a", "long/" * 40 + "b", "c", "d"] and table["json"][0] == {"w": 1}
    assert table["npy"][3] == b"\x00\xff" and not table.keys() & {"jpg", "png"}
    assert bool(list(project.out.glob("*.spool"))) == name.endswith("gz")


def test_a_tar_that_would_lose_rows_is_refused(project):
    whole = tar_of({"a.txt": b"1", "b.txt": b"2", "c.txt": b"3"})
    for content, message in [
        (whole[:1024] + b"x" * 512 + whole[1536:], "Cannot read"),
        (whole[:1100], "cut short at byte 1024"),
        (whole[:2048], "cut short at byte 2048"),
        (tar_of({"a.txt": b"1", "b.txt": b"2", "a.cls": b"3"}), "tar --sort=name"),
    ]:
        (project.path / "rows.tar").write_bytes(content)
        assert message in project.refusal(input="rows.tar", prompt="{{ txt }}")


def test_a_folder_of_images(project):
    folder = project.path / "my pictures"
    (folder / "deep").mkdir(parents=True)
    (project.path / "elsewhere.png").write_bytes(picture("green"))
    (folder / "linked.png").symlink_to(project.path / "elsewhere.png")
    files = {"_DSC 1.JPG": picture("red", "JPEG"), "deep/b.webp": picture("blue", "WEBP"), "empty.png": b""}
    for name, content in (files | {"._x.png": b"", "Thumbs.db": b"", "notes.txt": b"x", "empty.json": b"{}"}).items():
        (folder / name).write_bytes(content)
    job = {"input": folder.name, "prompt": "Say", "engine": ECHO}
    rows = project.results(**job)
    assert [row["image"] for row in rows] == [*files, "linked.png"]
    assert texts(rows) == ["[red] Say", "[blue] Say", "bad_image", "[green] Say"]

    (folder / "empty.png").write_bytes(picture("red"))
    assert begin_retry(project.folder, project.job, Retry(failed=True, truncated=False, max_tokens=None))
    assert texts(project.exported(project.run_without_ray().path))[2] == "[red] Say"

    folder.rename(moved := project.path / "moved")
    project.write(**job | {"input": "moved"})
    project.create_run()
    (moved / "new.png").write_bytes(picture("red"))
    with pytest.raises(JobError, match="my pictures is gone"):
        project.create_run()
    (moved / "metadata.csv").write_text("file_name,label\ndeep/b.webp,sea\n")
    assert texts(project.results(**job | {"input": "moved", "prompt": "{{ label }}"})) == ["[blue] sea"]


def test_folders_that_datasets_saved(project):
    import datasets

    images = [{"bytes": picture(colour), "path": None} for colour in ("red", "green", "blue")]
    made = datasets.Dataset.from_dict({"q": ["a", "b", "c"], "image": images}).cast_column("image", datasets.Image())
    datasets.DatasetDict(train=made, test=made.select([0])).save_to_disk("saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("saved/train").map(lambda row: {"q": "cached"})  # This leaves a cache file there.
    rows = project.results(input="saved/train", engine=ECHO)
    assert texts(rows) == ["[red] Q: a", "[green] Q: b", "[blue] Q: c"] and "image" not in rows[0]
    assert "several splits: train, test" in project.refusal(input="saved")
    loaded = datasets.load_dataset("parquet", data_dir=str(project.out / "data"), cache_dir="cache", split="train")
    assert list(loaded["generated_text"]) == texts(rows)


PLAN_AND_ANSWER = """
import pathlib, sys, hpcbatch, support
project = support.Project.__new__(support.Project)
project.path = pathlib.Path.cwd()
try:
    project.run_without_ray()
except hpcbatch.JobError as error:
    print(error)
    sys.exit(2)
"""


@pytest.mark.lengthy
def test_a_data_set_on_the_hub_is_fetched_once_and_pinned(project):
    def parquet(*questions):
        pq.write_table(pa.table({"q": questions}), file := io.BytesIO())
        return file.getvalue()

    train = {"data/train-00000-of-00002.parquet": parquet("a"), "data/train-00001-of-00002.parquet": parquet("b")}
    commits = {"1" * 40: train | {"data/test-00000-of-00001.parquet": parquet("t"), "README.md": b"# Sums"}}
    fetched = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            commit = next((each for each in commits if each in path), max(commits))
            files = commits[commit]
            if "/resolve/" in path:
                body = files[name := path.split("/", 6)[6]]
                fetched.extend([name] * (self.command == "GET"))
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()
                ]
                body = json.dumps(entries).encode()
            else:
                body = json.dumps(
                    {"id": "lab/sums", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
                ).encode()
            self.send_response_only(200 if "lab/sums" in path else 404)
            for header in {
                "Content-Length": len(body),
                "X-Repo-Commit": commit,
                "ETag": hashlib.sha1(body).hexdigest(),
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    def plan(address, code=0):
        """In a process of its own, since the Hub's client reads its address once."""
        project.write(input=address)
        return project.finish(project.start("-c", PLAN_AND_ANSWER), code)

    project.program, tests = [sys.executable], str(ROOT / "tests")
    with serving(Hub) as url:
        project.env |= {
            "HF_ENDPOINT": url,
            "HF_HOME": str(project.path / "hf"),
            "PYTHONPATH": tests,
            "no_proxy": "127.0.0.1",
        }
        assert "subsets: test, train. Name one, as in hf://datasets/lab/sums/data/test-" in plan(
            "hf://datasets/lab/sums", 2
        )
        assert "Cannot get hf://datasets/lab/typo" in plan("hf://datasets/lab/typo", 2)
        assert fetched == ["README.md"]
        fetched.clear()
        plan("hf://datasets/lab/sums/data/train-*")
        assert texts(project.exported()) == ["Q: a", "Q: b"] and sorted(fetched) == list(train)
        commits["2" * 40] = {"data/train-00000-of-00001.parquet": parquet("newer")}
        plan("hf://datasets/lab/sums/data/train-*")
    project.env["HF_HUB_OFFLINE"] = "1"
    project.out.rename(project.path / "first")
    plan("hf://datasets/lab/sums/data/train-*")
    assert texts(project.exported()) == ["Q: a", "Q: b"] and len(fetched) == 2
    project.out.rename(project.path / "second")
    assert "Cannot get" in plan("hf://datasets/lab/sums/*", 2), "the cache knows that it lacks the test split"


HUGE = 200 << 20
AROUND_A_HUGE_ROW = {
    "rows.jsonl": (b'{"q": "a"}\n{"q": "', b'"}\n{"q": "z"}\n'),
    "rows.json": (b'[\n{"q": "a"},\n{"q": "', b'"},\n{"q": "z"}]'),
    "rows.csv": (b"q\na\n", b"\nz\n"),
    "rows.txt": (b"a\n", b"\nz\n"),
}


def results_and_peak(project, job):
    """For a process of its own: tracemalloc.stop() can crash Python while one of Arrow's threads waits for the GIL."""
    tracemalloc.start()
    return project.results(**job), tracemalloc.get_traced_memory()[1]


@pytest.mark.parametrize("name", AROUND_A_HUGE_ROW)
@pytest.mark.lengthy
def test_a_row_over_the_size_limit_is_never_held_whole(project, name):
    before, after = AROUND_A_HUGE_ROW[name]
    with (project.path / name).open("wb") as file:
        file.writelines([before, *[b"x" * (1 << 20)] * (HUGE >> 20), after])
    job = {"input": name, "prompt": "{{ text }}" if name == "rows.txt" else "{{ q }}"}
    try:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows, peak = pool.apply(results_and_peak, (project, job))
    finally:
        (project.path / name).unlink()
    assert texts(rows) == ["a", "too_large", "z"] and peak < HUGE


def test_the_limit_on_nesting(project):
    lines = [f'{{"q": "a", "deep": {"[" * depth}{"]" * depth}}}\n' for depth in (199, 200, 100_000)]
    assert texts(project.results("rows.jsonl", "".join(lines))) == ["Q: a", "too_large", "too_large"]
