"""What `check` shows, and each thing that it catches."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
from support import MODEL, questions, serving, snapshot, write_model

from hpcbatch.engines.models.shape import read_shape
from hpcbatch.inputs.planning.sample import RowSample
from hpcbatch.slurm.partitions import memory_by_name

GB = 1 << 30
# The shape of a 70B Llama.
LARGE = {"num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 80, "hidden_size": 8192}
LARGE |= {"intermediate_size": 28672, "max_position_embeddings": 131072, "dtype": "bfloat16"}
TOKENS = "fake_engine:TokenEcho"


@pytest.fixture
def large(project, monkeypatch):
    """Its weights are a sparse file, and its tokenizer is not tried."""
    monkeypatch.setattr("hpcbatch.launch.checks.rows.sample_rows", lambda *_, **__: RowSample())
    folder = write_model(project.path / "model", **{"config.json": json.dumps(LARGE)})
    os.truncate(folder / "model.safetensors", 131 * GB)
    project.write(questions(400), model="model", engine=TOKENS, slurm={"gpu_memory": 80, "gpus_per_node": 8})
    return folder


def found(cli, *arguments):
    return json.loads(cli("check", "--json", *arguments))


@pytest.mark.model
def test_what_it_shows_is_what_the_nodes_will_do(project, cli, model):
    rows = [{"q": "word " * count} for count in range(1, 100)] + [{}]
    engine = {"name": TOKENS, "args": {"max_model_len": 100}}
    project.write(rows, model=MODEL, engine=engine, system="Be brief.", sampling={"top_p": 0.5}, max_error_rate=1)
    before = snapshot(project.path)
    shown, text = found(cli, "--nodes", 2, "--gpus-per-node", 6, "--tp", 3), cli("check")
    assert {path: data for path, data in snapshot(project.path).items() if "__pycache__" not in path} == before

    results = project.exported(project.run_without_ray().path)
    too_long = sum(bool(row["error"]) and row["error"]["kind"] == "too_long" for row in results)
    assert (
        shown["first_prompt"] == results[0]["generated_text"]
        and "<|im_start|>system\nBe brief." in shown["first_prompt"]
    )
    shortest = results[0]["num_input_tokens"]
    assert shown["prompt_tokens"] == {
        "min": shortest,
        "p50": shortest + 49,
        "p90": shortest + 88,
        "p99": shortest + 97,
        "max": shortest + 98,
    }
    assert (shown["rows"], shown["overflow_share"], shown["revision"]) == (100, too_long / 100, model.name)
    assert shown["sampling"].items() >= {"top_p": 0.5, "n": 1, "seed": 0}.items()
    assert [shown[key] for key in ("nodes", "replicas", "tp", "pp", "shards_per_rank")] == [2, 4, 3, 1, 1]
    for part in (
        "100 rows in 2 shards",
        f"{too_long}.0% exceed the context of 100",
        "  | Q: word <|im_end|>",
        f"{too_long} of 100 sampled prompts are too long for the context of 100 tokens",
        "1 of 100 sampled rows will be error rows, as in: rows.jsonl, line 100",
    ):
        assert part in text


@pytest.mark.model
def test_it_fetches_no_weights_unasked_and_no_process_loads_torch(project):
    project.write(questions(3), model=MODEL, engine="transformers", slurm={"gpu_memory": 0.1})
    (project.path / "poison").mkdir()
    (project.path / "poison/torch.py").write_text(f"open({str(project.path / 'imported')!r}, 'w')")
    project.env |= {"HF_HUB_CACHE": str(project.path / "cache"), "PYTHONPATH": str(project.path / "poison")}
    project.env["PATH"] = "/nowhere"
    assert "each GPU needs 0.3 GB for weights" in project.cli("check", code=2)
    assert "<|im_start|>assistant" in project.cli("check", "--set", "slurm.gpu_memory=80")
    assert not list(project.path.glob("cache/**/*.safetensors"))
    project.cli("check", "--set", "slurm.gpu_memory=80", "--fetch")
    assert list(project.path.glob("cache/**/*.safetensors")) and not (project.path / "imported").exists()


def test_an_engine_without_a_tokenizer_gets_its_messages_shown(project, cli):
    project.write(questions(5000), system="Be brief.")
    shown = found(cli)
    assert (shown["rows"], shown["first_prompt"]) == (5000, "system: Be brief.\nuser: Q: question 0")
    assert (shown["prompt_tokens"], shown["overflow_share"]) == ({}, None) and 500 < shown["rows_sampled"] <= 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tp", 3], "tp 3 does not divide the model's 64 attention heads. Choose one of: 1, 2, 4, 8, 16"),
        (["--tp", 1], "each GPU needs 131.0 GB for weights, and 40.0 GB of KV cache for one context of 131,072 tokens"),
        (["--tp", 1], "The engine may use 73.6 of its 80 GB. Use --tp 4."),
        (["--tp", 2], "Use --tp 4, or --set engine.args.max_model_len=25600."),
        (["--tp", 4, "--set", "slurm.gpu_memory=", "--set", "slurm.gpu_type=a100_40gb"], "of its 40 GB. Use --tp 8"),
        (["--set", "slurm.gpu_memory=1"], "at tp 8 x pp 1, each GPU needs 16.4 GB for weights"),
        (["--gpus-per-node", 2], "Use --tp 4, or --set engine.args.max_model_len=25600."),
        (["--tp", 8, "--pp", 2], "a replica takes 8 GPU(s) of each of 2 nodes"),
        (["--tp", 8, "--pp", 2, "--nodes", 3], "A replica takes 2 nodes, so 1 of 3 would be idle. Ask for 2 or 4."),
        (["--engine=vllm", "--tp", 8, "--set=engine.args.max_model_len=200k"], "the model's context only 131,072"),
        (["--tp", "many"], "write a number such as 2, or auto"),
    ],
)
def test_a_model_that_does_not_suit_its_gpus(cli, large, arguments, message):
    assert message in cli("check", *arguments, code=2)


def test_tp_must_suit_the_key_value_heads_too(cli, large):
    (large / "config.json").write_text(
        json.dumps({"text_config": {"num_attention_heads": 12, "num_key_value_heads": 4}})
    )
    assert "tp 6 does not divide the model's 4 key-value heads" in cli("check", "--tp", 6, code=2)


@pytest.mark.parametrize(
    ("settings", "tp"),
    [
        ([], 4),
        (["slurm.gpu_memory=141GB"], 2),
        (["slurm.gpu_memory=24", "slurm.nodes=2"], 8),
        (["slurm.gpu_memory=20", "slurm.nodes=2"], 16),
        (["engine.pp=2"], 2),
        (["engine.args.quantization=fp8"], 2),
        (["slurm.gpus_per_node=0"], 1),
        (["slurm.gpu_memory="], 1),
        (["slurm.gpus_per_node="], 4),
        (["slurm.gpus_per_node=2", "slurm.nodes=2"], 4),
    ],
)
def test_tp_auto_takes_the_smallest_that_leaves_half(cli, large, settings, tp):
    assert found(cli, *(f"--set={each}" for each in settings))["tp"] == tp


@pytest.mark.parametrize(
    ("settings", "tp"),
    [
        ([], 2),
        (["slurm.gpus_per_node=1"], 1),
        (["slurm.gpus_per_node=1", "slurm.nodes=4"], 1),
        (["slurm.gpus_per_node=3"], 1),
        (["engine.dp=8"], 1),
        (["engine.dp=1"], 2),
        (["slurm.gpus_per_node=", "slurm.max_gpus=1"], 1),
        (["slurm.gpus_per_node=", "slurm.max_gpus=4"], 2),
        (["slurm.gpus_per_node=", "slurm.partition=single"], 1),
        (["slurm.gpus_per_node=", "slurm.partition=unlisted"], 1),
        (["slurm.gpu_type=a100_3g.20gb"], 1),
        ([f"engine.name={TOKENS}"], 1),
        (["engine.args.hf_overrides.quantization_config.quant_method=bitsandbytes"], 1),
    ],
)
def test_a_model_that_barely_fits_gets_a_second_gpu_only_where_the_job_has_one(project, cli, large, settings, tp):
    project.program_stub("sinfo", "echo 'gpu*|1:00:00|4|64|gpu:8|up|idle'; echo 'single|1:00:00|4|64|gpu:1|up|idle'")
    settings = ["slurm.gpu_memory=192", "engine.name=vllm", *settings]
    assert found(cli, *(f"--set={each}" for each in settings))["tp"] == tp


def test_the_gpu_is_read_from_sinfo_and_else_is_a_note(project, cli, large, monkeypatch):
    unstated = ["--tp", 1, "--set", "slurm.gpu_memory="]
    assert "Note: Whether the model fits the GPUs was not checked" in cli("check", *unstated)
    project.program_stub("sinfo", "echo 'gpu*|1:00:00|4|64|gpu:nvidia_h200:8(S:0-1)|up|idle'")
    assert "of its 141 GB. Use --tp 2" in cli("check", *unstated, code=2)
    assert "its weights' size is not known" in cli("check", *unstated, "--set", "engine.args.quantization=mxfp8")
    monkeypatch.setenv("SBATCH_PARTITION", "other")
    assert "slurm.gpu_memory is not known" in cli("check", *unstated)


def test_an_argument_that_vllm_lacks(cli, large):
    said = cli("check", "--engine", "vllm", "--set", "engine.args.max_model_length=9", code=2)
    assert "vLLM has no argument 'max_model_length' (engine.args). Did you mean 'max_model_len'?" in said


@pytest.mark.parametrize(
    ("name", "memory"),
    [("h100", 80), ("NVIDIA_H100_NVL", None), ("a100", None), ("a100-80gb", 80), ("a100_3g.20gb", 20), ("mi250", 64)],
)
def test_a_gpus_memory_by_its_name(name, memory):
    assert memory_by_name(name) == memory


@pytest.mark.parametrize(
    ("config", "args", "gigabytes"),
    [
        ({}, {"max_model_len": "32K"}, 10 / 8),
        ({}, {"kv_cache_dtype": "fp8"}, 20 / 8),
        ({}, {"max_model_len": -1}, 0),
        ({"kv_lora_rank": 448, "qk_rope_head_dim": 64}, {}, 10),
        ({"sliding_window": 4096}, {}, 40 / 32 / 8),
        ({"sliding_window": 4096, "use_sliding_window": False}, {}, 40 / 8),
        ({"layer_types": ["linear_attention", "full_attention"] * 40}, {}, 20 / 8),
    ],
)
def test_the_kv_cache_of_other_kinds_of_attention(tmp_path, config, args, gigabytes):
    write_model(tmp_path, **{"config.json": json.dumps(LARGE | config)})
    assert read_shape(tmp_path, args, None).cache_per_gpu(16, 1) == gigabytes * GB


def test_missing_parts_of_a_model_folder(cli, large):
    (large / "tokenizer_config.json").write_text("{}")
    assert "has no chat template. Use its instruct or chat version" in cli("check", "--tp", 4, code=2)
    (large / "model.safetensors").rename(large / "part-1.safetensors")
    (large / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part-1.safetensors", "b": "part-2"}}')
    assert "lacks part-2, which its index names" in cli("check", code=2)
    (large / "part-1.safetensors").unlink()
    assert "holds no weights" in cli("check", code=2)
    assert "There is no model folder at" in cli("check", "--model", "./gone", code=2)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepo", "it is gated. Accept its terms on the Hub"),
        ("RepoNotFound", "the Hub has no model of that name"),
        ("RevisionNotFound", "it has no revision 'v9'"),
    ],
)
@pytest.mark.lengthy
def test_a_model_that_the_hub_withholds(project, error, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403 if error == "GatedRepo" else 404)
            self.send_header("X-Error-Code", error)
            self.send_header("Content-Length", "0")
            self.end_headers()

    project.write(questions(3), model="lab/model", revision="v9", engine=TOKENS)
    with serving(Hub) as url:
        project.env |= {"HF_ENDPOINT": url, "HF_HOME": str(project.path / "cache"), "PATH": "/nowhere"}
        assert f"Cannot get the model lab/model: {message}" in project.cli("check", code=2)


def test_here_it_checks_the_job_for_run(project, cli):
    write_model(project.path / "model")
    project.write(questions(3), model="model", engine=None, slurm={"nodes": 4})
    project.program_stub("sbatch", "exit 1")
    check = found(cli, "--here")
    assert (check["engine"], check["nodes"], check["request"]) == ("transformers", 1, "")
    assert "Only `submit` reads slurm.nodes" in str(check["notes"]) and "Slurm" not in str(check["notes"])


def test_a_missing_engine_is_refused_unless_the_nodes_may_have_it(project, cli, large, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    flags = ["--engine", "vllm", "--tp", 4]
    assert "needs the package vllm, which is not installed" in cli("check", *flags, code=2)
    assert "Note: The nodes' packages cannot be seen from here" in cli(
        "check", *flags, "--set", "node.setup=module load vllm"
    )
    assert "node.python: there is no /gone/python" in cli("check", *flags, "--set", "node.python=/gone/python", code=2)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    assert "does not have hpcbatch" in cli("check", *flags, "--set", "node.python=bare/bin/python", code=2)
    assert "container.image: there is no gone.sif" in cli("check", *flags, "--set", "container.image=gone.sif", code=2)
    assert "Each node will pull docker://lab/vllm" in cli("check", *flags, "--set", "container.image=docker://lab/vllm")


def test_an_engine_that_cannot_span_nodes(project, cli):
    (project.path / "plain.py").write_text("from hpcbatch.engines import Engine")
    project.write(questions(3), engine={"name": "plain:Engine", "tp": 2})
    assert "cannot do 'nodes'" in cli("check", "--nodes", 2, "--gpus-per-node", 1, code=2)


def test_the_output_folder(project, cli, monkeypatch):
    project.write(questions(3))
    assert "You cannot write to" in cli("check", "--output", "rows.jsonl/out", code=2)
    for kind, is_noted in [("ext4", True), ("lustre", False)]:
        monkeypatch.setattr("hpcbatch.host.disk.file_system", lambda path, kind=kind: kind)
        assert ("which is usually one machine's own disk" in cli("check")) == is_noted


def test_several_problems_are_told_at_once(cli, large):
    said = cli("check", "--tp", 3, "--output", "rows.jsonl/out", code=2)
    assert "does not divide" in said and "You cannot write to" in said


@pytest.mark.parametrize(
    ("answer", "nodes", "code", "message"),
    [
        ("Invalid account or account/partition combination specified", "idle", 2, "Set slurm.account"),
        ("error: use --gres, not --gpus-per-node", "idle", 2, "see slurm.gpu_request"),
        ("Requested time limit is invalid (missing or exceeds some limit)", "idle", 2, "Set slurm.time within"),
        ("QOSMaxWallDurationPerJobLimit: Job violates accounting/QOS policy", "idle", 2, "Set slurm.time within"),
        ("AssocGrpGRES: Job violates accounting/QOS policy", "idle", 2, "over a limit of your account or QOS"),
        ("Requested node configuration is not available", "idle\ngpu*|infinite|1|64|gpu:8|up|down", 2, "No such nodes"),
        ("Requested node configuration is not available", "idle", 2, "No such nodes exist"),
        ("Requested node configuration is not available", "drained", 0, "Note: Slurm could not tell"),
        ("Unable to contact slurm controller (connect failure)", "idle", 0, "Note: Slurm could not tell"),
    ],
)
def test_what_sbatch_says_to_a_test(project, cli, answer, nodes, code, message):
    project.write(questions(3))
    project.program_stub("sbatch", f'[[ $* == --test-only ]] && echo "{answer}" >&2; exit 1')
    project.program_stub("sinfo", f"echo 'gpu*|infinite|4|64|gpu:8|up|{nodes}'")
    said = cli("check", code=code)
    assert answer in said and message in said


def test_notes_on_waste_and_on_what_it_cannot_see(project, cli):
    (project.path / "hooks.py").write_text("def clean(row):\n    return row\n")
    project.write(questions(4), preprocess="hooks.py:clean")
    said = cli("check", "--tp", 3, "--gpus-per-node", 8)
    for note in ("2 of each node's 8 GPUs will be idle", "Only 1 of the 2 replicas"):
        assert note in said
    write_model(project.path / "model")
    project.write(model="model", engine=TOKENS)
    assert "Tokens were not counted, as the tokenizer does not load here" in cli("check")


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LARGE | changes))


@pytest.mark.parametrize(
    ("setting", "code", "message"),
    [
        ("slurm.mem=64", 2, "Without a unit Slurm reads MB, so you may mean 64G."),
        ("slurm.mem=16G", 2, "need at least 17.8. Set slurm.mem to 77G or more."),
        ("slurm.mem_per_gpu=2G", 2, "gives each node 16 GB"),
        ("slurm.mem_per_cpu=100", 2, "Set slurm.mem_per_cpu to 3G or more"),
        ("slurm.sbatch_args=--mem=1G", 2, "slurm.mem 1G gives each node 1 GB"),
        ("slurm.mem=32G", 0, "may be too little to load the model"),
    ],
)
def test_host_memory_that_cannot_hold_the_job(cli, large, setting, code, message):
    assert message in cli("check", "--engine", "vllm", "--tp", 4, "--set", setting, code=code)


@pytest.mark.parametrize(
    ("partition", "site", "node_mb", "mem"),
    [
        ("DefMemPerNode=UNLIMITED", "DefMemPerCPU = 512", 512_000, "77G"),
        ("DefMemPerNode=4096", "DefMemPerCPU = 8000", 64_000, "56G"),
        ("JobDefaults=DefMemPerGPU=64000 DefMemPerCPU=512", "", 512_000, None),
        ("DefMemPerNode=UNLIMITED", "DefMemPerNode = UNLIMITED", 512_000, None),
    ],
)
def test_a_job_asks_for_more_than_a_sites_small_default(project, cli, large, partition, site, node_mb, mem):
    project.program_stub("sinfo", f"echo 'gpu*|infinite|4|64|gpu:8|up|idle|{node_mb}|n[1-4]'")
    project.program_stub("scontrol", f"if [[ $2 == config ]]; then echo '{site}'; else echo '{partition}'; fi")
    script = cli("submit", "--dry-run", "--engine", "vllm", "--tp", 4)
    assert [line for line in script.splitlines() if "--mem" in line] == ([f"#SBATCH --mem={mem}"] if mem else [])
    assert "mem" not in " ".join(found(cli, "--engine", "vllm", "--tp", 4, "--set", "slurm.mem=0")["notes"])


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
EXPERTS = {"num_experts": 128, "moe_intermediate_size": 1536}


def test_tp_must_leave_whole_quantization_blocks(cli, large):
    change_config(large, **FP8, **EXPERTS)
    said = cli("check", "--tp", 8, code=2)
    assert "a layer of width 1536 into whole quantization blocks of 128. Choose one of: 1, 2, 4." in said
    assert "--set engine.attention_dp=8" in said and found(cli, "--tp", 8, "--set", "engine.attention_dp=8")["tp"] == 8
    assert found(cli, "--tp", 8, "--set", "engine.args.enable_expert_parallel=true")["tp"] == 8
    assert "does not fit: at tp 4" in cli("check", "--set", "slurm.gpu_memory=40", code=2)
    change_config(large, **FP8, intermediate_size=29568)
    assert "a layer of width 29568" in cli("check", "--tp", 4, code=2)


def test_tp_alone_copies_the_cache_of_latent_attention(cli, large):
    change_config(large, **EXPERTS, kv_lora_rank=448, qk_rope_head_dim=64, max_position_embeddings=8192)
    shown = found(cli, "--tp", "auto", "--set", "slurm.gpu_memory=48")
    assert shown["tp"] == 4 and "4 GPUs each hold a copy of one KV cache" in " ".join(shown["notes"])
    shown = found(cli, "--tp", "auto", "--set", "slurm.gpu_memory=48", "--set", "engine.attention_dp=8")
    assert shown["tp"] == 8 and "copy" not in " ".join(shown["notes"])
    assert "attention_dp 3 does not divide tp 4" in cli("check", "--tp", 4, "--set", "engine.attention_dp=3", code=2)
    change_config(large)
    assert "this model is dense" in cli("check", "--tp", 4, "--set", "engine.attention_dp=2", code=2)


@pytest.mark.parametrize(
    ("config", "task", "message"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "chat", "is a classifier or scorer"),
        ({"architectures": ["Qwen2ForRewardModel"]}, "complete", "is a classifier or scorer"),
        ({"architectures": ["BertForSequenceClassification"]}, "embed", "Choose an embedding model"),
        ({"architectures": ["XLMRobertaModel"]}, "chat", "Set task: embed"),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, "chat", "encoder-decoder"),
    ],
)
def test_a_model_that_cannot_do_the_task(cli, large, config, task, message):
    change_config(large, **config)
    assert message in cli("check", "--engine", "vllm", "--tp", 4, "--set", f"task={task}", code=2)


def test_a_text_model_with_images_in_its_familys_config(project, cli, large):
    project.write([{"q": "a", "image": "a.png"}], model="model", engine=TOKENS, slurm={"gpus_per_node": 0})
    change_config(large, image_token_id=9, vision_start_token_id=8, model_revision="a")
    (large / "preprocessor_config.json").write_text('{"feature_extractor_type": "WhisperFeatureExtractor"}')
    assert "it is not an image model" in cli("check", code=2)
    change_config(large, vision_config={})
    cli("check")
    assert "it is not an image model" in cli("check", "--set", "engine.args.language_model_only=true", code=2)


def test_sizes_and_budgets_that_vllm_would_refuse(cli, large):
    vllm = ["check", "--engine", "vllm", "--tp", 4, "--set"]
    assert "'8 thousand' is not a size" in cli(*vllm, "engine.args.max_model_len=8 thousand", code=2)
    assert "Name a reasoning_parser" in cli(*vllm, "sampling.thinking_token_budget=100", code=2)
