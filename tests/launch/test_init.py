"""The first job file."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ECHO, picture

SINFO = """echo 'cpu*|infinite|90|128|(null)|up|idle
short|2:00:00|20|12|gpu:h100:4(S:0-1)|up|mixed|512000|h[01-20]
short|2:00:00|2|12|gpu:a100:2|up|idle
old|1-00:00:00|3|32|gpu:2|up|idle|256000|o[1-3],p1'"""


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.jsonl": '{"id": "x", "Question": "Why?", "notes": "a long remark"}\n'}, "Why?"),
        (
            {"data/a.csv": "n,my: title,the body\n1,a,b c d e\n", "data/b.csv": "n,my: title,the body\n2,x,y\n"},
            "b c d e",
        ),
        ({"a.json": json.dumps([{"messages": [{"role": "user", "content": "Hi"}], "error": 1}])}, "Hi"),
        ({"data/a.txt": "A line\n", "requirements.txt": "torch\n"}, "A line"),
        ({"data/a.parquet": pa.table({"n": [1], "tag": ["a"], "2 words": ["some text"]})}, "some text"),
        ({"data/a.png": picture("red"), "data/b.png": picture("blue")}, "[red] Describe this image."),
    ],
)
def test_the_file_that_init_writes_runs_as_it_is(project, cli, files, expected):
    (project.path / "data").mkdir()
    for name, content in files.items():
        if isinstance(content, pa.Table):
            pq.write_table(content, name)
        else:
            (project.path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert "then: hpcbatch submit" in cli("init", "--engine", ECHO)
    [first, *_] = project.exported(project.run_without_ray().path)
    assert first[f"{project.job.output_prefix}generated_text"] == expected


def test_the_resources_come_from_sinfo_unless_the_profile_or_a_flag_has_them(project, cli):
    (project.path / "rows.jsonl").write_text('{"text": "a"}\n')
    project.program_stub("sinfo", SINFO)
    assert "# there are: short, old" in cli("init")
    job = project.job
    assert (job.input, job.engine.tp) == (["rows.jsonl"], "auto")
    assert job.slurm.model_dump(exclude_unset=True) == {
        "nodes": 1,
        "partition": "short",
        "gpus_per_node": 4,
        "gpu_type": "h100",
        "time": "02:00:00",
        "cpus_per_node": 12,
        "mem": "450G",
    }
    assert "hpcbatch.yaml exists" in cli("init", code=2)

    project.write_site(slurm={"partition": "old", "account": "lab"})
    flags = [
        "--input",
        "rows.jsonl",
        "--nodes",
        3,
        "--prompt",
        "Say: {{ text }}",
        "--set",
        "env.A=b: c",
        "--model",
        "a/b",
    ]
    project.program_stub("scontrol", "[[ $3 == o1 ]] && echo 'CPUAlloc=0 CPUEfctv=30 CPUTot=32'")
    assert "account" not in cli("init", "--force", *flags, "--gpus-per-node", 1)
    job = project.job
    assert job.slurm.model_dump(exclude_unset=True) == {
        "nodes": 3,
        "gpus_per_node": 1,
        "time": "04:00:00",
        "cpus_per_gpu": 15,
        "mem": "112G",
    }
    assert (job.input, job.model, job.prompt, job.env) == (["rows.jsonl"], "a/b", "Say: {{ text }}", {"A": "b: c"})


def test_an_embedding_job_gets_no_max_tokens(project, cli):
    (project.path / "rows.jsonl").write_text('{"text": "a"}\n')
    cli("init", "--engine", ECHO, "--set", "task=embed")
    assert project.exported(project.run_without_ray().path)[0]["embedding"]


def test_without_data(project, cli):
    assert "hpcbatch init --input FILES" in cli("init", code=2)
    (project.path / "rows.jsonl").write_text("\n")
    assert "has no rows that can be read" in cli("init", code=2)
    assert not (project.path / "hpcbatch.yaml").exists()


@pytest.mark.parametrize(
    ("task", "key", "value"), [("score", "document", "{{ passage }}"), ("loglikelihood", "choices", "endings")]
)
def test_init_fills_in_what_a_task_needs(project, cli, task, key, value):
    (project.path / "rows.jsonl").write_text('{"query": "Why?", "passage": "Because of this.", "endings": ["a", "b"]}')
    cli("init", "--set", f"task={task}")
    job = project.job
    assert (getattr(job, key), job.task, job.prompt, job.sampling.max_tokens) == (value, task, "{{ query }}", None)
