"""Chains: jobs whose input is a run that is not finished."""

import asyncio
import json

import pytest
import yaml
from fake_engine import Echo, answer_to
from support import ECHO, FAKE, questions, texts, unbroken, wait_until, work_through

import hpcbatch
from hpcbatch.launch.late_planning import complete_draft
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch

pytestmark = pytest.mark.lengthy
JUDGE = {"input": "out", "output": "judged", "model": "none", "engine": ECHO, "output_prefix": "j_"}
FIRST = "hpcbatch.yaml"


def write_job(project, name="judge.yaml", **settings):
    (project.path / name).write_text(yaml.safe_dump(JUDGE | {"prompt": "Judge {{ generated_text }}"} | settings))
    return name


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_a_later_prompt_is_checked_against_the_columns_to_come(project, quick_cli, output_format):
    job = {"engine": ECHO, "format": output_format, "keep_columns": ["id"], "sampling": {"n": 2, "choice": ["a"]}}
    project.write(questions(3), **job)
    for command in ("check", "run", "submit"):
        said = quick_cli(command, FIRST, write_job(project, prompt="{{ generated_txt }}"), code=2)
        assert "judged: The template uses 'generated_txt'" in said and "Did you mean 'generated_text'" in said
    assert "uses 'q'" in quick_cli("check", FIRST, write_job(project, prompt="{{ q }}"), code=2)
    assert "output_prefix" in quick_cli("check", FIRST, write_job(project, output_prefix=""), code=2)
    assert not list(project.path.glob("out*"))

    write_job(project, prompt="{{ id }} {{ parsed }} {{ sample_index }}", explode="samples")
    third = write_job(
        project, "third.yaml", input="judged", output="third", output_prefix="k_", prompt="{{ j_generated_text }}"
    )
    first, second, _ = json.loads(quick_cli("check", FIRST, "judge.yaml", third, "--json"))
    assert first["rows"] == 3 and "will wait for" in " ".join(second["notes"])
    assert "--hold" in quick_cli("submit", FIRST, "judge.yaml", "--dry-run")

    (project.path / "hooks.py").write_text("def hook(row):\n    return row | {'verdict': 1}")
    project.write(**job, postprocess="hooks.py:hook")
    project.create_run()
    assert "would have to add" not in quick_cli("check", write_job(project, prompt="{{ verdict }}"))
    assert "column 'verdikt'" in quick_cli("check", write_job(project, prompt="{{ verdikt }}"))


def test_a_chain_may_use_a_rare_column_and_the_items_of_an_answer(project, quick_cli):
    rows = [{"q": 'SAY=[{"word": "a"}]'}] * 30 + [{"q": 'SAY=[{"word": "b"}]', "hint": "!"}]
    project.write(rows, engine=ECHO, sampling={"json_schema": {"type": "array"}})
    quick_cli("run", FIRST, write_job(project, explode="parsed", prompt="{{ word }}{% if hint %}{{ hint }}{% endif %}"))
    assert texts(project.exported("judged"), "j_") == ["a"] * 30 + ["b!"]


def test_a_glob_waits_for_a_run_that_has_no_shard_yet(project, quick_cli):
    project.write(questions(2), engine=ECHO)
    quick_cli("run", "--output", "out2")
    project.create_run()
    write_job(project, input="out*/data/*.jsonl")
    assert f"will wait for {project.out}," in quick_cli("check", "judge.yaml")
    assert "not finished" in quick_cli("run", "judge.yaml", code=2)


def test_run_takes_the_jobs_in_turn_and_a_trial_takes_the_trial_before(project, quick_cli):
    project.write(questions(6), engine=ECHO)
    files = FIRST, write_job(project)
    quick_cli("run", *files, "--limit", "2")
    assert len(project.exported("judged.trial")) == 2 and not project.out.exists()
    assert "hpcbatch run" in quick_cli("submit", *files, "--limit", "2", code=2)
    quick_cli("run", *files)
    assert texts(project.exported("judged"), "j_") == [f"Judge Q: question {n}" for n in range(6)]
    project.write(questions(7), engine=ECHO)
    assert quick_cli("run", *files, "--reuse").count("6 samples are kept, and 1 are") == 2
    assert "cannot be used" in quick_cli("run", *files, "--output", "x", code=2)
    assert "Two of the jobs" in quick_cli("run", FIRST, FIRST, code=2)


def test_a_finished_chain_is_queued_again_with_reuse(project, quick_cli):
    project.write(questions(3), engine=ECHO)
    quick_cli("run", FIRST, write_job(project))
    project.program_stub("sbatch", "echo $$")
    project.write(questions(4), engine=ECHO)
    quick_cli("submit", FIRST, "judge.yaml", "--reuse")
    assert "#SBATCH --hold" in (project.path / "judged/launches/0001/job_submission.sh").read_text()

    asyncio.run(work_through(Launch(project.folder, 1)))
    complete_draft(judge := Launch(RunFolder("judged"), 1))
    Echo.requests.clear()
    asyncio.run(work_through(judge))
    assert texts(project.exported("judged"), "j_") == [f"Judge Q: question {n}" for n in range(4)]
    assert len(Echo.requests) == 1


def held(cluster, run):
    job = json.loads(next(iter(sorted(run.glob("launches/*/slurm.json")))).read_text())["id"]
    return cluster.field(job, "Reason") == "JobHeldUser" and cluster.jobs()[job] == "PENDING"


@pytest.mark.cluster
def test_a_chain_finishes_unattended_through_a_time_limit(project, cluster):
    rows = project.write_gated(40, shard_rows=10, slurm={"gpus_per_node": 0})
    project.cli("submit", FIRST, write_job(project, engine=FAKE, slurm={"gpus_per_node": 0}))
    assert not project.processes("hpcbatch submit") and held(cluster, project.path / "judged")
    project.wait_for_rows(39)
    waiting = json.loads(project.cli("status", "judged", "--json"))
    assert waiting["state"] == "queued" and "holds no nodes" in waiting["message"] and not waiting["diagnoses"]

    cluster.slurm("scancel", "-s", "USR2", job := project.status()["job_id"])
    wait_until(lambda: cluster.jobs().get(job) == "PENDING", "the requeue")
    cluster.slurm("scontrol", "update", f"jobid={job}", "StartTime=now")
    assert held(cluster, project.path / "judged")
    project.open_gate()
    project.cli("status", "judged", "--watch")
    assert project.stops() == ["time_limit", "done"] and project.exported() == unbroken(rows)
    judged = project.exported("judged")
    prompts = [answer_to(f"Judge {row['generated_text']}", "") for row in unbroken(rows)]
    assert [text.rpartition("#")[0] + "#" for text in texts(judged, "j_")] == prompts
    cluster.wait_until_idle()


@pytest.mark.cluster
@pytest.mark.slow
def test_a_chain_of_three_survives_a_cancel_a_successor_and_a_changed_job(project, awkward_cluster):
    cpus = {"slurm": {"gpus_per_node": 0}}
    rows = project.write_gated(12, shard_rows=4, **cpus)
    write_job(project, **cpus)
    write_job(
        project,
        "third.yaml",
        input="judged/data/*",
        output="third",
        output_prefix="k_",
        prompt="{{ j_generated_text }}",
        **cpus,
    )
    project.cli("submit")
    for name in ("judge.yaml", "third.yaml", "third.yaml"):
        project.cli("submit", name)
    assert len(awkward_cluster.jobs()) == 3
    project.wait_for_rows(11)
    project.cli("cancel", "out")
    wait_until(lambda: len(awkward_cluster.jobs()) == 2, "the first job to end")
    [found] = json.loads(project.cli("status", "third", "--json"))["diagnoses"]
    assert found["kind"] == "input_stopped" and found["command"] == f"hpcbatch resume {project.out}"
    assert "has stopped" in project.cli("resume", "judged", "--wait", code=75)

    project.write([{"id": -1, "q": "new"}, *rows], shard_rows=4, **cpus)
    project.cli("submit", "--reuse")
    project.wait_for_rows(12)
    awkward_cluster.slurm("scancel", "-s", "USR2", project.status()["job_id"])
    project.wait_for_attempt(2)
    project.open_gate()
    project.cli("status", "third", "--watch")
    assert len(list(project.out.glob("launches/*"))) == 2 and len(project.events("answer")) == 13
    assert texts(project.exported("third"), "k_") == [f"Judge {text}" for text in texts(project.exported())]

    project.write([{"id": -2, "q": "newer"}, {"id": -1, "q": "new"}, *rows], shard_rows=4, **cpus)
    awkward_cluster.wait_until_idle()
    project.cli("submit", FIRST, "judge.yaml", "--reuse", "--wait")
    reuse = hpcbatch.Run("judged")._folder.plan.reuse
    assert (reuse.samples_reused, reuse.samples_to_generate) == (13, 1)
    assert texts(project.exported("judged"), "j_") == [f"Judge {text}" for text in texts(project.exported())]
