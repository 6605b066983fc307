"""Settings that vLLM and SGLang would ignore, misread or fail on after the queue."""

import asyncio
import json
import subprocess
from types import SimpleNamespace

import pytest
from support import write_model

from hpcbatch import Job, JobError
from hpcbatch.engines import EngineConfig, Request
from hpcbatch.engines.base import TransientRowError
from hpcbatch.engines.models.resolve import resolve_model
from hpcbatch.engines.sglang import SglangEngine
from hpcbatch.processor import ray_dataset
from hpcbatch.spec.layout import memory_share
from hpcbatch.spec.resources import EngineSettings


def resolved(folder, files, task="chat", engine="vllm", args=(), **settings):
    model = write_model(folder / "model", **{name: json.dumps(content) for name, content in files.items()})
    job = Job(input="-", output="-", model=model, engine={"name": engine, "args": dict(args)}, **settings)
    return resolve_model(job, task=task)


def test_the_models_sampling_defaults_and_what_overrides_them(tmp_path):
    files = {"generation_config.json": {"temperature": 0.6, "presence_penalty": 1.5}}
    assert resolved(tmp_path, files).sampling_defaults == files["generation_config.json"]
    assert resolved(tmp_path, files, args={"generation_config": "vllm"}).sampling_defaults == {}
    cooler = {"override_generation_config": {"temperature": 0.1}}
    assert resolved(tmp_path, files, args=cooler).sampling_defaults == {"temperature": 0.1, "presence_penalty": 1.5}
    with pytest.raises(JobError, match="Put its settings in 'sampling'"):
        resolved(tmp_path, files, args={"override_generation_config": {"max_new_tokens": 5}})


@pytest.mark.parametrize(
    ("more", "labels"),
    [({"is_original_qwen3_reranker": True}, ["LABEL_0"]), ({"method": "no_post_processing"}, ["no", "yes"])],
)
def test_the_outputs_of_a_reranker_that_vllm_converts(tmp_path, more, labels):
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]} | more
    assert resolved(tmp_path, {}, "classify", args={"hf_overrides": overrides}).head.labels == labels


@pytest.mark.parametrize(
    "option", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["lm_head"]}]
)
def test_an_adapter_that_would_fail_at_the_first_request_is_refused(tmp_path, option):
    adapter = write_model(tmp_path / "lora", **{"adapter_config.json": json.dumps(option), "adapter_model.bin": ""})
    with pytest.raises(JobError, match=f"has {next(iter(option))}: .* merge_and_unload"):
        resolved(tmp_path, {}, lora=adapter)
    assert resolved(tmp_path, {}, engine="transformers", lora=adapter).lora


ARGUMENTS = """
import dataclasses, sys
from hpcbatch.engines import EngineConfig
from hpcbatch.engines.vllm.arguments import engine_args

mappings = {"structured_outputs_config": {"backend": "xgrammar"}, "reasoning_config": {}}
args = engine_args(EngineConfig(model=sys.argv[1], lora=sys.argv[2], reasoning_parser="olmo3", args=mappings))
print(args.structured_outputs_config.backend, dataclasses.is_dataclass(args.reasoning_config))
print(getattr(args, "enable_lora_embedding_modules", True))
"""


@pytest.mark.model
def test_vllm_gets_objects_for_its_configs_and_loads_an_adapters_embeddings(vllm_python, model, tmp_path):
    files = {"adapter_config.json": "{}", "adapter_model.safetensors": "lm_head.lora_A.weight"}
    command = [vllm_python, "-c", ARGUMENTS, model, write_model(tmp_path / "lora", **files)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.splitlines()[-2:] == ["xgrammar True", "True"], result.stderr


def test_sglang_sorts_the_vocabulary_only_for_a_seed_that_was_asked_for():
    engine = SglangEngine(EngineConfig(model="m"))
    engine._takes_seeds = True

    def is_seeded(is_seed_chosen, **sampling):
        request = Request(sampling={"max_tokens": 5, **sampling}, seed=7, is_seed_chosen=is_seed_chosen)
        return "sampling_seed" in engine._sampling_params(request, 0)

    assert is_seeded(False, temperature=1) and is_seeded(True, top_p=0.9)
    assert not (is_seeded(False, top_p=0.9) or is_seeded(False, top_k=20))


@pytest.mark.model
def test_a_request_that_sglang_aborts_is_tried_again_on_the_same_engine():
    from fastapi import HTTPException

    async def aborted():
        raise HTTPException(503, "the queue is full")

    with pytest.raises(TransientRowError, match="the queue is full"):
        asyncio.run(SglangEngine(EngineConfig(model="m"))._served(aborted()))


@pytest.mark.parametrize("key", ["gpu_memory_utilization", "mem_fraction_static"])
def test_models_that_share_a_gpu_get_their_parts_of_it_and_leave_room_for_cuda(key):
    first, second = (EngineSettings(args={key: share}) for share in (0.6, 0.4))
    taken = memory_share(first, {"second": second}, [])[key]
    then = memory_share(second, {"first": first}, ["first"])[key] * (1 - taken if key == "mem_fraction_static" else 1)
    assert (taken, then) == pytest.approx((0.54, 0.36), abs=1e-3) and memory_share(first, {}, []) == {}


def test_a_ray_cluster_that_is_scaled_to_zero_is_asked_for_gpus(monkeypatch):
    groups = [SimpleNamespace(resources={"GPU": 4}, max_count=2), SimpleNamespace(resources={}, max_count=-1)]
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 2}}])
    config = SimpleNamespace(node_group_configs=groups)
    monkeypatch.setattr("ray._private.state.state.get_cluster_config", lambda: config)
    assert ray_dataset.demand_of(Job(input="-", output="-", model="m", engine={"tp": 2})) == (1, 2)
