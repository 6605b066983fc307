"""The openai engine, against a server of our own on the loopback address."""

import asyncio
import email.utils
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import data_uri, questions, snapshot, texts

from hpcbatch.engines import Completion, EngineConfig, EngineUnavailableError, Request, RowError
from hpcbatch.engines.openai import OpenAIEngine

KEY = "sk-test-0123456789"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            made.seen.append((time.monotonic(), self.path, self.headers["Authorization"], body))
            prompt = str(body["messages"][-1]["content"] if "messages" in body else "")
            reply = {
                "choices": [{"message": {"content": prompt.upper()}, "finish_reason": "length"}],
                "usage": {"prompt_tokens": 5, "completion_tokens": 2},
            }
            status, text, headers = made.script.pop(0) if made.script else (200, json.dumps(reply), {})
            if made.decide:
                status, text = made.decide(prompt) or (status, text)
            if "REFUSE" in prompt:
                status, text = 400, f"not for {self.headers['Authorization']}"
            self.send_response_only(status)
            for name, value in {"Content-Length": len(text), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text.encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    made = Server(("127.0.0.1", 0), Handler)
    made.script, made.seen, made.url = [], [], f"http://127.0.0.1:{made.server_port}/v1"
    made.decide = None
    threading.Thread(target=made.serve_forever, args=(0.02,), daemon=True).start()
    yield made
    made.shutdown()
    made.server_close()


def ask(server, **args):
    async def session():
        engine = OpenAIEngine(EngineConfig(model="m", url=server.url, args=args))
        await engine.start()
        try:
            messages = [{"role": "user", "content": "hi"}]
            return await engine.generate(Request(sampling={"max_tokens": 9}, seed=7, messages=messages))
        finally:
            await engine.close()

    return asyncio.run(session())


def test_the_request_and_its_answer(server):
    assert ask(server, extra_body={"user": "me"}) == Completion("HI", "length", 5, 2)
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "seed": 7, "max_tokens": 9, "user": "me"}
    assert server.seen[0][1:] == ("/v1/chat/completions", f"Bearer {KEY}", body)


@pytest.mark.parametrize(
    "headers",
    [{"Retry-After": "2"}, {"Retry-After": email.utils.formatdate(1002), "Date": email.utils.formatdate(1000)}],
)
@pytest.mark.lengthy
def test_retry_after_is_honoured(server, headers):
    server.script = [(429, "slow down", headers)]
    assert ask(server).text == "HI"
    assert server.seen[1][0] - server.seen[0][0] >= 2


def test_passing_faults_are_retried_with_growing_pauses(server):
    server.script = [(500, "oops", {}), (200, "<html>", {})]
    assert ask(server).text == "HI"
    first, second, third = (seen[0] for seen in server.seen)
    assert second - first >= 0.5 and third - second >= 1


@pytest.mark.parametrize(
    ("status", "error", "message", "calls"),
    [
        (503, EngineUnavailableError, "no answer in 2 tries", 2),
        (500, RuntimeError, "no answer in 2 tries", 2),
        (401, EngineUnavailableError, r"the key in \$OPENAI_API_KEY", 1),
        (400, RowError, "HTTP 400", 1),
    ],
)
def test_who_is_to_blame(server, status, error, message, calls):
    server.script = [(status, f"bad {KEY}", {})] * 5
    with pytest.raises(error, match=message) as caught:
        ask(server, max_retries=1)
    assert len(server.seen) == calls and KEY not in str(caught.value)


def test_a_prompt_over_the_context_is_too_long(server):
    server.script = [(400, "This model's maximum context length is 8 tokens", {})]
    with pytest.raises(RowError) as caught:
        ask(server)
    assert caught.value.kind == "too_long"


@pytest.mark.ray
def test_a_whole_run_blames_no_row_for_the_server_and_never_saves_the_key(server, project):
    engine = {"name": "openai", "url": server.url, "args": {"max_retries": 0}}
    project.write(questions(30, REFUSE=[4]), engine=engine)
    server.script = [(503, f"down {KEY}", {})] * 30
    assert "Check that the server is up" in project.cli("run", code=1)
    assert project.status()["errors"].keys() <= {"refused"}

    server.script.clear()
    project.cli("run")
    rows = project.exported()
    assert rows.pop(4)["error"] == {"kind": "refused", "message": "rows.jsonl, line 5: HTTP 400: not for Bearer [key]"}
    assert all(row["generated_text"] == f"Q: QUESTION {row['id']}" for row in rows)
    assert not any(KEY.encode() in (content or b"") for content in snapshot(project.out).values())


def test_images_tools_schemas_and_logprobs_in_the_servers_own_terms(server, project):
    scores = {"content": [{"token": "4", "logprob": -0.5, "top_logprobs": [{"token": "5", "logprob": -2}]}]}
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    choices = [
        {"message": {"content": "4", "reasoning_content": "Hm."}, "logprobs": scores},
        {"message": {"content": None, "tool_calls": [call]}, "finish_reason": "tool_calls"},
    ]
    server.script = [(200, json.dumps({"choices": [choice]}), {}) for choice in choices]
    image = {"type": "image_url", "image_url": {"url": data_uri("red"), "detail": "low"}}
    rows = [{"messages": [{"role": "user", "content": [image]}]}]
    rows += [{"prompt": "Add", "tools": [{"name": "add"}], "tool_choice": "add"}]
    job = {"engine": {"name": "openai", "url": server.url}, "reasoning_parser": "server", "prompt": None}
    sampling = {"json_schema": {"type": "integer"}, "logprobs": 1}
    seen, called = project.results(rows=rows, sampling=sampling, shard_rows=1, **job)

    first, second = (each[3] for each in server.seen)
    assert (first["messages"], first["logprobs"], first["top_logprobs"]) == (rows[0]["messages"], True, 1)
    assert first["response_format"]["json_schema"]["schema"] == {"type": "integer"}
    assert second["tool_choice"] == {"type": "function", "function": {"name": "add"}}
    assert (seen["parsed"], seen["reasoning"], seen["logprobs"][0]["top_logprobs"][0]["token"]) == (4, "Hm.", "5")
    assert (called["tool_calls"], called["error"]) == ([call["function"]], None)


@pytest.mark.parametrize(
    ("task", "reply", "path", "key", "expected"),
    [
        ("complete", {"choices": [{"text": "upon"}]}, "/v1/completions", "prompt", {"generated_text": "upon"}),
        ("embed", {"data": [{"embedding": [0.5, 1]}]}, "/v1/embeddings", "input", {"embedding": [0.5, 1]}),
    ],
)
def test_the_other_tasks(server, project, task, reply, path, key, expected):
    server.script = [(200, json.dumps(reply), {})] * 2
    job = {"task": task, "prompt": None, "engine": {"name": "openai", "url": server.url}}
    [row] = project.results("rows.txt", "Once", **job, sampling={"max_tokens": 99} if task == "complete" else {})
    if task == "complete":
        assert "after 16 tokens" in project.refusal(input="rows.txt", **job)
    assert (server.seen[-1][1], server.seen[-1][3][key]) == (path, "Once") and expected.items() <= row.items()


def complaint(message):
    return 400, json.dumps({"error": {"message": message, "type": "invalid_request_error"}}), {}


def ending(reason):
    return 200, json.dumps({"choices": [{"message": {"content": "Par"}, "finish_reason": reason}]}), {}


def run_on(server, project, count=1, **settings):
    engine = {"name": "openai", "url": server.url, "max_in_flight": 1}
    return project.results(rows=questions(count), engine=engine, shard_rows=1, **settings)


def test_a_reasoning_model_gets_max_completion_tokens(server, project):
    said = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    server.script = [complaint(said)]
    assert [row["error"] for row in run_on(server, project, 2, sampling={"max_tokens": 9})] == [None, None]
    limits = [(body.get("max_tokens"), body.get("max_completion_tokens")) for *_, body in server.seen]
    assert limits == [(9, None), (None, 9), (None, 9)]


def test_a_schema_is_strict_unless_the_server_cannot_enforce_it(server, project):
    server.script = [complaint("Invalid schema for response_format 'answer': 'additionalProperties' is required")]
    found = run_on(server, project, 2, sampling={"json_schema": {"type": "array"}})
    assert [body["response_format"]["json_schema"].get("strict") for *_, body in server.seen] == [True, None, None]
    assert [row["error"]["kind"] for row in found] == ["bad_output"] * 2


def test_an_answer_that_the_server_cut_short_is_no_answer(server, project):
    server.script = [ending("content_filter"), ending("abort"), ending("stop"), *[ending("error")] * 3]
    filtered, retried, failed = run_on(server, project, 3, sampling={"seed": "random"})
    assert (filtered["error"]["kind"], retried["generated_text"], failed["error"]["kind"]) == (
        "refused",
        "Par",
        "refused",
    )
    assert "content_filter" in filtered["error"]["message"]
    assert len(server.seen) == 6 and not any("seed" in body for *_, body in server.seen)


def test_each_shape_of_reply_that_servers_send(server, project):
    call = {"name": "add", "arguments": {"a": 1}}
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    shapes = [
        ({"content": "Six.", "reasoning": "Hm."}, "stop", ("Six.", "Hm.")),
        ({"content": "Six.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]}, "eos", ("Six.", "Hm.")),
        ({"content": [thought, {"type": "text", "text": "Six."}]}, "STOP", ("Six.", "Hm.")),
        ({"content": "<think>\nHm.\n</think>\n\nSix."}, None, ("Six.", "Hm.")),
        ({"content": "Hm.\n</think>\n\nSix."}, "stop", ("Six.", "Hm.")),
        ({"content": "Write </think> there."}, "stop", ("Write </think> there.", None)),
        ({"content": ""}, "stop", ("", None)),
        ({"content": None, "reasoning_content": "It is six."}, "stop", ("bad_output", "It is six.")),
        ({"content": "", "reasoning_content": "It is six."}, "stop", ("bad_output", "It is six.")),
        ({}, "stop", ("bad_output", None)),
        ({"content": None, "reasoning_content": "Hm"}, "max_tokens", ("length", "Hm")),
        ({"content": None, "tool_calls": [{"function": call}]}, "tool_use", ("", None)),
    ]
    choices = ({"message": {"role": "assistant"} | message, "finish_reason": end} for message, end, _ in shapes)
    server.script = [(200, json.dumps({"choices": [choice]}), {}) for choice in choices]
    rows = run_on(server, project, len(shapes), tools=[{"name": "add"}])
    assert [(text, row["reasoning"]) for text, row in zip(texts(rows), rows, strict=True)] == [
        each[2] for each in shapes
    ]
    assert {row["finish_reason"] for row in rows[:7]} == {"stop"}
    assert rows[-1]["tool_calls"] == [{"name": "add", "arguments": '{"a": 1}'}]


@pytest.fixture
def _short_pauses(monkeypatch):
    monkeypatch.setattr("hpcbatch.engines.openai._LONGEST_BACKOFF", 0.05)


@pytest.mark.usefixtures("_short_pauses")
def test_a_server_that_takes_few_requests_at_once_slows_the_run_and_does_not_end_it(server, project):
    room = threading.Semaphore(2)

    def decide(prompt):
        if not room.acquire(blocking=False):
            return 429, "slow down"
        time.sleep(0.01)
        return room.release()

    server.decide = decide
    rows = project.results(rows=questions(120), engine={"name": "openai", "url": server.url}, shard_rows=120)
    assert texts(rows) == [f"Q: QUESTION {n}" for n in range(120)]


@pytest.mark.usefixtures("_short_pauses")
def test_a_row_that_alone_gets_no_answer_is_an_error_row(server, project):
    replies = {"HUGE": (429, "Request too large for tokens per min"), "SLOW": (504, "timed out")}
    server.decide = lambda prompt: replies.get(prompt.split()[-1])
    engine = {"name": "openai", "url": server.url}
    rows = project.results(rows=questions(3, HUGE=[0], SLOW=[1]), engine=engine)
    assert texts(rows) == ["too_long", "refused", "Q: QUESTION 2"]

    server.script = [(200, '{"error": {"code": 502, "message": "the provider is down"}}', {})]
    assert ask(server).text == "HI"


@pytest.mark.lengthy
def test_a_program_uses_both_endpoints(project, server):
    (project.path / "solve.py").write_text(
        "async def solve(row, llm):\n"
        "    return {'said': [(await llm.complete('raw')).text, (await llm.chat('hi')).text]}\n"
    )
    server.script = [(200, json.dumps({"choices": [{"text": "RAW", "finish_reason": "stop"}]}), {})]
    engine = {"name": "openai", "url": server.url}
    [row] = project.results(rows=questions(1), prompt=None, program="solve.py:solve", engine=engine)
    assert row["said"] == ["RAW", "HI"] and [each[1] for each in server.seen] == [
        "/v1/completions",
        "/v1/chat/completions",
    ]


def test_score_goes_to_vllms_endpoint(project, server):
    server.script = [(200, json.dumps({"data": [{"score": 0.25}], "usage": {"prompt_tokens": 7}}), {})]
    job = {"task": "score", "document": "{{ id }}", "engine": {"name": "openai", "url": server.url}}
    [row] = project.results(rows=questions(1), **job)
    assert (row["score"], row["num_input_tokens"], server.seen[0][1]) == (0.25, 7, "/v1/score")
    assert server.seen[0][3] == {"model": "none", "text_1": "Q: question 0", "text_2": "0"}
    for task in ("classify", "loglikelihood"):
        assert f"cannot do '{task}'" in project.refusal(**job | {"task": task, "document": None})
