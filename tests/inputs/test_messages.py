"""Conversations as data sets hold them reach the model as their authors meant, or the user is told."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_engine import Echo
from support import ECHO, MODEL, picture, texts

import hpcbatch

# Like the templates of Qwen, Phi, GLM and DeepSeek, it passes over a role that it does not know.
STRICT = """{%- for m in messages -%}
{%- if m.role == "assistant" and "tool_calls" in m -%}
<assistant>{{ m.reasoning_content or "" }}
{%- for c in m.tool_calls %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor -%}
</assistant>
{%- elif m.role in ("system", "user", "assistant", "tool") -%}
<{{ m.role }}>{{ m.content }}</{{ m.role }}>
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}<assistant>{% endif -%}"""
TOKENS = {"model": MODEL, "engine": "fake_engine:TokenEcho", "prompt": None}
ANOTHER_TURN = TOKENS | {"chat_template_kwargs": {"add_generation_prompt": True}}  # even after the assistant's
FISH = [{"role": "user", "content": "Name a fish."}]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(arguments, **more):
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return says("assistant", None, tool_calls=[call]) | more


def sent(project, **settings):
    """The messages that the engine got, for each row that reached it."""
    project.results(engine=ECHO, **{"prompt": None} | settings)
    return [request.messages for request in Echo.requests]


def notes(cli):
    return " ".join(json.loads(cli("check", "--json"))["notes"])


@pytest.mark.model
def test_the_prompts_of_a_template_that_knows_few_roles(project, model):
    user, high = says("user", "Q"), says("tool", "high", tool_call_id="c1")
    called = "<user>Q</user><assistant>{}<call>tide {}</call></assistant><tool>{}</tool>".format
    expected = [
        ([says("developer", "D"), user], "<system>D</system><user>Q</user>"),
        ([says("system", "S"), user, says("developer", "D")], "<system>S\n\nD</system><user>Q</user>"),
        (
            [says("human", "Q"), says("GPT", "A"), says("User", "R")],
            "<user>Q</user><assistant>A</assistant><user>R</user>",
        ),
        ([user, says("assistant", "A", tool_calls=[])], "<user>Q</user><assistant>A</assistant>"),
        ([user, says("assistant", None)], "<user>Q</user><assistant></assistant>"),
        ([user, says("assistant", None, refusal="No.")], "<user>Q</user><assistant>No.</assistant>"),
        ([user, calls('{"a": 1}', reasoning="R"), high], called("R", '{"a": 1}', "high")),
        ([user, calls({"a": None}, reasoning_content="R"), high], called("R", '{"a": null}', "high")),
        ([user, calls(""), says("tool", {"é": 6})], called("", "{}", '{"é": 6}')),
        ([user, calls(None), says("tool", [{"a": 1}, 2])], called("", "{}", '[{"a": 1}, 2]')),
    ]
    found = project.results(rows=[{"messages": each} for each, _ in expected], chat_template=STRICT, **ANOTHER_TURN)
    assert texts(found) == [f"{prompt}<assistant>" for _, prompt in expected]


@pytest.mark.model
def test_a_message_that_does_not_reach_the_prompt_makes_an_error_row(project, model):
    user = says("user", "Q")
    rows = [[user, says("narrator", "Q")], [user, calls("{}", content="Let me look.")], [user, says("narrator", " ")]]
    found = project.results(rows=[{"messages": each} for each in rows], chat_template=STRICT, **ANOTHER_TURN)
    assert texts(found) == ["bad_prompt", "bad_prompt", "<user>Q</user><assistant>"]
    assert "leaves out the text of message 2 (role 'narrator')" in found[0]["error"]["message"]

    [row] = project.results(rows=[{"messages": [user, calls("{}"), says("tool", "high")]}], **TOKENS)
    assert "leaves out a tool call of message 2" in row["error"]["message"], "SmolLM2's template shows no calls"

    only_last = "{{ messages[-1].content | tojson }}"
    assert texts(project.results(rows=[{"prompt": 'a "b"'}], chat_template=only_last, **TOKENS)) == ['"a \\"b\\""']
    assert texts(project.results(chat_template=only_last, system="a", **TOKENS)) == ["bad_prompt"]


@pytest.mark.model
def test_templates_that_need_arguments_as_text_or_have_roles_of_their_own(project, model):
    template = """{% for m in messages %}{{ 'H' if m.role == "human" }}{{ m.content }}
        {%- for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %}"""
    rows = [{"messages": [says("human", "Q"), calls(each)]} for each in ({"a": "é"}, '{"a":1}')]
    found = project.results(rows=rows, chat_template=template, **ANOTHER_TURN)
    assert texts(found) == ['HQtide{"a": "é"}', 'HQtide{"a":1}']


@pytest.mark.model
def test_a_last_message_of_the_assistant_is_continued_or_replaced_as_the_job_says(project, cli, model):
    rows = [{"messages": [*FISH, says("assistant", '{"fish": [')]}, {"messages": FISH}]
    project.write(rows, **TOKENS)
    assert "set replace_final_message: true" in cli("check", code=2)
    assert "write chat_template_kwargs" in cli("check", "--set", "continue_final_message=true", code=2)
    continued, fresh = texts(project.results(chat_template_kwargs={"continue_final_message": True}, **TOKENS))
    assert continued.endswith('<|im_start|>assistant\n{"fish": [') and fresh.endswith("<|im_start|>assistant\n")
    assert texts(project.results(replace_final_message=True, **TOKENS)) == [fresh, fresh]


@pytest.mark.model
def test_text_that_starts_with_the_bos_token(project, embedding_model):
    from transformers import AutoTokenizer

    job = TOKENS | {"model": str(project.path / "model"), "task": "complete", "rows": [{"text": "[CLS] a"}]}
    AutoTokenizer.from_pretrained(embedding_model, bos_token="[CLS]").save_pretrained(job["model"])
    for name in ("config.json", "model.safetensors"):
        (project.path / "model" / name).write_text("{}")
    assert texts(project.results(**job)) == ["[CLS] a [SEP]"]
    assert texts(project.results(add_special_tokens=False, **job)) == ["[CLS] a"]


@pytest.mark.parametrize(
    "row",
    [
        {"id": "a1", "conversations": [{"from": "human", "value": "Name a fish."}]},
        {"Conversation": [{"role": "prompter", "text": "Name a fish."}]},
        {"chat": {"role": ["USER"], "content": ["Name a fish."]}},
        {"dialogue": json.dumps(FISH)},
    ],
)
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_other_names_for_the_column_and_its_keys(project, cli, row, name):
    pq.write_table(pa.Table.from_pylist([row]), project.path / "rows.parquet")
    assert sent(project, rows=[row], input=name) == [FISH]
    cli("init", "--force", "--input", name)
    assert project.job.prompt is None


def test_a_transcript_is_no_conversation_and_a_prompt_comes_first(project, cli):
    assert "--prompt '{{ dialogue }}'" in project.refusal(rows=[{"dialogue": "Ann: Hi"}], prompt=None)
    assert sent(project, rows=[{"prompt": "Hi", "conversations": FISH}]) == [[says("user", "Hi")]]
    assert "both a 'prompt' and the messages in 'conversations'" in cli("check", "--restart", code=2)
    cli("check", "--restart", "--prompt", "{{ prompt }}")


def test_older_shapes_of_tool_calls(project):
    function = {"name": "tide", "arguments": {"port": "Brest"}}
    sharegpt = [("human", "Q"), ("function_call", json.dumps(function)), ("observation", "high")]
    legacy = [says("user", "Q"), says("assistant", None, function_call=function), says("function", "high")]
    rows = [{"messages": [{"from": role, "value": text} for role, text in sharegpt]}, {"messages": legacy}]
    call = {"role": "assistant", "tool_calls": [{"id": "call00200", "type": "function", "function": function}]}
    assert sent(project, rows=rows) == [[legacy[0], call, says("tool", "high", tool_call_id="call00200")]] * 2


@pytest.mark.parametrize("name", ["rows.parquet", "exported.jsonl"])
def test_nulls_that_arrow_added_to_arguments_are_dropped(project, name):
    arguments = [{"port": "Brest"}, {"day": {"of": 1}}]
    table = pa.Table.from_pylist([{"messages": [*FISH, calls(each), *FISH]} for each in arguments])
    pq.write_table(table, project.path / "rows.parquet")
    (project.path / "exported.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    assert [each[1]["tool_calls"][0]["function"]["arguments"] for each in sent(project, input=name)] == arguments


@pytest.mark.parametrize("via_parquet", [False, True])
def test_messages_in_a_csv_file_that_pandas_wrote(project, via_parquet):
    chats = [FISH, [says("system", "Be\nbrief."), says("user", 'It\'s a "bird"?')]]
    frame = pd.DataFrame({"messages": chats})
    (pa.Table.from_pandas(frame).to_pandas() if via_parquet else frame).to_csv(project.path / "rows.csv")
    assert sent(project, input="rows.csv") == chats


@pytest.mark.lengthy
@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
def test_the_json_feature_of_datasets(project, output_format):
    import datasets

    chats = [FISH, [says("user", [{"type": "text", "text": "Name a bird."}])]]
    features = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    datasets.Dataset.from_dict({"messages": chats}, features).to_parquet(project.path / "rows.parquet")
    assert sent(project, input="rows.parquet", format=output_format) == chats
    assert [row["messages"] for row in project.exported()] == chats
    hpcbatch.Run(project.out).export("all.parquet")
    assert sent(project, input="all.parquet", output_prefix="new_") == chats


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        ("Hi", "message 2 should be an object with a role and content, not 'Hi'"),
        (says("user", None), "message 2 (role 'user') has no content"),
        ({"role": "assistant", "body": "Hi"}, "message 2 (role 'assistant') has no content"),
        (
            says("user", [{"type": "file"}]),
            "message 2 has a part that is not of the type text, image_url or input_audio",
        ),
        (says("assistant", "", tool_calls=[{"id": "c"}]), "message 2 has a tool call without a function's name"),
    ],
)
def test_an_error_row_names_the_message(project, second, complaint):
    [row] = project.results(rows=[{"messages": [*FISH, second]}], prompt=None)
    assert complaint in row["error"]["message"]


def test_notes_name_columns_that_are_not_used(project, cli):
    project.write([{"system": "Dutch.", "messages": FISH, "max_tokens": 5, "temperature": 0}], prompt=None, engine=ECHO)
    said = notes(cli)
    assert "'max_tokens', 'temperature' do not change the sampling" in said and "'system' is the system message" in said

    row = {"img": {"bytes": picture("red")}, "q": "Colour?", "url": "https://example.org/", "hash": b"\x00\x01"}
    pq.write_table(pa.Table.from_pylist([row]), project.path / "rows.parquet")
    project.write(input="rows.parquet", output="other", engine=ECHO)
    assert "--set image_column=img" in cli("check", code=2)
    cli("check", "--set", "image_column=false")
    assert texts(project.results(input="rows.parquet", engine=ECHO, image_column="img")) == ["[red] Q: Colour?"]


def batch_line(url="/v1/chat/completions", **body):
    return {"custom_id": "r", "method": "POST", "url": url, "body": {"model": "none", **body}}


def test_parameters_of_batch_lines(project):
    tools = [{"type": "function", "function": {"name": name}} for name in ("a", "b")]
    extras = [{"parallel_tool_calls": False, "tools": tools}, {"verbosity": "low"}, {"guided_choice": ["cod"]}]
    extras += [{"include_stop_str_in_output": True}, {"functions": [{"name": "a"}], "function_call": {"name": "a"}}]
    rows = [batch_line(messages=[says("user", "cod")], **each) for each in extras]
    found = project.results(rows=rows, prompt=None, engine=ECHO)
    assert texts(found) == ["cod"] * 5 and [call["name"] for call in found[0]["tool_calls"]] == ["a"]
    single, verbose, guided, stopping, legacy = Echo.requests
    assert not single.parallel_tool_calls and verbose.chat_template_kwargs == {"verbosity": "low"}
    assert (guided.sampling, stopping.sampling) == ({"choice": ["cod"]}, extras[3])
    assert (legacy.tools, legacy.tool_choice) == (tools[:1], "a")


@pytest.mark.lengthy
def test_a_batch_for_the_responses_api_is_answered_in_its_shape(project):
    from openai.types.responses import Response

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
        {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "high"},
    ]
    tool = {"type": "function", "name": "tide", "parameters": {"type": "object"}, "strict": False}
    schema = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "array"}}}
    bodies = [{"input": "Name a fish.", "instructions": "Be brief.", "max_output_tokens": 4}]
    bodies += [{"input": items, "tools": [tool]}, {"input": "SAY=[1]", "text": schema}]
    bodies += [{"input": "a", "previous_response_id": "r0"}, {"input": "a", "tools": [{"type": "web_search"}]}]
    rows = [batch_line("/v1/responses", **body) for body in bodies]
    asked = sent(project, rows=rows, keep_columns=["body"])
    assert asked[0] == [says("system", "Be brief."), *FISH]
    call = calls("{}")["tool_calls"]
    assert asked[1][1:] == [
        {"role": "assistant", "reasoning": "Look.", "tool_calls": call},
        says("tool", "high", tool_call_id="c1"),
    ]

    hpcbatch.Run(project.out).export("output.jsonl", format="openai")
    lines = [json.loads(line) for line in (project.path / "output.jsonl").read_text().splitlines()]
    cut, called, parsed = (Response.model_validate(line["response"]["body"]) for line in lines[:3])
    assert (cut.output_text, cut.status, cut.usage.output_tokens) == ("Be brief. | Name", "incomplete", 4)
    assert (called.output[-1].name, parsed.output_text) == ("tide", "[1]")
    assert "previous_response_id" in lines[3]["error"]["message"] and "web_search" in lines[4]["error"]["message"]
