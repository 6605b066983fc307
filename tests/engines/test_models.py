"""Finding a model, and the transformers engine on a real one."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest
from support import MODEL, ROOT, write_model

from hpcbatch import Job, JobError
from hpcbatch.engines import EngineConfig, Request
from hpcbatch.engines.models.chat_template import TemplateRenderer
from hpcbatch.engines.models.resolve import resolve_model
from hpcbatch.engines.models.tokenizer import Encoder
from hpcbatch.engines.models.tokenizer_files import load_tokenizer
from hpcbatch.engines.transformers.engine import TransformersEngine
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.work import Model


def job_for(folder, **files):
    return Job(input="-", output="-", model=write_model(folder, **files))


def test_a_model_folder_is_known_by_its_content(tmp_path):
    defaults = {"generation_config.json": '{"temperature": 0.6, "top_p": 0.9, "max_new_tokens": 5}'}
    first = resolve_model(job_for(tmp_path / "a", **defaults))
    assert first.sampling_defaults == {"temperature": 0.6, "top_p": 0.9}
    assert resolve_model(job_for(tmp_path / "moved")).fingerprint == first.fingerprint
    assert resolve_model(job_for(tmp_path / "b", **{"model.safetensors": "trained"})).fingerprint != first.fingerprint
    assert resolve_model(job_for(tmp_path / "c", **{"chat_template.jinja": "y"})).chat_template != first.chat_template
    with pytest.raises(JobError, match="has no chat template"):
        resolve_model(job_for(tmp_path / "d", **{"tokenizer_config.json": "{}"}))
    with pytest.raises(JobError, match="no model folder"):
        resolve_model(Job(input="-", output="-", model=tmp_path / "nothing"))


def test_a_cached_model_needs_no_network_and_a_resume_keeps_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--lab--model"
    for name in ("snapshots", "refs"):
        (repository / name).mkdir(parents=True)
    old, new = "a" * 40, "b" * 40
    for revision in (old, new):
        write_model(repository / "snapshots" / revision)
    (repository / "refs/main").write_text(new)
    job = Job(input="-", output="-", model="lab/model", env={"HF_HUB_CACHE": str(tmp_path)})
    assert (resolve_model(job).revision, resolve_model(job, Model("", old)).revision) == (new, old)
    (repository / "snapshots" / new / "model.safetensors").unlink()
    with pytest.raises(JobError, match="Cannot get the model lab/model"):
        resolve_model(job)


@pytest.mark.model
def test_the_transformers_engine_against_plain_generate(model):
    import torch
    from transformers import AutoModelForCausalLM

    tokenizer = load_tokenizer(str(model), {})
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Name the capital of France.", "Tell a long story")]
    prompts = Encoder(TemplateRenderer(tokenizer)).encode([Prompt(chat) for chat in chats])
    assert (
        list(prompts[0].token_ids) == tokenizer.apply_chat_template(chats[0], add_generation_prompt=True)["input_ids"]
    )
    engine = TransformersEngine(EngineConfig(model=str(model)))

    async def answers(asked, **sampling):
        values = {"max_tokens": 12} | sampling
        requests = (Request(sampling=values, seed=seed, token_ids=prompt.token_ids) for seed, prompt in asked)
        return await asyncio.gather(*map(engine.generate, requests))

    async def session():
        await engine.start()
        greedy = await answers(enumerate(prompts), temperature=0, repetition_penalty=1.1)
        assert engine.progress() <= 12, "one batch served all three"
        stopped = await answers([(0, prompts[1])], temperature=0, stop=[" is"])
        free = {"temperature": 1.2, "top_p": 0.99, "top_k": 200, "min_p": 0.001, "presence_penalty": 0.1}
        return (
            greedy,
            stopped,
            await answers(enumerate([prompts[2]] * 3), **free),
            await answers([(2, prompts[2])], **free),
        )

    greedy, [stopped], sampled, [alone] = asyncio.run(session())
    plain = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    for prompt, sample in zip((prompt.token_ids for prompt in prompts), greedy, strict=True):
        output = plain.generate(
            torch.tensor([list(prompt)]), do_sample=False, max_new_tokens=12, repetition_penalty=1.1
        )
        tokens = output[0, len(prompt) :]
        assert (sample.text, sample.num_generated_tokens) == (
            tokenizer.decode(tokens, skip_special_tokens=True),
            len(tokens),
        )
    assert [sample.finish_reason for sample in greedy[1:]] == ["stop", "length"]
    assert (stopped.text, stopped.finish_reason) == ("The capital of France", "stop")
    assert len({sample.text for sample in sampled}) == 3, "equal prompts get different samples"
    assert alone.text == sampled[2].text, "a row's sample does not depend on its batch"
    assert engine.context_length == 8192


@pytest.mark.model
@pytest.mark.ray
@pytest.mark.slow
def test_auto_takes_transformers_without_gpus_and_works_offline(project, model):
    project.env["HF_HUB_OFFLINE"] = "1"
    (project.path / "rows.csv").write_text("prompt\nWhat is the capital of France?\n")
    project.write(input="rows.csv", model=MODEL, prompt=None, engine=None)
    assert "Engine: transformers" in project.cli("run", "--temperature", 0, "--max-tokens", 12)
    assert "Paris" in project.exported()[0]["generated_text"]
    assert project.folder.manifest.work["revision"] == model.name


@pytest.mark.model
@pytest.mark.ray
def test_the_readmes_quickstart(model):
    shutil.rmtree(ROOT / "examples/runs/quickstart", ignore_errors=True)
    result = subprocess.run([sys.executable, "scripts/quickstart.py"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for row in map(json.loads, (ROOT / "examples/questions.jsonl").read_text().splitlines()):
        assert row["expected"] in result.stdout.partition(row["question"])[2].partition("Q: ")[0]
