"""The job file, the flags, and the layout."""

import pytest

import hpcbatch
from hpcbatch import Job, JobError, load_job
from hpcbatch.cli.flags import JobFlags
from hpcbatch.spec.job import EngineSettings, SlurmSettings
from hpcbatch.spec.layout import fit_layout, requested_cpus, requested_gpus
from hpcbatch.spec.results import sample_seed

BASE = "input: a.jsonl\noutput: out\nmodel: m\n"


def load(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    return load_job(tmp_path / "job.yaml")


def job(**settings):
    return Job(input="a", output="b", model="c", **settings)


def test_yaml_keeps_what_people_mean(tmp_path):
    loaded = load(
        tmp_path, BASE + "slurm: {time: 24:00:00, account: 0123}\nsampling: {stop: no, min_p: 1e-3}\nenv: {A: 1}"
    )
    assert (loaded.slurm.minutes, loaded.slurm.account) == (1440, "0123")
    assert (loaded.sampling.stop, loaded.sampling.min_p, loaded.env) == (["no"], 0.001, {"A": "1"})
    assert loaded.workdir == tmp_path


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("promt: x", "Unknown key 'promt'. Did you mean 'prompt'?"),
        ("sampling: {temprature: 1}", "Unknown key 'sampling.temprature'. Did you mean 'temperature'?"),
        ("max_tokens: 5", "Did you mean 'sampling.max_tokens'?"),
        ("sampling: {n: 0}", "sampling.n: it should be greater than 0, not 0."),
        ("sampling: 3", "sampling: it should hold keys and values"),
        ("prompt: {{ q }}", "line 4: text that starts with {{ needs quotes"),
        ("model: again", "line 4: the key 'model' appears twice. Keep one"),
        ("engine: vlm", "there is no engine 'vlm'. Did you mean 'vllm'?"),
        ("engine: openai", "needs engine.url"),
        ("engine: {name: openai, url: 'http://me:secret@host/v1'}", "export OPENAI_API_KEY"),
        ("env: {OPENAI_API_KEY: secret}", "cannot hold OPENAI_API_KEY"),
        ("engine: {args: {tensor_parallel_size: 2}}", "use the key 'engine.tp'"),
        ("slurm: {time: 4y}", "'4y' is not a time limit"),
        ("slurm: {nodes: 8-2}", "'8-2' is not a node count"),
        ('slurm: {account: "a\\n#SBATCH --x"}', "slurm.account"),
    ],
)
def test_a_wrong_job_names_cause_and_fix(tmp_path, text, message):
    with pytest.raises(JobError) as caught:
        load(tmp_path, BASE + text)
    assert message in str(caught.value) and "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("1:30", 2), ("02:00:00", 120), ("1-2", 1560), ("1-0:30", 1470), ("2-00:00:01", 2881)],
)
def test_time_limits_are_read_as_slurm_does(time, minutes):
    assert SlurmSettings(time=time).minutes == minutes


def test_flags_beat_the_file_and_their_paths_start_where_they_were_typed(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.yaml").write_text(BASE + "sampling: {temperature: 1, top_p: 0.5}\nengine: vllm")
    monkeypatch.chdir(tmp_path)
    assignments = ["engine.args.max_model_len=99", "prompt={{ q }}", "sampling.top_p=null"]
    loaded = JobFlags(temperature=0, tp=2, output="here", set=assignments).job(tmp_path / "jobs/job.yaml")
    assert (loaded.sampling.temperature, loaded.sampling.top_p, loaded.prompt) == (0, None, "{{ q }}")
    assert (loaded.engine.name, loaded.engine.tp, loaded.engine.args) == ("vllm", 2, {"max_model_len": 99})
    assert (loaded.output, loaded.workdir) == (str(tmp_path / "here"), tmp_path / "jobs")


@pytest.mark.parametrize(
    ("settings", "gpus", "cpus"),
    [
        ({}, 1, 4),
        ({"engine": {"tp": 2, "pp": 2}}, 4, 16),
        ({"engine": {"tp": 8, "pp": 2, "nodes": 2}}, 8, 32),
        ({"engine": {"dp": 8}, "slurm": {"nodes": 2}}, 4, 16),
        ({"engine": {"name": "openai", "url": "http://host/v1"}}, 0, 4),
        ({"slurm": {"gpus_per_node": 8, "cpus_per_node": 1}}, 8, 1),
    ],
)
def test_what_submit_asks_for(settings, gpus, cpus):
    assert (requested_gpus(job(**settings)), requested_cpus(job(**settings))) == (gpus, cpus)


@pytest.mark.parametrize(
    ("engine", "nodes", "gpus", "replicas"),
    [({"tp": 2}, 2, 8, [4, 4]), ({"tp": 2, "pp": 2}, 1, 8, [2]), ({"dp": 5}, 2, 8, [3, 2]), ({"tp": 3}, 2, 0, [1, 1])],
)
def test_replicas_on_each_node(engine, nodes, gpus, replicas):
    layout = fit_layout(EngineSettings(**engine), nodes, gpus)
    assert [layout.replicas_on(rank) for rank in range(nodes)] == replicas


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"tp": 3}, r"tp 3 x pp 1 does not fit .* tp 1 \(dp 4\), tp 2 \(dp 2\)"),
        ({"dp": 5}, "dp 5 does not fit"),
        ({"tp": 4, "pp": 2}, r"takes 2 GPU\(s\) of each of 4 nodes.* ask for more nodes"),
        ({"tp": 4, "nodes": 3}, "does not divide tp x pp = 4"),
        ({"tp": 8, "nodes": 2}, "ask for more GPUs"),
        ({"dp": 1}, "leave some of the 2 nodes idle"),
        ({"name": "transformers", "tp": 2}, "cannot split a model"),
    ],
)
def test_a_layout_that_cannot_fit(engine, message):
    with pytest.raises(JobError, match=message):
        fit_layout(EngineSettings(**engine), 2, 2)


@pytest.mark.parametrize(
    ("engine", "nodes", "gpus", "expected"),
    [
        ({"tp": 8, "pp": 2}, 4, 8, (2, 2, 8)),
        ({"tp": 4, "pp": 3}, 5, 8, (2, 2, 6)),
        ({"tp": 8, "nodes": 2}, 2, 8, (1, 2, 4)),
        ({"tp": 3, "nodes": 3}, 3, 0, (1, 3, 0)),
    ],
)
def test_a_replica_that_spans_nodes(engine, nodes, gpus, expected):
    layout = fit_layout(EngineSettings(**engine), nodes, gpus)
    assert (layout.replicas, layout.nodes_per_rank, layout.gpus_per_replica) == expected
    assert layout.ranks == layout.replicas and layout.replicas_on(0) == 1


def test_seeds_differ_by_job_row_and_sample_and_never_change():
    assert len({sample_seed(job, row, number) for job in range(3) for row in range(300) for number in range(3)}) == 2700
    assert sample_seed(0, 0, 0) == 759540517790923586


def test_null_also_unsets_a_key_that_takes_text(tmp_path):
    (tmp_path / "job.yaml").write_text(BASE + "system: Be brief.\nenv: {A: b}\n")
    changed = JobFlags(set=["system=null", "env.A=null", "prompt=no"]).job(tmp_path / "job.yaml")
    assert (changed.system, changed.env, changed.prompt) == (None, {}, "no")


@pytest.mark.parametrize(
    "value", ["&a [*a]", "[&a0 [x], " + ", ".join(f"&a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "]"]
)
def test_aliases_without_end_are_refused(tmp_path, value):
    with pytest.raises(JobError, match=r"aliases .* may stand for 100,000 values"):
        load(tmp_path, f"{BASE}engine: {{args: {{a: {value}}}}}")
    assert load(tmp_path, f"{BASE}engine: {{args: {{a: &a [1], b: *a}}}}").engine.args == {"a": [1], "b": [1]}


@pytest.mark.parametrize(
    ("typed", "sent"),
    [("2h", "02:00:00"), ("1.5 hours", "01:30:00"), ("1d12h", "36:00:00"), ("90min", "01:30:00"), ("1-12", "1-12")],
)
def test_a_time_limit_may_have_units(typed, sent):
    assert hpcbatch.Job(input="a", output="b", model="c", slurm={"time": typed}).slurm.time == sent


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("model:\u00a0m\ninput: a", 2),
        ("model: m\ninput:\u00a0a", 3),
        ("model: m\nsampling:\n\u00a0\u00a0n: 2", 4),
        ("model\u00a0: m", 2),
        ("model: a/b\u00a0", 2),
        ("input:\n  -\u00a0a\n  - b", 3),
    ],
)
def test_a_no_break_space_is_named(tmp_path, text, line):
    (path := tmp_path / "job.yaml").write_text(f"output: out\n{text}\n")
    with pytest.raises(hpcbatch.JobError, match=f"line {line}, has a no-break space"):
        hpcbatch.load_job(path)
    path.write_text("{input: a, output: b, model: c, prompt: 'Quoi\u00a0? {{ q }}'}")
    assert hpcbatch.load_job(path).prompt == "Quoi\u00a0? {{ q }}"
