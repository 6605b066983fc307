"""What a release offered stays: its public names, its run folders, and its queued jobs. See releases/freeze.py."""

import bz2
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from releases.public_names import public_names
from support import ECHO, ROOT, Project, questions, snapshot

import hpcbatch
from hpcbatch.store.launches import all_launches
from hpcbatch.store.suspects import suspects

RELEASES = ROOT / "tests/releases"
FORMAT_1 = "8444f40"
only_format_1 = pytest.mark.parametrize("release", [FORMAT_1])
FROZEN_AT = b"/tmp/hb-released"
ALL_RELEASES = sorted(path.stem for path in RELEASES.glob("*.json"))


@pytest.fixture(params=ALL_RELEASES)
def release(request):
    return request.param


@pytest.fixture
def thaw(release, project, monkeypatch):
    """Returns a function that gives one of the release's projects, by name."""
    root = Path(tempfile.mkdtemp(prefix="hb-", dir="/tmp"))
    with tarfile.open(RELEASES / f"{release}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4.
        archive.extractall(root, [member for member in archive if not member.issym()])
    for path in root.rglob("*"):
        if path.is_file() and FROZEN_AT in (content := path.read_bytes()):
            path.write_bytes(content.replace(FROZEN_AT, bytes(root)))
    opened = []
    sys.modules.pop("engine", None)  # Each release has its own.

    def open_project(name):
        monkeypatch.chdir(root / name)
        opened.append(Project(root / name))
        return opened[-1]

    yield open_project
    for each in opened:
        each.kill_everything()
    shutil.rmtree(root)


def expected(old):
    return [json.loads(line) for line in (old.path / "expected.jsonl").read_text().splitlines()]


def asked(old):
    return sorted((old.path / "asked").read_text().splitlines())


def test_no_public_name_is_gone(release):
    now, then = public_names(), json.loads((RELEASES / f"{release}.json").read_text())
    assert {kind: sorted(set(names) - set(now[kind])) for kind, names in then.items()} == {kind: [] for kind in then}


@pytest.mark.parametrize(
    "name", ["jsonl", "parquet", "hooks", "samples", "grouped", pytest.param("tokens", marks=pytest.mark.model)]
)
def test_a_finished_run_opens_and_redoes_a_lost_shard_with_the_same_seeds(thaw, name):
    old = thaw(name)
    run, before = hpcbatch.Run(old.out), snapshot(old.out)
    assert (run.status().state, run.verify().ok, old.exported()) == ("done", True, expected(old))
    run.report(old.path / "report.html")
    assert snapshot(old.out) == before, "reading changes nothing"

    old.folder.shard_file(1).unlink()
    assert list(run.verify(repair=True).damaged) == [1]
    old.run_without_ray()
    assert run.verify().ok and old.exported() == expected(old)
    assert len(set(asked(old))) == 4
    assert old.folder.manifest.hpcbatch_format == 3, "so that an older release refuses it"


@pytest.mark.ray
@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("killed", ["question 10 late odd", " question 5 late odd"] * 2),
        ("retrying", ["question 10 late odd", " question 5 late odd"]),
    ],
)
def test_an_unfinished_run_resumes_from_its_journals(thaw, name, left):
    old = thaw(name)
    status = old.status()
    assert (status["state"], status["rows_done"]) == ("stopped", 10)
    old.cli("verify", "out", code=75)
    old.cli("run")
    assert "exactly once" in old.cli("verify", "out")
    assert (old.exported(), asked(old)) == (expected(old), sorted(left))


@pytest.mark.lengthy
@pytest.mark.parametrize("release", [each for each in ALL_RELEASES if each != FORMAT_1])
@pytest.mark.parametrize("name", ["continuing", "postprocessed", "program", "reusing"])
def test_a_resume_repeats_no_saved_token_call_step_or_kept_answer(thaw, name):
    old = thaw(name)
    assert old.status()["rows_done"] == 10
    old.run_without_ray()
    left = ["question 10 late odd", " question 5 late odd"]
    if name == "continuing":
        left += ["after [7]"] * 2  # The last saved token is generated again, as it may have ended the answer.
    assert (old.exported(), asked(old)) == (expected(old), sorted(left))


@pytest.mark.parametrize(
    ("name", "left"),
    [
        *((name, 0) for name in ("jsonl", "parquet", "samples", "grouped")),
        ("killed", 4),
        ("retrying", 2),
    ],
)
@pytest.mark.lengthy
def test_reuse_keeps_the_answers_whose_requests_can_be_rebuilt(thaw, quick_cli, name, left):
    old = thaw(name)
    before, rows = snapshot(old.out), (old.path / "rows.jsonl").read_text().splitlines(keepends=True)
    (old.path / "rows.jsonl").write_text("".join(rows + rows[:1]))
    count = 0 if name == "parquet" else old.job.sampling.n
    assert f"and {left + count} are to be generated" in quick_cli("run", "--reuse")
    assert len(asked(old) if left + count else []) == left + count
    kept = [pair for pair in zip(old.exported(), expected(old), strict=False) if not (left and "late" in pair[0]["q"])]
    assert all(now == then for now, then in kept) and len(kept) >= 10
    assert list(snapshot(old.path / "out.old-1").values()) == list(before.values())
    quick_cli("export", "out", "train.jsonl", "--format", "messages")


@only_format_1
def test_reuse_takes_the_rows_from_the_output_if_the_input_was_edited(thaw, quick_cli):
    old = thaw("jsonl")
    assert "resume" in quick_cli("export", "out", "train.jsonl", "--format", "messages", code=2)
    rows = (old.path / "rows.jsonl").read_text().splitlines(keepends=True)
    (old.path / "rows.jsonl").write_text("".join(reversed(rows)).replace("question 3", "query 3"))
    assert "11 samples are kept, and 1 are" in quick_cli("resume", "out", "--reuse")
    assert asked(old) == ["Q: query 3"]


@pytest.mark.parametrize(
    ("name", "count", "reason"),
    [
        ("hooks", 11, "postprocess hook may have changed their text"),
        # Its engine has counted characters.
        pytest.param("tokens", 12, "no longer have the same tokens", marks=pytest.mark.model),
    ],
)
@only_format_1
def test_reuse_says_which_answers_it_cannot_be_sure_of(thaw, quick_cli, name, count, reason):
    thaw(name)
    said = quick_cli("check", "--reuse")
    assert (
        f"0 samples are kept, and {count} are" in said
        and f"{count} old answers are not kept" in said
        and reason in said
    )


@pytest.mark.cluster
@pytest.mark.parametrize("release", [each for each in ALL_RELEASES if each != FORMAT_1])
def test_a_job_that_was_queued_before_the_upgrade_starts(thaw, cluster):
    old = thaw("queued")
    launch = old.out / "launches/0001"
    old.prefix = cluster.login
    path = f"PATH={Path(sys.executable).parent}:/usr/bin:/bin"
    [script] = launch.glob("*_submission.sh")
    job = cluster.slurm("env", path, "sbatch", "--parsable", "--hold", script)
    (launch / "slurm.json").write_text((launch / "slurm.json").read_text().replace("999999", job))
    cluster.slurm("scontrol", "release", job)
    old.cli("status", "out", "--watch")
    cluster.wait_until_idle()
    assert old.exported() == expected(old), old.logs()
    # The script also calls a module of ours once the tasks have ended.
    assert "No module named" not in old.logs() and "Traceback" not in old.logs()


@only_format_1
def test_a_run_whose_queued_job_cannot_start_is_submitted_again(thaw, quick_cli):
    old = thaw("queued")
    (old.out / "launches/0001/ended").touch()  # as once Slurm no longer knows its job
    quick_cli("resume", "out", "--here")
    assert old.exported() == expected(old)


def test_the_records_of_an_unfinished_run_are_migrated_without_writing(thaw):
    old = thaw("killed")
    before, [attempt] = snapshot(old.out), all_launches(old.folder)[0].attempts()
    stored = json.loads((attempt.path / "rank-0.json").read_text())
    assert attempt.heartbeat(0).counters.started == stored["tally"]["started"] > 0
    assert [span.slot for span in attempt.timeline(0).spans] == [0]
    assert old.progress().samples_done == 20
    assert snapshot(old.out) == before

    death = {"rows": [5], "company": 16, "probing": False, "kind": "engine_crash", "cause": "it died"}
    (old.folder.shard_work(1) / "1-0-0-0.death").write_text(json.dumps(death))
    assert suspects(old.folder, 1)[5].max_concurrency == 2


def test_a_run_keeps_the_format_that_it_began_in(thaw, release):
    old = thaw("jsonl")
    began = old.folder.manifest.hpcbatch_format
    old.folder.upgrade()
    assert (old.folder.manifest.hpcbatch_format, old.folder.plan.began_in_format) == (3, began)
    assert began == (1 if release == FORMAT_1 else 2)


@only_format_1
def test_a_format_1_run_resumes_beside_files_that_it_could_not_read(thaw, quick_cli):
    old = thaw("jsonl")
    (old.path / "data").mkdir()
    (old.path / "rows.jsonl").rename(old.path / "data/rows.jsonl")
    (old.path / "data/more.jsonl.bz2").write_bytes(bz2.compress(b'{"q": "new"}'))
    old.folder.shard_file(1).unlink()
    quick_cli("verify", "out", "--repair")
    assert "1 .jsonl.bz2" in quick_cli("run", "--input", "data") and old.exported() == expected(old)


@pytest.mark.lengthy
@pytest.mark.parametrize("release", ["8c40c5b"])
@pytest.mark.parametrize("name", ["answered", "empty", "thinking", "bos", "cp1252", "splits", "parsed", "segments"])
@pytest.mark.parametrize("command", [["run"], ["resume", "out", "--here"]])
def test_a_run_resumes_with_the_defaults_that_it_was_made_with(thaw, quick_cli, name, command):
    old = thaw(name)
    old.folder.shard_file(1).unlink()
    quick_cli("verify", "out", "--repair")
    quick_cli(*command)
    assert old.exported() == expected(old)


@pytest.mark.lengthy
@pytest.mark.parametrize("release", ["8c40c5b"])
@pytest.mark.parametrize("name", ["thinking", "bos", "segments"])
def test_reuse_keeps_no_answer_that_an_old_default_made_wrong(thaw, quick_cli, name):
    thaw(name)
    more = ["--max-tokens", "2000"] if name == "thinking" else []
    assert " 0 samples are kept" in quick_cli("check", "--here", "--reuse", *more)


@pytest.mark.lengthy
def test_tuning_that_a_release_hashed_stays_in_the_hashes_and_a_token_stays_private(project, quick_cli, monkeypatch):
    args = {"speculative_config": {"method": "ngram"}, "hf_token": "sesame-0123456789"}
    project.write(questions(2), engine={"name": ECHO, "args": args}, shard_rows=1)
    with monkeypatch.context() as patch:  # As in format 2, which did not count these as tuning.
        patch.setattr("hpcbatch.launch.pinning._identified", lambda job, model, _: model)
        patch.setattr("hpcbatch.launch.planning.public_work", dict)
        project.run_without_ray(shards=[0])
    quick_cli("run", "--set", "engine.args.speculative_config=null")
    for _ in range(2):
        assert "2 samples are kept" in quick_cli("run", "--reuse", "--set", "engine.args.hf_token=null")
    assert not any(b"sesame" in path.read_bytes() for path in project.out.rglob("[lm]a*.json"))
