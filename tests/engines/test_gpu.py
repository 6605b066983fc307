"""What only a real GPU can show: compiled kernels in bfloat16, a node without a compiler, and CUDA's own errors."""

import os
import re
import signal
from pathlib import Path

import pytest
from support import MODEL, PART_OF_THE_GPU, wait_until
from test_simulated_gpu import changed_model

import hpcbatch

pytestmark = [pytest.mark.gpu, pytest.mark.model, pytest.mark.ray]
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
LONG_ROWS, LONG_TOKENS = 48, 2000


def logprob_errors(reference, row):
    """How far each token's logprob is from that of one plain forward pass over the row's prompt and answer."""
    import torch

    prompt, answer = row["input_token_ids"], row["generated_token_ids"]
    with torch.no_grad():
        scores = reference(torch.tensor([prompt + answer]).cuda()).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    reported = torch.tensor([entry["logprob"] for entry in row["logprobs"]])
    return (scores[range(len(answer)), answer].cpu() - reported).abs()


@pytest.mark.parametrize("stop", ["notice", "engine crash"])
def test_sampled_answers_continue_after_a_stop(project, model, vllm, stop):
    from transformers import AutoModelForCausalLM

    sampling = {"temperature": 1, "max_tokens": LONG_TOKENS, "ignore_eos": True, "logprobs": 0}
    engine = {"name": "vllm", "max_in_flight": 24, "args": PART_OF_THE_GPU}
    rows = [{"q": f"Tell a story about {n} ships."} for n in range(LONG_ROWS)]
    project.write(rows, model=MODEL, engine=engine, sampling=sampling, return_token_ids=True)
    job = project.start("run")
    wait_until(lambda: job.poll() is not None or project.progress().saved_tokens > LONG_TOKENS, "saved tokens", 400)
    assert job.poll() is None, project.logs()
    run = hpcbatch.Run(project.out)
    if stop == "notice":
        job.send_signal(signal.SIGTERM)
        job.communicate()
        assert run.status().generated_tokens > run.status().rows_done * LONG_TOKENS, "some answers are unfinished"
        job = project.start("run")
    else:
        project.processes("EngineCore")[0].kill()
    project.finish(job)
    project.assert_nothing_is_left()

    found, reference = project.exported(), AutoModelForCausalLM.from_pretrained(model, dtype="float32").cuda()
    assert [row["num_generated_tokens"] for row in found] == [LONG_TOKENS] * LONG_ROWS and run.verify().ok
    assert len(list(project.out.glob("logs/*/*-replica-*.log"))) == 2
    errors = [logprob_errors(reference, row) for row in found]
    mean, worst = max(float(each.mean()) for each in errors), max(float(each.max()) for each in errors)
    print(f"logprob errors: at most {mean:.3f} on average in a row, and {worst:.3f} for a token")
    assert mean < 0.1 and worst < 2.5


def assert_knows_the_capitals(project, engine):
    prompt, sampling = "What is the capital of {{ country }}?", {"temperature": 0, "max_tokens": 12}
    rows = [{"country": name} for name in CAPITALS] * 20
    project.write(rows, model=MODEL, prompt=prompt, engine=engine, sampling=sampling)
    project.cli("run")
    assert [CAPITALS[row["country"]] in row["generated_text"] for row in project.exported()] == [True] * len(rows)


def test_vllm_on_a_node_without_a_compiler(project, vllm):
    (project.path / "bin").mkdir()
    programs = {path.name: path for folder in os.get_exec_path()[::-1] for path in Path(folder).glob("*")}
    for name, path in programs.items():
        if not re.search(r"gcc|clang|nvcc|[cg]\+\+|^(cc|ld|as)$", name):
            (project.path / "bin" / name).symlink_to(path)
    project.env = {name: value for name, value in project.env.items() if name not in ("CC", "CXX")}
    project.env |= {"PATH": str(project.path / "bin"), "CUDA_HOME": str(project.path / "none")}
    assert_knows_the_capitals(project, {"name": "vllm", "args": PART_OF_THE_GPU})


def test_the_transformers_engine(project, model):
    assert_knows_the_capitals(project, "transformers")


@pytest.mark.parametrize("kind", ["gpu_in_use", "gpu_out_of_memory"])
def test_a_lack_of_gpu_memory_is_diagnosed(project, model, vllm, kind):
    import torch

    held = torch.empty(3 << 30, dtype=torch.uint8, device="cuda")
    is_too_large = kind == "gpu_out_of_memory"
    args = {"load_format": "dummy"} | (PART_OF_THE_GPU if is_too_large else {"gpu_memory_utilization": 0.99})
    folder = changed_model(project, model, {"intermediate_size": 1 << 28} if is_too_large else {})
    project.write([{"q": "Hi"}], model=folder, engine={"name": "vllm", "args": args})
    print(project.cli("run", code=1))
    del held
    assert [each["kind"] for each in project.status()["diagnoses"]] == [kind], project.logs()
    project.assert_nothing_is_left()
