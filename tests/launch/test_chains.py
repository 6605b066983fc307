"""Work that comes from elsewhere: a finished run, an OpenAI Batch file, the examples."""

import base64
import json
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_engine import Echo
from support import ECHO, ROOT, data_uri, picture, questions, texts

import hpcbatch

JUDGE = {"input": "first", "prompt": "Judge {{ generated_text }}", "output_prefix": "j_", "engine": ECHO}


@pytest.mark.parametrize("output_format", ["jsonl", "jsonl.zst", "parquet"])
def test_a_finished_run_gives_a_row_for_each_sample(project, output_format):
    project.write(questions(5, REFUSE=[1]), output="first", sampling={"n": 2}, format=output_format, shard_rows=3)
    project.run_without_ray(shards=[0])
    for name in ("first", "first/data/*"):
        assert "is a run that is not finished: 1 of 2 shards" in project.refusal(**JUDGE | {"input": name})
    project.write(output="first", sampling={"n": 2}, format=output_format, max_error_rate=0.2)
    project.run_without_ray()
    assert "output_prefix" in project.refusal(**JUDGE | {"output_prefix": None})

    rows = project.results(**JUDGE, explode="samples", shard_rows=3)
    assert [(row["id"], row["row_index"], row["sample_index"]) for row in rows] == [
        (n, n, k) for n in range(5) for k in (0, 1)
    ]
    assert texts(rows, "j_")[1:5] == ["Judge Q: question 0", "upstream", "upstream", "Judge Q: question 2"]
    assert "(refused): rows.jsonl, line 2: not this one" in rows[2]["j_error"]["message"] and "samples" not in rows[0]
    status = hpcbatch.Run(project.out).status()
    assert (status.state, status.rows_done, status.rows_failed, status.rows_skipped) == ("done", 10, 0, 2)
    assert len(project.results(**JUDGE)) == 5


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_a_run_with_a_prefix_one_sample_and_images_as_input(project, output_format):
    (project.path / "in").mkdir()
    (project.path / "in/a.png").write_bytes(picture("red"))
    (project.path / "in/rows.jsonl").write_text('{"q": "SAY=[4]", "image": "a.png"}\n{"q": "no image"}')
    first = {"output": "first", "output_prefix": "x_", "sampling": {"json_schema": {}}, "format": output_format}
    project.write(input="in", engine=ECHO, max_error_rate=0.5, **first)
    project.run_without_ray()
    rows = project.results(input="first", prompt="{{ x_parsed[0] }}", engine=ECHO, explode="x_samples")
    assert texts(rows) == ["[red] 4", "upstream"] and rows[0]["x_sample_index"] == 0


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_exploding_a_column_of_plain_values(project, output_format):
    project.results(rows=[{"q": ["a", "b"]}, {"q": []}, {"q": ["c"]}], format=output_format)
    (project.path / "made").mkdir()
    hpcbatch.Run(project.out).export(f"made/rows.{output_format}")
    rows = project.results(input="made", explode="q", keep_columns=["q", "q_index"])
    assert texts(rows) == ["Q: a", "Q: b", "missing_column", "Q: c"]
    assert [row.get("q_index") for row in rows] == [0, 1, None, 0]


@pytest.mark.ray
def test_an_earlier_runs_errors_do_not_count_against_the_error_rate(project):
    project.write(questions(400, REFUSE=range(300)), output="first", max_error_rate=1)
    project.run_without_ray()
    project.write(**JUDGE)
    assert "400 rows, 300 skipped" in project.cli("run")


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "theirs", **body}}


def asking(custom_id, text, **body):
    return request(custom_id, messages=[{"role": "user", "content": text}], **body)


def batch_output(project, lines, **settings):
    project.results(rows=lines, prompt=None, engine=ECHO, **settings)
    hpcbatch.Run(project.out).export("answers.jsonl", format="openai")
    found = [json.loads(line) for line in (project.path / "answers.jsonl").read_text().splitlines()]
    assert [line["custom_id"] for line in found] == [line["custom_id"] for line in lines]
    return found


def test_a_chat_batch_honours_each_lines_parameters(project):
    from openai.types.chat import ChatCompletion

    schema = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": {"type": "integer"}}}
    lines = [
        asking("short", "a b c", max_completion_tokens=2, temperature=0.1, stop="x", seed=9, user="me", stream=False),
        asking("two", "a b", n=2, logprobs=True, top_logprobs=1),
        asking("json", "SAY=4", response_format=schema),
        asking("cut", 'SAY={"a": 1}', response_format={"type": "json_object"}, max_tokens=1),
        asking("tool", "a", tools=[{"type": "function", "function": {"name": "add"}}], reasoning_effort="low"),
        asking("typo", "a", temprature=1),
        request("other", "/v1/moderations", input="a"),
    ]
    *good, typo, other = batch_output(project, lines, sampling={"temperature": 0.7})
    short, two, json_line, cut, tool = (ChatCompletion.model_validate(line["response"]["body"]) for line in good)
    assert all(line["error"] is None and line["response"]["status_code"] == 200 for line in good)
    assert (short.choices[0].message.content, short.choices[0].finish_reason, short.usage.total_tokens) == (
        "a b",
        "length",
        3,
    )
    assert (Echo.requests[0].sampling, Echo.requests[0].seed) == (
        {"temperature": 0.1, "max_tokens": 2, "stop": ["x"]},
        9,
    )
    assert Echo.requests[1].sampling == {"temperature": 0.7, "logprobs": 1}
    assert [entry.token for entry in two.choices[1].logprobs.content] == ["a", "b"]
    assert (two.usage.prompt_tokens, two.usage.completion_tokens) == (1, 4)
    assert (json_line.choices[0].message.content, project.exported()[2]["parsed"]) == ("4", 4)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ('{"a":', "length")
    assert (tool.choices[0].message.tool_calls[0].function.name, tool.choices[0].finish_reason) == ("add", "tool_calls")
    assert Echo.requests[-1].chat_template_kwargs == {"reasoning_effort": "low"}
    assert (
        typo["response"] is None
        and "'temprature' cannot be honoured. Did you mean 'temperature'?" in typo["error"]["message"]
    )
    assert other["error"]["code"] == "bad_prompt"


def test_batches_of_completions_and_of_embeddings(project):
    from openai.types import Completion, CreateEmbeddingResponse

    [line] = batch_output(project, [request("a", "/v1/completions", prompt=["one", "two"], n=2, logprobs=0)])
    completion = Completion.model_validate(line["response"]["body"])
    assert [choice.text for choice in completion.choices] == ["one", "one", "two", "two"]
    assert completion.usage.prompt_tokens == 2 and completion.choices[2].logprobs.tokens == ["two"]

    lines = [request("a", "/v1/embeddings", input=["a", "bb"])]
    lines += [request("b", "/v1/embeddings", input="a", dimensions=2, encoding_format="base64")]
    several, packed = (line["response"]["body"] for line in batch_output(project, lines, task="embed"))
    assert [each.embedding for each in CreateEmbeddingResponse.model_validate(several).data] == [[3, 4, 1], [3, 4, 2]]
    assert struct.unpack("<2f", base64.b64decode(packed["data"][0]["embedding"])) == pytest.approx((0.6, 0.8))


def test_a_batch_of_vllms_score_and_rerank_requests(project):
    lines = [
        request("one", "/v1/score", text_1="q", text_2="four"),
        request("each", "/score", queries=["q", "r"], documents=["a", "bb"]),
        request("ranked", "/v1/rerank", query="q", documents=["bb", "a", "ccc"], top_n=2),
        request("odd", "/v1/score", text_1=["q", "r"], text_2=["a", "b", "c"]),
    ]
    *good, odd = batch_output(project, lines, max_error_rate=1)
    one, each, ranked = (line["response"]["body"] for line in good)
    assert one["data"] == [{"index": 0, "object": "score", "score": 4}] and each["usage"]["total_tokens"] == 4
    assert [(asked.text, asked.document) for asked in Echo.requests[1:3]] == [("q", "a"), ("r", "bb")]
    assert ranked["results"] == [
        {"index": 2, "relevance_score": 3, "document": {"text": "ccc"}},
        {"index": 0, "relevance_score": 2, "document": {"text": "bb"}},
    ]
    assert "2 queries for 3 documents" in odd["error"]["message"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (request("b", "/v1/embeddings", input="a"), "ask for the tasks chat and embed"),
        (asking("b", "a", model="other"), "names several models (other, theirs)"),
        (asking("b", "a", logprobs=True), "cannot do 'logprobs'"),
    ],
)
def test_a_batch_that_one_job_cannot_serve(project, second, message):
    assert message in project.refusal(rows=[asking("a", "a"), second], prompt=None)


@pytest.mark.parametrize("name", sorted({path.stem for path in (ROOT / "examples").glob("*.yaml")} - {"choices"}))
def test_each_example_runs_on_an_echo(project, examples, name):
    def run(example, **overrides):
        job = hpcbatch.load_job(f"{example}.yaml", {"engine": {"name": ECHO}, "on_overflow": None} | overrides)
        project.write(**{"prompt": None} | job.model_dump(mode="json", exclude_defaults=True))
        return project.run_without_ray()

    if name == "judge":
        run("synthetic")
    finished = run(name, **{"sampling.json_schema": None})
    assert (finished.status().state, finished.status().rows_failed, finished.verify().ok) == ("done", 0, True)


def test_a_judge_takes_neither_the_first_runs_settings_nor_what_is_left_of_its_images(project):
    rows = [{"prompt": "a b", "sampling_params": {"n": 2, "max_tokens": 2}, "image": data_uri("red")}]
    project.write(rows, output="first", prompt=None, engine=ECHO)
    project.run_without_ray()
    found = project.results(**JUDGE, explode="samples")
    assert texts(found, "j_") == ["Judge [red] a"] * 2 and "j_samples" not in found[0]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_explode_keeps_a_column_that_an_item_hides(project, name):
    rows = [{"id": "doc", "asks": [{"id": "first", "q": "a"}]}]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    [row] = project.results(rows=rows, input=name, explode="asks")
    assert (row["parent_id"], row["id"], row["ask_index"]) == ("doc", "first", 0)
