"""Planning in parts, by blocks, and in the job."""

import functools
import json
import os
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ECHO, questions, texts, unbroken, wait_until

import hpcbatch
from hpcbatch.agent import planning
from hpcbatch.inputs import sources
from hpcbatch.inputs.formats import jsonl, text
from hpcbatch.inputs.planning import parts, planner
from hpcbatch.inputs.planning.planner import make_plan
from hpcbatch.inputs.planning.pool import in_order
from hpcbatch.inputs.planning.sharder import shard_sizes
from hpcbatch.inputs.reader import Reader
from hpcbatch.inputs.scan import BlockScanner
from hpcbatch.inputs.schema_finder import SchemaFinder
from hpcbatch.inputs.sources import Source
from hpcbatch.inputs.spool import Spool
from hpcbatch.launch.late_planning import complete_draft
from hpcbatch.launch.opening import opened
from hpcbatch.launch.resolving import resolve
from hpcbatch.store.folder import RunFolder

LINES = [b'{"q": "a"}', b'{"q": "b", "late": 1}', b"", b"  ", b"{broken", b'{"q": "c"}\r', b' {"q": "d"}', b"{} {}"]
LINES += [b'{"q": "%s"}' % (b"long" * 30), b'{"q": "%s"}' % (b"over" * 60)]
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, 2**53 + 1, 2**64, 1.5, "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from('ab"'), inner, max_size=2),
    max_leaves=4,
)
ROWS = st.lists(st.dictionaries(st.sampled_from("xy"), VALUES), max_size=3)


@settings(max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(LINES), max_size=25), st.integers(7, 300), st.integers(5, 200), st.booleans())
def test_parts_and_blocks_of_any_size_give_each_line_once(tmp_path_factory, lines, part_bytes, block_bytes, ends):
    folder, lines = tmp_path_factory.mktemp("parts"), [LINES[0], *lines]
    (path := folder / "rows.jsonl").write_bytes(b"\n".join(lines) + b"\n" * ends)
    job = hpcbatch.Job(input="-", output="-", model="-", prompt="{{ q }}", shard_rows=3, keep_columns=[])
    source = Source(path, "jsonl", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "PART_BYTES", part_bytes)
        patch.setattr(parts, "_BYTES_TO_OPEN_A_FILE", 0)
        patch.setattr(sources, "SEGMENT_BYTES", 50)
        patch.setattr(jsonl, "_BLOCK_BYTES", block_bytes)
        patch.setattr(text, "MAX_ROW_BYTES", 200)
        plan = make_plan(job, [source], folder / "spool", 1)
        assert plan.files[0].checksum == source.checksum()

    rows = [
        row for shard in range(len(plan.shards)) for row in Reader(plan, [path], folder / "spool").read_shard(shard)[0]
    ]
    kept = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    assert [row.index for row in rows] == list(range(len(kept)))
    assert [row.location for row in rows] == [f"rows.jsonl, line {number}" for number in kept]
    odd = {LINES[4]: "malformed_row", LINES[7]: "malformed_row", LINES[9]: "too_large"}
    found = [row.problem.kind if row.problem else row.values for row in rows]
    assert found == [odd.get(line) or json.loads(line) for line in kept.values()]
    assert max(shard.rows for shard in plan.shards) <= 3
    assert plan.left_out == ["q", "late"][: 1 + (LINES[1] in lines)]


def finder_of(rows):
    finder = SchemaFinder()
    for row in rows:
        finder.add(row)
    return finder


@settings(max_examples=300, deadline=None)
@given(ROWS, ROWS)
def test_types_are_the_same_whether_rows_are_skimmed_or_seen_apart(first, later):
    whole, joined = finder_of(first + later).schema(), finder_of(first)
    if BlockScanner(joined.types()).read(b"\n".join(json.dumps(row).encode() for row in later), []) is not None:
        assert joined.schema().equals(whole, check_metadata=True)
    joined.absorb(finder_of(later))
    assert joined.schema().equals(whole, check_metadata=True)


@pytest.mark.parametrize(
    ("late", "feature"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]}, "images"),
        ({"image": "a.png"}, "images"),
        ({"sampling_params": {"logprobs": 1}}, "logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ],
)
def test_what_only_the_last_row_asks_for_is_seen(project, late, feature):
    usual = {"messages": [{"role": "user", "content": "a"}], "image": None, "sampling_params": {}, "tools": None}
    project.write([usual] * 5000 + [usual | late], prompt=None, engine=ECHO)
    assert feature in project.create_run().folder.plan.features


@pytest.mark.lengthy
def test_workers_make_the_plan_that_one_process_makes(project, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 20_000)
    rows = project.write(questions(3000), format="parquet")
    (project.path / "z.jsonl").write_text('{"q": "last", "id": 0.5}\n')
    given = [Source(project.path / name, "jsonl", project.path) for name in ("rows.jsonl", "z.jsonl")]
    alone, together = (make_plan(project.job, given, project.path / "spool", workers) for workers in (1, 2))
    assert alone == together and together.rows == len(rows) + 1
    assert pa.ipc.read_schema(pa.py_buffer(together.schema)).field("id").type == pa.float64()

    (project.path / "z.jsonl").write_bytes(b"\x1f\x8b broken")
    with pytest.raises(hpcbatch.JobError, match=r"Cannot read .*z\.jsonl"):
        make_plan(project.job, given, project.path / "spool", 2)
    with pytest.raises(hpcbatch.HpcbatchError, match="plan_in_job"):
        list(in_order(os._exit, [1, 1, 1], 2))


@pytest.mark.parametrize("rows", [10**7, 10**8, 10**9])
def test_a_huge_input_has_few_shards_and_ends_in_small_ones(rows):
    sizes, cut, count = shard_sizes(hpcbatch.Job(input="-", output="-", model="m"), rows), 0, 0
    while cut < rows:
        cut, count = cut + sizes.at(cut), count + 1
    assert count < 7000 and sizes.at(rows - 1) <= max(1000, sizes.at(0) // 4)
    assert sizes.after(0.9).at(0) == sizes.at(rows - 1) and sizes.after(0.5).at(0) == sizes.at(0)


def test_shards_are_sized_by_their_samples_and_tokens():
    def rows(**sampling):
        return shard_sizes(hpcbatch.Job(input="-", output="-", model="m", sampling=sampling), 40_000).rows

    assert (rows(), rows(n=4), rows(n=4, max_tokens=32_000), rows(n=4, max_tokens=32_000, logprobs=0)) == (
        100,
        50,
        31,
        16,
    )


def defer(project):
    with opened(resolve(project.job, has_gpus=False), may_defer=True) as run:
        launch = run.add_launch("here", 0)
    launch.mark_ended()
    return launch


def test_a_draft_is_no_finished_run_and_completes_to_the_usual_plan(project, cli, monkeypatch):
    monkeypatch.setattr(planning, "_MOST_BYTES_ON_A_LOGIN_NODE", 100)
    pq.write_table(pa.Table.from_pylist(questions(50)), project.path / "rows.parquet")
    project.write(input="rows.parquet")
    launch, run = defer(project), hpcbatch.Run(project.out)
    assert launch.folder.plan.is_draft and not list(project.out.glob("*.spool"))
    assert (run.status().state, run.status().rows_total, run.verify().ok) == ("stopped", 0, False)
    assert "not planned the input yet" in cli("export", "out", "rows.csv", "--partial", code=1)
    assert hpcbatch.check(project.job).rows == 50

    complete_draft(launch)
    assert launch.folder.plan.rows == run.status().rows_total == 50
    assert texts(project.exported(project.run_without_ray().path)) == [f"Q: question {n}" for n in range(50)]


def test_a_draft_refuses_what_the_first_rows_show(project):
    project.write(questions(5), plan_in_job=True, prompt="{{ question }}")
    with pytest.raises(hpcbatch.JobError, match=r"(?s)no row has that column.*plan_in_job: false"):
        defer(project)
    assert not project.out.exists()


@pytest.mark.cluster
def test_a_job_without_gpus_plans_first(project, cluster):
    rows = [{"id": n, "q": f"{n % 10} " * 300} for n in range(120)]
    project.write(rows, plan_in_job=True)
    said = project.cli("submit", "--nodes", 2, "--wait")
    assert "the job will plan the input" in said and "Done: 120 rows" in said
    assert project.exported() == unbroken(rows) and project.folder.plan.grouping
    assert len(list(project.out.glob("logs/*/*-plan.log"))) == 1
    assert [(each["ended"], each["nodes"]) for each in project.status()["attempts"]] == [("planned", 1), ("done", 2)]


@pytest.mark.cluster
@pytest.mark.slow
@pytest.mark.parametrize("needs_gpus", [False, True])
def test_planning_outlives_its_node_and_says_why_it_fails(project, cluster, needs_gpus):
    if needs_gpus:  # The job's first node then plans, and its second notices the loss.
        sbatch = shutil.which("sbatch")
        test = f'script=$(cat); [[ $script == *--gpus* ]] && {sbatch} "$@" <<<"$script"'
        project.program_stub("sbatch", f'if [ "$1" = --test-only ]; then {test}; else exec {sbatch} "$@"; fi')
    project.write(questions(12_000), input="*.jsonl", plan_in_job=True, timeouts={"silence": 5})
    (later := project.path / "z.jsonl").write_text('{"q": "a"}\n')
    said = project.cli("submit", "--nodes", 2, "--set", "slurm.sbatch_args=[--hold]")
    assert ("which plans the input" in said) != needs_gpus
    later.unlink()
    os.mkfifo(later)  # Planning hangs on it.
    cluster.call("exec", "scontrol", "release", project.status()["job_id"])
    [log] = wait_until(lambda: list(project.out.glob("logs/*/*-plan.log")), "planning")
    assert project.status()["message"] == "The job is planning the input."
    cluster.call("kill-node", node := log.name.partition("-")[0])
    later.unlink()
    later.write_text('{"generated_text": "a"}\n')
    wait_until(lambda: project.stops()[0] == "node_lost" or len(project.stops()) > 1, "the loss to be noticed")
    cluster.call("revive-node", node)
    wait_until(lambda: project.status()["state"] == "failed", "the second attempt")
    assert "The input cannot be planned: The input has a column 'generated_text'" in project.status()["message"]
    cluster.wait_until_idle()


@pytest.mark.parametrize("suffix", ["csv", "jsonl.gz", "parquet"])
def test_a_look_at_a_large_input_reads_only_the_start_of_its_files(project, monkeypatch, suffix):
    monkeypatch.setattr(planner, "MOST_BYTES_TO_COPY", 1000)
    monkeypatch.setattr(planner, "_ROWS_FOR_A_DRAFT", 200)
    copied, add = [], Spool.add
    monkeypatch.setattr(Spool, "add", lambda self, rows, *rest: copied.append(len(rows)) or add(self, rows, *rest))
    for name in "ab":
        frame = pd.DataFrame({"q": [f"{name}\n{n}" for n in range(5000)]})
        writers = {"csv": frame.to_csv, "parquet": frame.to_parquet}
        writers.get(suffix, functools.partial(frame.to_json, orient="records", lines=True))(f"{name}.{suffix}")
    project.write(input=f"*.{suffix}", engine=ECHO)

    check = hpcbatch.check(project.job)
    assert check.rows_are_estimated and 9500 < check.rows < 10500 and "plan_in_job: false" in str(check.notes)
    trial = project.run_without_ray(limit=20)
    assert {row["q"][0] for row in project.exported(trial.path)} == {"a", "b"} and trial.status().rows_done == 20
    assert RunFolder(trial.path).plan.whole.rows == check.rows and trial.verify().ok
    assert trial.resume({"max_error_rate": 1}, here=True).status().state == "done"
    assert sum(copied) < 500 and not list(project.path.glob(".hpcbatch*"))

    project.write(input=f"*.{suffix}", engine=ECHO, plan_in_job=False)
    assert (hpcbatch.check(project.job).rows, hpcbatch.check(project.job).rows_are_estimated) == (10000, False)
