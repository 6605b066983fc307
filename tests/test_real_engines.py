"""Each task through the whole pipeline, on real vLLM and SGLang. An engine start is slow, so each proves much."""

import json
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import IMAGE_MODEL, MODEL, data_uri, picture, texts

pytestmark = [pytest.mark.model, pytest.mark.ray]

ON_THE_CPU = {
    "vllm": {"dtype": "float32", "enforce_eager": True, "max_model_len": 256},
    "sglang": {
        "dtype": "float32",
        "attention_backend": "torch_native",
        "max_total_tokens": 2048,
        "context_length": 256,
    },
}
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
    "{% endif %}"
)


def run(project, engine, *arguments, **args):
    project.env |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    settings = [f"--set=engine.args.{key}={json.dumps(value)}" for key, value in (ON_THE_CPU[engine] | args).items()]
    project.cli("run", *arguments, "--engine", engine, *settings)
    project.assert_nothing_is_left()


def test_vllm_generates_three_samples_with_logprobs_and_judges_them_by_a_schema(project, examples, vllm):
    run(project, "vllm", "synthetic.yaml")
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
    run(project, "vllm", "judge.yaml", **schemas)
    table = pq.read_table(project.path / "runs/judge/data")
    assert table["judge_parsed"].type == pa.struct({"on_topic": pa.bool_(), "score": pa.int64()})
    verdicts = [row for row in table.to_pylist() if row["judge_finish_reason"] != "skipped"]
    assert [row["generated_text"] for row in verdicts] == [s["generated_text"] for r in answered for s in r["samples"]]
    for row in verdicts:
        assert row["judge_parsed"] == json.loads(row["judge_generated_text"]) and 1 <= row["judge_parsed"]["score"] <= 5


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
    rows += [{"prompt": "<image> <image> " + question, "image": "pictures/red.png"}]
    (project.path / "in/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    project.write(input="in", model=IMAGE_MODEL, prompt=None, sampling={"temperature": 0, "max_tokens": 12})
    run(project, "vllm", mm_processor_kwargs={"size": {"longest_edge": 512}}, skip_mm_profiling=True)
    found = project.exported()
    expected = ["red", "blue", "bad_image", "green", "blue", "paris", "refused"]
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


@pytest.mark.parametrize("engine", ["vllm", pytest.param("transformers", marks=pytest.mark.slow)])
def test_embeddings_are_near_those_of_sentence_transformers(project, examples, embedding_model, vllm, engine):
    with (project.path / "sentences.txt").open("a") as file:
        file.write(" ".join(f"line {number} is long" for number in range(200)))
    run(project, engine, "embed.yaml") if engine == "vllm" else project.cli("run", "embed.yaml")
    assert_near_sentence_transformers(project.path / "runs/embed/data", embedding_model)


def asking(prompt, **sampling):
    return {"prompt": prompt, "sampling_params": sampling}


def many_kinds_of_row(reasoning):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    return {
        "chat": asking("What is the capital of France?"),
        "choice": asking("Is the sky blue?", choice=["Yes (sure)", "No."]),
        "regex": asking("Name a year.", regex="19[0-9]{2}"),
        "schema": asking("The capital of France, in JSON.", json_schema=CITY, max_tokens=40),
        "samples": asking("Tell a story.", n=3, temperature=1.2, max_tokens=8, logprobs=1),
        "scored": asking("Hello there", prompt_logprobs=0, max_tokens=1),
        "biased": asking("Hi", logit_bias={"1000": 100}, max_tokens=2),
        "tokens": {"prompt_token_ids": [504, 3575, 282, 4649, 314], "sampling_params": {"max_tokens": 2}},
        "no such token": {"prompt_token_ids": [504, 10**6]},
        "long": asking("word " * 500),
        "to the end": asking("word " * 235, max_tokens=500, ignore_eos=True),
        "bad regex": asking("Hi", regex="(a)\\1"),
        "called": asking(call, max_tokens=60, stop=["</tool_call>\n<"]) | {"tools": TOOLS},
        "forced": asking("Paris", max_tokens=40) | {"tools": TOOLS, "tool_choice": "weather"},
        "thought": asking(reasoning, max_tokens=30, stop=["\n"]) | {"chat_template_kwargs": {"thinks": True}},
    }


@pytest.mark.parametrize("engine", ["sglang", pytest.param("vllm", marks=pytest.mark.slow)])
def test_many_kinds_of_row(project, request, adapter, engine):
    request.getfixturevalue(engine)
    rows = many_kinds_of_row("<think>Two and two.</think>It is four.")
    project.write(
        list(rows.values()),
        model=MODEL,
        prompt=None,
        chat_template=IMITATION,
        tool_parser={"vllm": "hermes", "sglang": "qwen"}[engine],
        return_token_ids=True,
        sampling={"temperature": 0, "max_tokens": 16},
    )
    run(project, engine)
    found = dict(zip(rows, project.exported(), strict=True))
    failures = {name: row["error"]["kind"] for name, row in found.items() if row["error"]}
    assert failures == {"no such token": "refused", "long": "too_long", "bad regex": "refused"}, found
    assert "Paris" in found["chat"]["generated_text"] and found["chat"]["finish_reason"] == "stop"
    assert found["choice"]["parsed"] in ("Yes (sure)", "No.") and re.fullmatch(r"19\d\d", found["regex"]["parsed"])
    assert found["schema"]["parsed"] == {"city": "Paris"}
    samples = found["samples"]["samples"]
    assert len({sample["generated_text"] for sample in samples}) == 3
    assert all([entry["token_id"] for entry in s["logprobs"]] == s["generated_token_ids"] for s in samples)
    first, *scores = (entry["logprob"] for entry in found["scored"]["prompt_logprobs"])
    assert first is None
    assert scores == pytest.approx(adapter.logprobs(found["scored"]["input_token_ids"], adapted=False), abs=0.02)
    assert found["biased"]["generated_token_ids"] == [1000, 1000]
    assert found["tokens"]["input_token_ids"] == rows["tokens"]["prompt_token_ids"]
    assert 250 <= found["to the end"]["num_input_tokens"] + found["to the end"]["num_generated_tokens"] <= 256
    for name in ("called", "forced"):
        call = found[name]["tool_calls"][0]
        assert (call["name"], json.loads(call["arguments"]).keys()) == ("weather", {"city"})
