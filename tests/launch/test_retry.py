"""Redoing some rows of a finished run, and what a trial reports."""

import json
import re
import shutil

import pytest
from fake_engine import Echo
from faults import Fault, Killed, before_each_operation
from support import ECHO, questions, texts

import hpcbatch
from hpcbatch.launch.retry import begin_retry
from hpcbatch.store.epochs import Retry
from hpcbatch.store.launches import all_launches

ROWS = questions(9, REFUSE=[1], **{"is long": [2, 7]})
BOTH = Retry(failed=True, truncated=True, max_tokens=9)
WHOLE = [f"Q: {row['q']}" for row in ROWS]


def finished_run(project, **settings):
    project.results(rows=ROWS, engine=ECHO, sampling={"max_tokens": 4, "n": 2}, shard_rows=3, **settings)
    return hpcbatch.Run(project.out)


def retry(project, what):
    begun = begin_retry(project.folder, project.job, what)
    project.run_without_ray()
    return begun


@pytest.mark.parametrize("output_format", ["jsonl.zst", "parquet"])
def test_only_the_chosen_rows_are_redone(project, monkeypatch, output_format):
    run = finished_run(project, format=output_format)
    before = project.exported()
    assert (run.status().rows_failed, run.status().rows_truncated) == (1, 2)
    monkeypatch.setenv("FAKE_LENIENT", "1")

    assert begin_retry(project.folder, project.job, Retry(False, True, 9))
    assert (run.status().state, run.status().rows_done, run.verify().damaged) == ("stopped", 7, {})
    project.run_without_ray()
    after = project.exported()
    assert [request.sampling["max_tokens"] for request in Echo.requests] == [9] * 4
    assert [n for n in range(9) if after[n] != before[n]] == [2, 7] and after[7]["generated_text"] == WHOLE[7]
    assert json.loads((project.out / "epochs/1.json").read_text())["retry"]["max_tokens"] == 9

    assert retry(project, Retry(True, False, None)) and len(Echo.requests) == 2
    assert texts(project.exported()) == WHOLE and run.verify().ok
    assert (run.status().rows_failed, run.status().rows_truncated) == (0, 0)
    assert len(list(project.out.glob("receipts/*"))) == 3 and not list(project.out.glob("retry/*"))
    assert not retry(project, BOTH)

    project.folder.shard_file(2).write_bytes(b"rot")
    run.verify(repair=True)
    project.run_without_ray()
    assert texts(project.exported()) == WHOLE, "a repair keeps the raised limit"


@pytest.mark.lengthy
def test_a_retry_killed_at_any_step_loses_nothing(project, monkeypatch):
    run = finished_run(project)
    monkeypatch.setenv("FAKE_LENIENT", "1")
    shutil.copytree(project.out, project.path / "finished")
    for step in range(1000):
        fault = Fault(step, kill=True)
        try:
            with before_each_operation(fault):
                retry(project, BOTH)
        except Killed:
            assert not run.verify().damaged
            all_launches(project.folder)[-1].mark_ended()  # Its process, which is this one, still lives.
            with before_each_operation(lambda *_: None):
                retry(project, BOTH)
        assert texts(project.exported()) == WHOLE and run.verify().ok
        if not fault.struck:
            break
        shutil.rmtree(project.out)
        shutil.copytree(project.path / "finished", project.out)
    assert 30 < step < 999


def test_a_retry_that_cannot_start_undoes_nothing(project):
    run = finished_run(project)
    with pytest.raises(hpcbatch.JobError, match="--failed, --truncated or both"):
        run.retry()
    with pytest.raises(hpcbatch.JobError, match=r"sampling\.temperature was unset"):
        run.retry({"sampling.temperature": 1}, failed=True)
    assert run.status().shards_done == run.status().shards_total
    project.folder.shard_file(0).unlink()
    with pytest.raises(hpcbatch.HpcbatchError, match="not finished"):
        run.retry(failed=True)


@pytest.mark.cluster
def test_a_trial_and_then_a_retry_on_the_cluster(project, cluster):
    rows = questions(400, **{"is long": range(0, 400, 2)})
    # The estimate leaves out what each file costs by itself, which shows only in tiny shards.
    project.write(rows, engine=ECHO, sampling={"max_tokens": 3}, slurm={"gpus_per_node": 2}, shard_rows=40)
    said = project.cli("submit", "--limit", 40, "--wait")
    tried = project.exported(project.path / "out.trial")
    share = sum(row["id"] % 2 == 0 for row in tried) / 40
    assert f"row {tried[0]['id']}: Q: question {tried[0]['id']}" in said and f"Truncated: {share:.0%}" in said
    assert re.search(r"All 400 rows would take \S+ to \S+ GPU-hours, and about [\d.]+ kB of disk", said)
    estimate = hpcbatch.Run(project.path / "out.trial").estimate()
    assert 0 < estimate.gpu_hours[0] <= estimate.gpu_hours[1]

    project.run_without_ray()
    stored = [*project.out.glob("data/*"), *project.out.glob("answers/*")]
    assert estimate.disk_bytes == pytest.approx(sum(path.stat().st_size for path in stored), rel=0.05)
    assert "Redoing 200 rows, with max_tokens 8" in project.cli(
        "retry", "out", "--truncated", "--max-tokens", 8, "--nodes", 1, "--wait"
    )
    assert texts(project.exported()) == [f"Q: {row['q']}" for row in rows]
    assert "already finished" in project.cli("submit"), "the job itself is unchanged"


@pytest.mark.ray
def test_a_run_that_ran_here_is_retried_here_whatever_its_error_rate(project):
    project.results(rows=questions(300, REFUSE=range(1, 300)), engine=ECHO)
    said = project.cli("retry", "out", "--failed", code=1)
    assert "Redoing 299 rows" in said and "299 of 300 rows failed" in said and project.folder.is_finished()


def test_the_counts_stay_true_while_a_retry_is_under_way(project):
    run = finished_run(project)
    begin_retry(project.folder, project.job, Retry(False, True, 9))
    status = run.status()
    assert (status.rows_done, status.rows_failed, status.rows_truncated, status.errors) == (7, 1, 0, {"refused": 1})


def test_resume_and_retry_say_where_they_run_and_how_to_choose(project, quick_cli):
    project.program_stub("sbatch", 'echo "Submitted batch job 7"')
    for name in ("squeue", "srun", "sinfo", "scontrol"):
        project.program_stub(name, "")
    project.write(ROWS, engine=ECHO, shard_rows=3, max_error_rate=0.2)
    project.run_without_ray(shards=[0])
    assert "Choose one" in quick_cli("resume", "out", "--here", "--queue", code=2)
    assert "Done: 9 rows" in quick_cli("resume", "out", "--here")
    said = quick_cli("retry", "out", "--failed")
    assert "This runs on this machine" in said and "--queue would" in said and "Done: 9 rows" in said
    assert hpcbatch.Run("out").retry(failed=True, here=False).status().job_id == "7"
    all_launches(project.folder)[-1].mark_ended()
    said = quick_cli("resume", "out", code=75)
    assert "--here would run it" in said and [each.record.kind for each in all_launches(project.folder)][-1] == "slurm"
