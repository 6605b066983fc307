"""Each task through the whole pipeline, on real vLLM and SGLang. An engine start is slow, so each proves much."""

import json
import math
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import IMAGE_MODEL, MODEL, data_uri, picture, run_real_engine, texts

pytestmark = [pytest.mark.model, pytest.mark.ray]

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
# The small model has never learnt to reason or to call tools, so this template leads it by example.
IMITATION = (
    "{% if tools or thinks %}{% for _ in range(4) %}{{ messages[-1].content }}\n{% endfor %}{% else %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% endif %}{# The parsers are chosen by these: <tool_call> #}"
)
# The prompt begins the thought, as Qwen3.5's does.
THINKING = "{% set _ = tools %}{% for _ in range(4) %}{{ messages[-1].content }}\n{% endfor %}<think>{# <tool_call> #}"
CALL = '<think>Hm.</think><tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
THOUGHT = "<think>Two and two.</think>It is four."


def with_reasoning_tokens(project, model):
    """As in real reasoning models, the markers are single tokens. Two words that the model can copy get their names."""
    folder = shutil.copytree(model, project.path / "model", ignore=shutil.ignore_patterns("vocab.json", "merges.txt"))
    tokenizer, config = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("tokenizer", "tokenizer_config")
    )
    pieces = tokenizer["model"]
    for word, marker in {"\u0120Suppose": "<think>", "\u0120Therefore": "</think>"}.items():
        number = pieces["vocab"][marker] = pieces["vocab"].pop(word)
        pieces["merges"] = [merge for merge in pieces["merges"] if word not in (merge.replace(" ", ""), *merge.split())]
        added = config["added_tokens_decoder"]["3"] | {"content": marker, "special": False}
        config["added_tokens_decoder"][str(number)] = added
        tokenizer["added_tokens"].append(added | {"id": number})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return "./model"


@pytest.mark.slow
def test_vllm_generates_three_samples_with_logprobs_and_judges_them_by_a_schema(project, examples, vllm):
    run_real_engine(project, "vllm", "synthetic.yaml")
    rows = project.exported(project.path / "runs/synthetic")
    assert [row["finish_reason"] == "skipped" for row in rows] == [False, False, True, False]
    answered = [rows[0], rows[1], rows[3]]
    for row in answered:
        assert len(row["samples"]) == 3 and row["distinct"] > 1
        assert (row["generated_text"], row["logprobs"]) == tuple(
            row["samples"][0][k] for k in ("generated_text", "logprobs")
        )
        for sample in row["samples"]:
            spelled = "".join(entry["token"] for entry in sample["logprobs"])
            assert spelled.removesuffix("<|im_end|>") == sample["generated_text"]
            for entry in sample["logprobs"]:
                best, second = (other["logprob"] for other in entry["top_logprobs"])
                assert second <= best <= 0 and entry["logprob"] <= best and math.exp(best) + math.exp(second) < 1.001

    schemas = {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}}
    run_real_engine(project, "vllm", "judge.yaml", **schemas)
    table = pq.read_table(project.path / "runs/judge/data")
    assert table["judge_parsed"].type == pa.struct({"on_topic": pa.bool_(), "score": pa.int64()})
    verdicts = [row for row in table.to_pylist() if row["judge_finish_reason"] != "skipped"]
    assert [row["generated_text"] for row in verdicts] == [s["generated_text"] for r in answered for s in r["samples"]]
    for row in verdicts:
        assert row["judge_parsed"] == json.loads(row["judge_generated_text"]) and 1 <= row["judge_parsed"]["score"] <= 5


@pytest.mark.slow
def test_vllm_answers_from_the_picture(project, vllm):
    (project.path / "in/pictures").mkdir(parents=True)
    files = {"red.png": picture("red"), "blue.jpg": picture("blue", "JPEG"), "torn.png": picture("green")[:60]}
    for name, content in files.items():
        (project.path / "in/pictures" / name).write_bytes(content)
    question = "What color is this image? Answer in one word."

    def asking(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        return {"messages": [{"role": "user", "content": parts}]}

    rows = [*(asking(f"pictures/{name}") for name in files), asking(data_uri("green"))]
    rows += [{"prompt": question, "image": "pictures/blue.jpg"}]
    rows += [{"messages": [{"role": "user", "content": "What is the capital of France?"}]}]
    (project.path / "in/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = {"input": "in", "model": IMAGE_MODEL, "prompt": None, "max_error_rate": 0.2}
    project.write(**job, sampling={"temperature": 0, "max_tokens": 12})
    run_real_engine(project, "vllm", mm_processor_kwargs={"size": {"longest_edge": 512}}, skip_mm_profiling=True)
    found = project.exported()
    expected = ["red", "blue", "bad_image", "green", "blue", "paris"]
    assert all(word in text.lower() for word, text in zip(expected, texts(found), strict=True)), texts(found)
    assert found[2]["error"]["message"].startswith("rows.jsonl, line 3: the image pictures/torn.png is corrupt")
    assert found[0]["num_input_tokens"] > 64, "the image's own tokens are counted"


def assert_near_sentence_transformers(path, model, tolerance=1e-4):
    from sentence_transformers import SentenceTransformer

    table = pq.read_table(path)
    assert table["embedding"].type == pa.list_(pa.float32(), 384)
    expected = SentenceTransformer(str(model), device="cpu").encode(table["text"].to_pylist())
    np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=tolerance)
    assert table["prompt_truncated"].to_pylist() == [False, False, False, True]


@pytest.mark.parametrize(
    "engine", ["transformers", *(pytest.param(name, marks=pytest.mark.slow) for name in ("vllm", "sglang"))]
)
def test_embeddings_are_near_those_of_sentence_transformers(project, examples, embedding_model, vllm, engine):
    with (project.path / "sentences.txt").open("a") as file:
        file.write(" ".join(f"line {number} is long" for number in range(200)))
    arguments = ["embed.yaml"]
    if engine == "sglang":
        assert "pools by mean" in project.cli("run", "embed.yaml", "--engine", engine, code=2)
        embedding_model = shutil.copytree(embedding_model, project.path / "model")
        pooling = {"word_embedding_dimension": 384, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
        (embedding_model / "1_Pooling/config.json").write_text(json.dumps(pooling))
        (embedding_model / "sentence_bert_config.json").write_text('{"max_seq_length": 249}')  # SGLang keeps 7 back.
        arguments += ["--model", embedding_model]
    if engine == "transformers":
        shutil.copy(project.path / "embed.yaml", project.path / "hpcbatch.yaml")
        project.run_without_ray()
    else:
        run_real_engine(project, engine, *arguments)
    assert_near_sentence_transformers(project.path / "runs/embed/data", embedding_model)


# Hot enough that no two samples agree by chance. SGLang takes no seed on a CPU.
VARIED = {"n": 3, "temperature": 2, "max_tokens": 12, "ignore_eos": True}


def asking(prompt, **sampling):
    return {"prompt": prompt, "sampling_params": sampling}


def many_kinds_of_row():
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    return {
        "chat": asking("What is the capital of France?"),
        "emoji": asking("Repeat: 🙂🙂🙂 naïve 東京", max_tokens=24),
        "emoji, by the engine's decoding": asking("Repeat: 🙂🙂🙂 naïve 東京", max_tokens=24, stop=["never said"]),
        "stop kept": asking("What is the capital of France?", stop="France", include_stop_str_in_output=True),
        "unseeded": asking("Tell a story.", **VARIED, seed="random"),
        "choice": asking("Is the sky blue?", choice=["Yes (sure)", "No."]),
        "regex": asking("Name a year.", regex="19[0-9]{2}"),
        "schema": asking("The capital of France, in JSON.", json_schema=CITY, max_tokens=40),
        "samples": asking("Tell a story.", **VARIED, logprobs=1),
        "scored": asking("Hello there", prompt_logprobs=0, max_tokens=1),
        "cooled": asking("Hello there", logprobs=0, max_tokens=1, temperature=0.3, top_k=5),
        "biased": asking("Hi", logit_bias={"1000": 100}, max_tokens=2),
        "tokens": {"prompt_token_ids": [504, 3575, 282, 4649, 314], "sampling_params": {"max_tokens": 2}},
        "no such token": {"prompt_token_ids": [504, 10**6]},
        "long": asking("word " * 500),
        "to the end": asking("word " * 235, max_tokens=500, ignore_eos=True, temperature=1),
        "bad regex": asking("Hi", regex="(a)\\1"),
        "called": asking(call, max_tokens=60, stop=["\n<tool_call>"]) | {"tools": TOOLS},
        "forced": asking("Paris", max_tokens=40) | {"tools": TOOLS, "tool_choice": "weather"},
    }


@pytest.mark.parametrize("engine", ["sglang", pytest.param("vllm", marks=pytest.mark.slow)])
def test_many_kinds_of_row(project, request, adapter, engine):
    request.getfixturevalue(engine)
    rows = many_kinds_of_row()
    project.write(
        list(rows.values()),
        model=MODEL,
        prompt=None,
        chat_template=IMITATION,
        max_error_rate=0.5,
        return_token_ids=True,
        sampling={"temperature": 0, "max_tokens": 16},
    )
    # So few that vLLM would prefill the long, seeded row in chunks, which kills it on a CPU.
    run_real_engine(project, engine, **{"max_num_batched_tokens": 256} if engine == "vllm" else {})
    found = dict(zip(rows, project.exported(), strict=True))
    failures = {name: row["error"]["kind"] for name, row in found.items() if row["error"]}
    assert failures == {"no such token": "refused", "long": "too_long", "bad regex": "refused"}, found
    assert "Paris" in found["chat"]["generated_text"] and found["choice"]["finish_reason"] == "stop"
    assert found["choice"]["parsed"] in ("Yes (sure)", "No.") and re.fullmatch(r"19\d\d", found["regex"]["parsed"])
    assert found["emoji"]["generated_text"] == found["emoji, by the engine's decoding"]["generated_text"] != ""
    assert 0 <= project.status()["cache_hit_rate"] < 1
    assert found["schema"]["parsed"] == {"city": "Paris"}
    assert found["stop kept"]["generated_text"].endswith(" France")
    assert len({sample["generated_text"] for sample in found["unseeded"]["samples"]}) > 1
    samples = found["samples"]["samples"]
    assert len({sample["generated_text"] for sample in samples}) == 3
    assert all([entry["token_id"] for entry in s["logprobs"]] == s["generated_token_ids"] for s in samples)
    first, *scores = (entry["logprob"] for entry in found["scored"]["prompt_logprobs"])
    assert first is None
    assert scores == pytest.approx(adapter.logprobs(found["scored"]["input_token_ids"], adapted=False), abs=0.02)
    cooled = found["cooled"]
    unscaled = adapter.logprobs(cooled["input_token_ids"] + cooled["generated_token_ids"], adapted=False)[-1]
    assert cooled["logprobs"][0]["logprob"] == pytest.approx(unscaled, abs=0.02), "the temperature changes no logprob"
    assert found["biased"]["generated_token_ids"] == [1000, 1000]
    assert found["tokens"]["input_token_ids"] == rows["tokens"]["prompt_token_ids"]
    assert 248 <= found["to the end"]["num_input_tokens"] + found["to the end"]["num_generated_tokens"] <= 256
    for name in ("called", "forced"):
        call = found[name]["tool_calls"][0]
        assert (call["name"], json.loads(call["arguments"]).keys()) == ("weather", {"city"})


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "parser"), [("vllm", "olmo3"), ("sglang", "qwen3")])
def test_an_adapter_and_a_reasoning_parser(project, request, adapter, engine, parser):
    request.getfixturevalue(engine)
    rows = [asking("<think>Two and two.</think>It is four.", stop="\n", max_tokens=30, prompt_logprobs=0)]
    if engine == "vllm":
        rows.append(asking("<think>One two three four five six.</think>Six.", max_tokens=20, thinking_token_budget=2))
    project.write(
        rows,
        model=MODEL,
        lora=adapter.folder if engine == "vllm" else None,  # SGLang's adapters need a GPU.
        prompt=None,
        chat_template=IMITATION,
        chat_template_kwargs={"thinks": True},
        reasoning_parser=parser,
        return_token_ids=True,
        sampling={"temperature": 0},
    )
    run_real_engine(project, engine)
    row, *budgeted = project.exported()
    assert all("six" not in each["reasoning"] and each["generated_text"] for each in budgeted), budgeted
    assert (row["reasoning"], row["generated_text"]) == ("Two and two.", "It is four.")
    if engine == "vllm":
        assert_is_adapted(row, adapter)


@pytest.mark.parametrize(
    "engine", ["transformers", *(pytest.param(e, marks=pytest.mark.slow) for e in ("vllm", "sglang"))]
)
def test_by_default_the_reasoning_and_calls_are_found_and_a_constraint_waits(project, model, vllm, engine):
    call = THOUGHT + CALL.partition("</think>")[2]
    rows = [asking(THOUGHT, stop="\n"), asking(THOUGHT, max_tokens=2)]
    rows += [asking(call, stop="</tool_call>", include_stop_str_in_output=True) | {"tools": TOOLS}]
    rows += [asking(THOUGHT, choice=["It is four", "No"], ignore_eos=False)] if engine != "transformers" else []
    job = {"model": with_reasoning_tokens(project, model), "chat_template": THINKING, "prompt": None}
    # With ignore_eos, so few tokens are not refused.
    project.write(rows, **job, engine=engine, sampling={"temperature": 0, "max_tokens": 48, "ignore_eos": True})
    project.run_without_ray() if engine == "transformers" else run_real_engine(project, engine)
    whole, cut, called, *chosen = project.exported()
    assert (whole["reasoning"], whole["generated_text"]) == ("Two and two.", "It is four.")
    assert (cut["reasoning"], cut["generated_text"], cut["error"]) == ("Two and", None, None)
    assert (called["reasoning"], called["tool_calls"]) == (
        "Two and two.",
        [{"name": "weather", "arguments": '{"city": "Paris"}'}],
    )
    assert all((row["reasoning"], row["parsed"]) == ("Two and two.", "It is four") for row in chosen), chosen
    assert project.status()["rows_cut_in_reasoning"] == 1


def assert_is_adapted(row, adapter):
    scores = [entry["logprob"] for entry in row["prompt_logprobs"][1:]]
    assert scores == pytest.approx(adapter.logprobs(row["input_token_ids"]), abs=0.02)
    assert scores != pytest.approx(adapter.logprobs(row["input_token_ids"], adapted=False), abs=0.02)


def test_transformers_completes_with_an_adapter_and_logprobs(project, adapter):
    rows = [asking("The capital of France is", prompt_logprobs=1, logprobs=1), asking("a", logit_bias={"1000": 100})]
    rows += [
        asking("a", logit_bias={"2": 100}, min_tokens=2),
        asking("a", logit_bias={"1000": 100}, stop_token_ids=[1000]),
    ]
    rows.append(asking("The capital of France is", stop="Par", include_stop_str_in_output=True, seed="random"))
    job = {"model": MODEL, "engine": "transformers", "task": "complete", "lora": adapter.folder, "prompt": None}
    scored, *others, kept = project.results(
        rows=rows, return_token_ids=True, sampling={"temperature": 0, "max_tokens": 4}, **job
    )
    assert scored["generated_text"].startswith(" Paris") and scored["num_input_tokens"] == 5
    assert all(entry["top_logprobs"][0]["logprob"] == entry["logprob"] for entry in scored["logprobs"])
    assert_is_adapted(scored, adapter)
    assert kept["generated_text"] == " Par"
    biased, held_back, stopped = (row["generated_token_ids"] for row in others)
    assert (biased, held_back[2:], stopped) == ([1000] * 4, [2], [1000])


@pytest.mark.slow
def test_sglang_with_tensor_parallelism(project, sglang):
    project.write([asking("What is the capital of France?", temperature=0, max_tokens=8)], model=MODEL, prompt=None)
    # Where it finds NCCL, as in this environment, it uses it even on a CPU.
    project.env |= {"SGLANG_CPU_OMP_THREADS_BIND": "0|0|0", "SGLANG_NCCL_SO_PATH": str(project.path / "none")}
    run_real_engine(project, "sglang", "--tp", 3)
    assert "Paris" in project.exported()[0]["generated_text"]


def save_image_model(folder, text_model):
    """A tiny Qwen2-VL with random weights, since SGLang runs no image model that is small enough for the tests."""
    import torch
    import transformers

    marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model)
    tokenizer.add_tokens(marks, special_tokens=True)
    start, image, end, video = tokenizer.convert_tokens_to_ids(marks)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    text = {"vocab_size": len(tokenizer), "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope, "initializer_range": 0.2}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"bos_token_id": 1, "eos_token_id": 2},
        vision_config={
            "depth": 1,
            "in_chans": 3,
            "embed_dim": 64,
            "hidden_size": 128,
            "num_heads": 1,
            "initializer_range": 0.2,
        },
        vision_start_token_id=start,
        image_token_id=image,
        vision_end_token_id=end,
        video_token_id=video,
    )
    torch.manual_seed(0)
    made = transformers.Qwen2VLForConditionalGeneration(config).eval()
    made.save_pretrained(folder)
    template = "{% for part in messages[0].content %}{{ part.text or '" + "".join(marks[:3]) + "' }}{% endfor %}"
    processor = transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor(), chat_template=template
    )
    processor.save_pretrained(folder)

    def next_token(colour):
        inputs = processor(
            text="".join(marks[:3]) + "Say", images=Image.new("RGB", (56, 56), colour), return_tensors="pt"
        )
        with torch.no_grad():
            best = made(**inputs).logits[0, -1].log_softmax(-1).max(-1)
        return int(best.indices), pytest.approx(float(best.values), abs=0.05)

    return next_token


@pytest.mark.slow
def test_sglang_answers_from_the_picture(project, model, sglang):
    next_token = save_image_model(project.path / "model", model)
    (project.path / "pictures").mkdir()
    for colour in ("blue", "red"):
        (project.path / f"pictures/{colour}.png").write_bytes(picture(colour, size=(56, 56)))
    project.write(
        input="pictures", model="./model", prompt="Say", sampling={"temperature": 0, "max_tokens": 1, "logprobs": 0}
    )
    run_real_engine(project, "sglang")
    blue, red = ((row["logprobs"][0]["token_id"], row["logprobs"][0]["logprob"]) for row in project.exported())
    assert (blue, red) == (next_token("blue"), next_token("red")) and blue != red


@pytest.mark.slow
def test_a_context_larger_than_vllms_kv_cache_is_diagnosed(project, vllm):
    project.write([asking("Hi")], model=MODEL, prompt=None, engine={"max_restarts": 0})
    run_real_engine(project, "vllm", code=1, max_model_len=8192, kv_cache_memory_bytes=64 << 20)
    [found] = project.status()["diagnoses"]
    assert found["kind"] == "context_too_large" and 0 < int(found["command"].rpartition("max_model_len=")[2]) < 8192


@pytest.mark.slow
def test_a_program_on_sglang(project, sglang):
    (project.path / "solve.py").write_text(
        "async def solve(row, llm):\n"
        "    city = (await llm.chat('What is the capital of France?', choice=['Paris', 'Rome'])).parsed\n"
        "    return {'city': city, 'next': (await llm.complete('One, two, three,', max_tokens=1)).text}\n"
    )
    project.write([{"id": 0}], model=MODEL, prompt=None, program="solve.py:solve", sampling={"temperature": 0})
    run_real_engine(project, "sglang")
    [row] = project.exported()
    assert (row["city"], row["next"], row["num_calls"]) == ("Paris", " four", 2)
