"""What a job and its rows can ask of an engine, and how the answers are stored."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_engine import Echo
from support import ECHO, MODEL, questions, texts

import hpcbatch
from hpcbatch.engines.models import truncation

SCORE = {
    "type": "object",
    "properties": {"score": {"type": "integer"}, "tags": {"type": "array", "items": {"type": "string"}}},
}
TOOLS = [{"name": "add", "parameters": SCORE}]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_a_row_overrides_the_jobs_sampling(project, name):
    own = [{"max_tokens": 1, "seed": 5, "n": 2}, {"temperature": 0.0, "logprobs": 1}, None, {"top_p": 7.0}]
    rows = [{"q": "a b", "sampling_params": each} for each in own]
    pq.write_table(pa.Table.from_pylist(rows), project.path / "rows.parquet")
    cells = (json.dumps(each).replace('"', '""') if each else "" for each in own)
    (project.path / "rows.csv").write_text("q,Sampling Params\n" + "".join(f'a b,"{cell}"\n' for cell in cells))
    found = project.results(rows=rows, input=name, engine=ECHO, sampling={"temperature": 0.5})
    assert texts(found) == ["Q:", "Q: a b", "Q: a b", "bad_prompt"]
    assert "sampling.top_p: it should be less than or equal to 1" in found[3]["error"]["message"]
    assert [len(row["samples"]) for row in found] == [2, 1, 1, 1]
    assert [request.seed for request in Echo.requests[:2]] == [5, 6]
    assert [request.sampling["temperature"] for request in Echo.requests] == [0.5, 0.5, 0, 0.5]
    top = [{"token_id": 9, "token": "x", "logprob": -9999}]
    assert found[1]["logprobs"][1] == {"token_id": 1, "token": "a", "logprob": -1, "top_logprobs": top}
    assert found[2]["logprobs"] is None


def test_a_raw_completion_gets_no_messages(project):
    assert texts(project.results(rows=[{"text": "Once"}], task="complete", prompt=None, engine=ECHO)) == ["Once"]
    assert (Echo.requests[0].text, Echo.requests[0].messages) == ("Once", ())


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_structured_answers_are_parsed_and_checked(project, output_format):
    said = ['{"score":3,"tags":["a"]}', '{"score":"high"}', "oops", '{"score": 1 , "x": 2}', f'{{"score":{10**30}}}']
    (project.path / "schema.json").write_text(json.dumps(closed := SCORE | {"additionalProperties": False}))
    job = {"engine": ECHO, "format": output_format, "sampling": {"json_schema": "schema.json", "max_tokens": 3, "n": 2}}
    rows = project.results(rows=[{"q": f"SAY={each}"} for each in said], **job)
    assert rows[0]["parsed"] == rows[0]["samples"][1]["parsed"] == {"score": 3, "tags": ["a"]}
    assert texts(rows)[1:4] == ["bad_output"] * 3 and [row["generated_text"] for row in rows[1:3]] == said[1:3]
    assert "at $.score" in rows[1]["error"]["message"] and "max_tokens" in rows[3]["error"]["message"]
    assert rows[4]["parsed"] == ({"score": 10**30} if output_format == "jsonl" else None)
    assert Echo.requests[0].sampling["json_schema"] == closed
    assert hpcbatch.Run(project.out).export("all.parquet") == len(pq.read_table("all.parquet")) == 5

    (project.path / "schema.json").write_text("{}")
    assert hpcbatch.Run(project.out).job.sampling.json_schema == closed, "the run keeps what it began with"
    with pytest.raises(hpcbatch.JobError, match=r"sampling\.json_schema was"):
        project.create_run()


def test_each_row_may_have_a_constraint_of_its_own(project):
    own = [{"choice": ["yes", "no"]}, {"choice": ["no"]}, {"regex": "y.s"}, {"json_schema": "/etc/passwd"}, {}]
    rows = [{"q": "SAY=yes", "sampling_params": each} for each in own[:4]] + [{"q": "SAY=[1]"}]
    found = project.results(rows=rows, engine=ECHO, format="parquet", sampling={"json_schema": {"type": "array"}})
    assert [row["parsed"] for row in found] == ["yes", None, "yes", None, [1]]
    assert texts(found)[1::2] == ["bad_output", "bad_prompt"] and Echo.requests[0].sampling == own[0]


def test_embeddings_are_fixed_size_lists_also_in_a_shard_of_errors(project):
    rows = [{"text": ""}, {"text": "twelve chars"}]
    found = project.results(rows=rows, task="embed", prompt=None, engine=ECHO, shard_rows=1)
    assert [row["embedding"] for row in found] == [None, [3, 4, 12]]
    types = [pq.read_schema(path).field("embedding").type for path in project.out.glob("data/*")]
    assert types == [pa.list_(pa.float32(), 3)] * 2
    found = project.results(task="embed", prompt=None, engine=ECHO, dimensions=2, format="jsonl")
    assert found[1]["embedding"] == pytest.approx([0.6, 0.8])
    hpcbatch.Run(project.out).export("all.parquet")
    assert pq.read_schema("all.parquet").field("embedding").type == pa.list_(pa.float32(), 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampling": {"logprobs": 1}}, "cannot do 'logprobs'. Leave it out, add it to the engine's `features`"),
        (
            {"engine": "transformers", "sampling": {"choice": ["a"]}},
            "cannot do 'choice'. Leave it out, or use --engine vllm or sglang",
        ),
        ({"engine": "transformers", "tools": TOOLS, "tool_choice": "required"}, "cannot do 'tool_choice'"),
        (
            {"engine": {"name": "openai", "url": "http://127.0.0.1:1"}, "on_overflow": "truncate"},
            "cannot do 'on_overflow'",
        ),
        ({"rows": [{"q": "a"}, {"q": "b", "sampling_params": {"regex": "a"}}]}, "cannot do 'regex'"),
        ({"rows": [{"prompt_token_ids": [1]}], "prompt": None}, "cannot do 'prompt_token_ids'"),
        ({"engine": ECHO, "task": "complete", "system": "Hi"}, "does not use 'system'"),
        ({"engine": ECHO, "task": "embed", "sampling": {"n": 2}}, "does not use 'sampling.n'"),
        ({"engine": ECHO, "sampling": {"json_schema": {"type": "thing"}}}, "not a valid JSON Schema, at $.type"),
        ({"engine": ECHO, "sampling": {"json_schema": "gone.json"}}, "sampling.json_schema: cannot read"),
        ({"engine": ECHO, "sampling": {"regex": "("}}, "sampling.regex"),
        ({"sampling": {"regex": "a", "choice": ["a"]}}, "choice and regex exclude each other"),
        ({"engine": ECHO, "tools": TOOLS, "tool_choice": "ad"}, "should be one of: auto, none, required, add"),
        ({"engine": ECHO, "tool_choice": "required"}, "tool_choice"),
        ({"keep_columns": ["idd"]}, "keep_columns: no row has the column 'idd'. Did you mean 'id'?"),
        ({"explode": "items"}, "explode: no row has a list in 'items'"),
        ({"media_roots": "nowhere"}, "media_roots: there is no folder"),
    ],
)
def test_what_cannot_be_done_is_refused_before_queueing(project, settings, message):
    assert message in project.refusal(**{"rows": questions(2)} | settings)
    assert not project.out.exists()


@pytest.mark.model
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "vllm", "reasoning_parser": "qwen"}, "has no parser 'qwen'. Did you mean 'qwen3'?"),
        ({"engine": "vllm", "tool_parser": "herme"}, "Did you mean 'hermes'?"),
        ({"engine": "sglang", "reasoning_parser": "deepseek_r1"}, "Did you mean 'deepseek-r1'?"),
        ({"engine": "sglang", "tool_parser": "qwem"}, "Did you mean 'qwen'?"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "The chat template does not use 'enable_thinking'"),
        ({"chat_template": "{% if %}"}, "chat_template"),
        ({"tools": TOOLS}, "its chat template does not use them"),
        ({"rows": [{"q": "a", "image": "a.png"}]}, "it is not an image model"),
        ({"lora": "."}, "is not a LoRA adapter"),
        ({"engine": "transformers", "task": "embed"}, "has no modules.json"),
    ],
)
def test_what_the_model_or_its_engine_lacks_is_refused_too(project, vllm, sglang, settings, message):
    assert message in project.refusal(**{"rows": questions(2), "model": MODEL, "engine": "vllm"} | settings)


TOKENS = {"model": MODEL, "engine": {"name": "fake_engine:TokenEcho", "args": {"max_model_len": 100}}}


@pytest.mark.model
def test_a_chat_template_of_ones_own_with_its_arguments_and_tools(project, model):
    template = "{{ messages[0].content }}{{ ' /no_think' if enable_thinking is false }}"
    template += "{% for t in tools or [] %} {{ t.function.name }}{% endfor %}"
    (project.path / "own.jinja").write_text(template)
    rows = [{"prompt": "a"}, {"prompt": "b", "chat_template_kwargs": {"enable_thinking": True}, "tools": TOOLS}]
    rows += [{"prompt_token_ids": [504, 3575]}, {"prompt": "c", "chat_template_kwargs": {"tokenize": True}}]
    job = {"chat_template": "own.jinja", "chat_template_kwargs": {"enable_thinking": False}, "return_token_ids": True}
    found = project.results(rows=rows, prompt=None, **TOKENS, **job)
    assert texts(found) == ["a /no_think", "b add", "The capital", "bad_prompt"]
    assert (found[2]["input_token_ids"], found[2]["generated_token_ids"]) == ([504, 3575], [7])

    rows = [{"prompt": 'SAY=[{"name":"add","arguments":{"score":1}}]<|im_end|>'}]
    [row] = project.results(rows=rows, prompt=None, tools=TOOLS, tool_choice="required", **TOKENS, **job)
    assert (row["tool_calls"], row["finish_reason"]) == ([{"name": "add", "arguments": '{"score": 1}'}], "tool_calls")


@pytest.mark.model
def test_truncation_shortens_the_rows_longest_texts_and_keeps_both_templates(project, model, monkeypatch):
    monkeypatch.setattr("hpcbatch.engines.models.tokenizer.MAX_PROMPT_CHARACTERS", 5000)
    long, question = " ".join(map(str, range(300))), "Which number comes last in all of this?"
    rows = [{"doc": long, "q": question}, {"doc": "short", "q": question}, {"doc": "é " * 9000, "q": long}]
    job = {"prompt": "Read: {{ doc | upper }}\nNow: {{ q }} Be brief.", "sampling": {"max_tokens": 10}, **TOKENS}
    found = project.results(rows=rows[:2], **job)
    assert texts(found)[0] == "too_long" and "on_overflow: truncate" in found[0]["error"]["message"]

    cut, whole, both = project.results(rows=rows, on_overflow="truncate", **job)
    assert [row["prompt_truncated"] for row in (cut, whole, both)] == [True, False, True]
    start, end = whole["generated_text"].split("short".upper())
    assert cut["generated_text"].startswith(start + "0 1 2 3") and cut["generated_text"].endswith(end)
    assert cut["num_input_tokens"] == 90 and cut["doc"] == long
    assert "\nNow: 0 1 2" in both["generated_text"] and both["generated_text"].endswith(end.partition("?")[2])


def test_the_longest_spans_are_cut_to_one_level():
    assert truncation.keep(100, [(0, 10), (20, 70), (70, 95)], 65) == [(0, 10), (10, 40), (70, 90), (95, 100)]
    assert truncation.keep(100, [(0, 10)], 80) is None and truncation.keep(100, [], 80) is None


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_a_key_that_the_schema_allows_and_does_not_name_is_kept(project, output_format):
    schema = {"type": "object", "properties": {"in": {"type": "array", "items": SCORE}}, "additionalProperties": False}
    rows = [{"q": 'SAY={"in":[{"score":1,"x":2}]}'}]
    [row] = project.results(rows=rows, engine=ECHO, format=output_format, sampling={"json_schema": schema})
    assert (row["error"], row["parsed"]) == (None, {"in": [{"score": 1, "x": 2}]})
    assert json.loads(hpcbatch.Run("out").to_arrow()["parsed"][0].as_py()) == row["parsed"]


def test_a_random_seed_is_no_seed_and_a_row_may_still_have_its_own(project):
    rows = [{"q": "a"}, {"q": "b", "sampling_params": {"seed": 5}}]
    project.results(rows=rows, engine=ECHO, sampling={"seed": "random"})
    assert [request.seed for request in Echo.requests] == [None, 5]
    assert "'any' is not a seed" in project.refusal(sampling={"seed": "any"})
