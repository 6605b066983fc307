"""For a folder that sentence-transformers or transformers saved, we give what that library gives, or we refuse."""

import json
import shutil

import numpy as np
import pytest
import yaml

pytestmark = pytest.mark.model
WORDS = ["query", "passage", ":", "the", "The", "sea", "Sea", "is", "calm", "and", "wide", "a", "boat"]
TEXTS = ["The Sea is calm", "a boat", "the sea is calm and wide and The boat is a wide boat and calm", "Sea"]
PROMPTS = {"prompts": {"query": "query: ", "passage": "the passage: "}, "default_prompt_name": "query"}
# Each has the arguments of SentenceTransformer, and changes to its saved files.
OPTIONS = {
    "mean": {},
    "first token": {"pooling": {"pooling_mode": "cls"}},
    "last token": {"pooling": {"pooling_mode": "lasttoken"}},
    "normalized": {"normalize": True},
    "default prompt": {"whole": PROMPTS},
    "prompt left out": {"whole": PROMPTS, "pooling": {"include_prompt": False}},
    "prompt left out of the first token": {
        "whole": PROMPTS,
        "pooling": {"include_prompt": False, "pooling_mode": "cls"},
    },
    "prompt left out of the last token": {
        "whole": PROMPTS,
        "pooling": {"include_prompt": False, "pooling_mode": "lasttoken"},
    },
    "lower case": {"files": {"sentence_bert_config.json": {"do_lower_case": True}}},
    "fewer dimensions": {"whole": {"truncate_dim": 8}, "normalize": True},
    "short texts": {"transformer": {"max_seq_length": 8}},
    "padding on the left": {"files": {"tokenizer_config.json": {"padding_side": "left"}}, "alone": True},
    "old layout": {"old": True},
}
REFUSED = {
    "pools by max": {"pooling": {"pooling_mode": "max"}},
    "pools by mean+cls": {"pooling": {"pooling_mode": ["mean", "cls"]}},
    "has Dense layers": {"dense": True},
    "has no modules.json": {"without": "modules.json"},
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    import torch
    import transformers

    folder, tokens = tmp_path_factory.mktemp("bert"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({word: n for n, word in enumerate(tokens)}, do_lower_case=False).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokens), initializer_range=0.2, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def save(bert, folder, options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [modules.Transformer(str(bert), **options.get("transformer", {}))]
    steps += [modules.Pooling(64, **options.get("pooling", {}))]
    steps += [modules.Dense(64, 16)] if "dense" in options else []
    steps += [modules.Normalize()] if "normalize" in options else []
    SentenceTransformer(modules=steps, device="cpu", **options.get("whole", {})).save(str(folder))
    for name, changes in options.get("files", {}).items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    if "without" in options:
        (folder / options["without"]).unlink()
    if "old" in options:
        listed = json.loads((folder / "modules.json").read_text())
        old = [each | {"type": f"sentence_transformers.models.{each['type'].rpartition('.')[2]}"} for each in listed]
        pooling = {"word_embedding_dimension": 64, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
        own = {"max_seq_length": 10, "do_lower_case": True}
        for name, content in {
            "modules.json": old,
            "1_Pooling/config.json": pooling,
            "sentence_bert_config.json": own,
        }.items():
            (folder / name).write_text(json.dumps(content))
    return str(folder)


def encode(folder, **arguments):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder, device="cpu").encode(TEXTS, batch_size=1, **arguments)


def embedding_job(model, **settings):
    job = {"task": "embed", "model": model, "engine": "transformers", "prompt": None, "on_overflow": "truncate"}
    return job | {"rows": [{"text": text} for text in TEXTS]} | settings


@pytest.mark.parametrize("name", OPTIONS)
def test_embeddings_are_those_of_sentence_transformers(project, bert, name):
    folder = save(bert, project.path / "model", OPTIONS[name])
    found = [row["embedding"] for row in project.results(**embedding_job(folder))]
    np.testing.assert_allclose(found, encode(folder), atol=1e-4)


def test_a_template_that_starts_with_one_of_the_models_prompts_has_chosen_it(project, bert):
    folder = save(bert, project.path / "model", OPTIONS["prompt left out"])
    found = [row["embedding"] for row in project.results(**embedding_job(folder, prompt="the passage: {{ text }}"))]
    np.testing.assert_allclose(found, encode(folder, prompt_name="passage"), atol=1e-4)
    assert "Use --engine transformers" in project.refusal(**embedding_job(folder, engine="vllm"))


@pytest.mark.parametrize("said", REFUSED)
def test_what_the_engine_would_pool_in_another_way_is_refused(project, bert, said):
    assert said in project.refusal(**embedding_job(save(bert, project.path / "model", REFUSED[said])))


@pytest.mark.slow
@pytest.mark.ray
def test_vllm_follows_the_same_files(project, bert, vllm):
    options = {
        "whole": PROMPTS | {"truncate_dim": 8},
        "dense": True,
        "normalize": True,
        "transformer": {"max_seq_length": 12},
    }
    folder = save(bert, project.path / "model", options | OPTIONS["lower case"])
    project.write(**embedding_job(folder, engine=None))
    project.env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_CPU_KVCACHE_SPACE": "1"}
    project.cli("run", "--engine", "vllm", "--set", "engine.args={dtype: float32, enforce_eager: true}")
    np.testing.assert_allclose([row["embedding"] for row in project.exported()], encode(folder), atol=1e-3)


def test_sglang_is_refused_where_it_ignores_the_files(project, bert):
    first = {"pooling": {"pooling_mode": "cls"}, "normalize": True}
    folder = save(bert, project.path / "dense", first | {"dense": True})
    assert "has Dense layers" in project.refusal(**embedding_job(folder, engine="sglang"))
    folder = save(
        bert, project.path / "modern", first | {"files": {"config.json": {"architectures": ["ModernBertModel"]}}}
    )
    assert "pools by cls" in project.refusal(**embedding_job(folder, engine="sglang"))


def test_a_partly_cached_model_is_not_taken_for_whole(project, bert, monkeypatch):
    """As after transformers alone has fetched it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = project.path / "cache/models--lab--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    shutil.copytree(bert, repository / "snapshots" / ("a" * 40))
    job = embedding_job("lab/model", env={"HF_HUB_CACHE": str(project.path / "cache")})
    assert "download all of it" in project.refusal(**job)


def test_a_classifier_that_pads_on_the_left(project, bert):
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert, padding_side="left")
    sizes = {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 32, "initializer_range": 0.5}
    config = transformers.XLNetConfig(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **sizes)
    transformers.XLNetForSequenceClassification(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    rows = project.results(**embedding_job("./model", task="classify"))
    for row, labels in zip(rows, transformers.pipeline("text-classification", "model", top_k=None)(TEXTS), strict=True):
        assert row["probabilities"] == pytest.approx({each["label"]: each["score"] for each in labels}, abs=1e-4)


def test_init_takes_the_task_from_the_model(project, cli, bert):
    import transformers
    from sentence_transformers import CrossEncoder

    (project.path / "rows.jsonl").write_text('{"query": "a boat", "passage": "the sea"}\n')
    save(bert, project.path / "embed", {})
    CrossEncoder(str(bert), num_labels=1).save("score")
    transformers.BertForSequenceClassification.from_pretrained(bert).save_pretrained("classify")
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained("classify")
    for task in ("embed", "score", "classify"):
        cli("init", "--force", "--model", f"./{task}", "--engine", "transformers")
        assert yaml.safe_load((project.path / "hpcbatch.yaml").read_text())["task"] == task
        assert project.run_without_ray(restart=True).status().state == "done"
