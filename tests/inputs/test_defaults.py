"""With default settings, the model is asked what the user meant, or the job is refused."""

import json

import pytest
from fake_engine import Echo
from support import ECHO, texts

import hpcbatch

QUESTION, ANSWER = {"role": "user", "content": "Name a fish."}, {"role": "assistant", "content": "Cod."}
TOKEN_ECHO = "fake_engine:TokenEcho"


def sent():
    return [[(each["role"], each["content"]) for each in request.messages] for request in Echo.requests]


def test_a_row_that_ends_with_an_answer_needs_a_decision(project, quick_cli):
    rows = [
        {"messages": [QUESTION, ANSWER]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "!"}]},
    ]
    project.write(rows, prompt=None, engine=ECHO)
    said = quick_cli("run", code=2)
    assert "replace_final_message: true" in said and "continue_final_message: true" in said
    quick_cli("run", "--set", "replace_final_message=true")
    assert sent() == [[("user", "Name a fish.")], [("user", "Hi")]]
    quick_cli("export", "out", "train.jsonl", "--format", "messages")
    assert len(json.loads((project.path / "train.jsonl").read_text().splitlines()[0])["messages"]) == 2
    quick_cli("run", "--restart", "--set", "chat_template_kwargs.continue_final_message=true")
    assert sent()[0][-1] == ("assistant", "Cod.")

    quick_cli("init", "--force", "--input", "rows.jsonl")
    assert project.job.replace_final_message


def test_one_such_row_among_many_is_an_error_row(project):
    rows = [{"messages": [QUESTION]}, {"messages": [QUESTION, ANSWER]}, {"messages": [ANSWER]}]
    assert texts(project.results(rows=rows, prompt=None, engine=ECHO))[1:] == ["bad_prompt"] * 2
    found = project.results(prompt=None, engine=ECHO, replace_final_message=True)
    assert texts(found) == ["Name a fish.", "Name a fish.", "bad_prompt"]


@pytest.mark.parametrize("task", ["chat", "complete", "embed"])
def test_a_prompt_of_only_empty_values_is_an_error_row(project, task):
    found = project.results("rows.csv", "id,a,b\n1,x,\n2,, \n", prompt="Rate {{ a }} {{ b }}", task=task, engine=ECHO)
    assert [row["error"] and row["error"]["kind"] for row in found] == [None, "missing_column"]


def test_other_ways_to_be_empty(project):
    rows = [{"prompt": " "}, {"messages": [QUESTION | {"content": ""}]}, {"prompt": "\n", "system": "Be brief."}]
    assert texts(project.results(rows=rows, prompt=None, engine=ECHO)) == ["missing_column"] * 3
    worded = "{% if q %}{{ q }}{% else %}Invent one.{% endif %}"
    assert texts(project.results(rows=[{"q": ""}], prompt=worded, engine=ECHO)) == ["Invent one."]


@pytest.mark.parametrize("column", ["system", "System Prompt"])
def test_a_system_column_is_used(project, column):
    own = [{"role": "system", "content": "Its own."}, QUESTION]
    rows = [{column: "In Dutch.", "prompt": "Hi"}, {column: "", "prompt": "Hi"}, {column: "No.", "messages": own}]
    assert texts(project.results(rows=rows, prompt=None, engine=ECHO)) == [
        "In Dutch. | Hi",
        "Hi",
        "Its own. | Name a fish.",
    ]
    project.write(rows[:1])
    assert texts(project.results(prompt="Q: {{ prompt }}", engine=ECHO)) == ["In Dutch. | Q: Hi"]
    assert sent() == [[("system", "In Dutch."), ("user", "Q: Hi")]]

    job = {"prompt": None, "engine": ECHO, "system": "The job's."}
    assert "--set system_column=false" in project.refusal(**job)
    assert texts(project.results(**job, system_column=False)) == ["The job's. | Hi"]
    printed = f"Rate {{{{ row['{column}'] }}}}"
    assert texts(project.results(prompt=printed, engine=ECHO)) == ["Rate In Dutch."]


def test_a_judge_does_not_get_the_first_runs_system_column(project):
    project.write([{"system": "In Dutch.", "q": "Hi"}], output="first", engine=ECHO)
    project.run_without_ray()
    found = project.results(input="first", prompt="Judge {{ q }}", output_prefix="j_", engine=ECHO)
    assert texts(found, "j_") == ["Judge Hi"]


def test_prompts_come_from_files_and_the_run_keeps_their_content(project, quick_cli):
    (project.path / "codebook.md").write_bytes('Codes:\r\n{% include "parts/a.txt" %}\r\n'.encode("utf-8-sig"))
    (project.path / "parts").mkdir()
    (project.path / "parts/a.txt").write_text("café\n")
    (project.path / "ask").write_text("{{ q }}  {%- include 'parts/a.txt' %}{% raw %}{% include 'x' %}{% endraw %}\n")
    project.write([{"q": "a"}, {"q": "b"}], system="codebook.md", prompt="ask", engine=ECHO, shard_rows=1)
    project.run_without_ray(shards=[0])
    (project.path / "parts/a.txt").write_text("tea")
    assert "system was 'Codes:" in quick_cli("run", code=2)
    assert "a.txt was edited" in quick_cli("resume", "out", "--reuse", code=2)
    assert "--ignore-edits" in quick_cli("resume", "out", code=2)
    quick_cli("resume", "out", "--ignore-edits")
    assert texts(project.exported()) == [f"Codes:\ncafé | {q}café{{% include 'x' %}}" for q in "ab"]


@pytest.mark.parametrize(
    ("system", "said"),
    [
        ("codebok.md", "cannot read"),
        ("{% include 'self.md' %}", "in a circle"),
        ("{% include q %}", "only by its name"),
    ],
)
def test_a_prompts_file_that_cannot_be_had_is_refused(project, system, said):
    (project.path / "self.md").write_text("{% include 'self.md' %}")
    assert said in project.refusal(rows=[{"q": "a"}], system=system)


def test_a_training_file_leaves_out_answers_that_were_cut_off(project, quick_cli):
    project.write([{"q": "a"}, {"q": "a b c"}], engine=ECHO, sampling={"max_tokens": 2})
    quick_cli("run")
    said = quick_cli("export", "out", "train.jsonl", "--format", "messages")
    assert "1 rows are left out, as their answers were cut off" in said and "Wrote 1 rows" in said
    assert hpcbatch.Run("out").export("train.jsonl", format="messages", include_truncated=True) == 2


def test_a_table_that_may_lack_its_header_is_refused(project, quick_cli):
    (project.path / "rows.csv").write_text("7,The first row is not a header\n8,Nor is this\n")
    project.write(input="rows.csv", prompt="{{ row }}", engine=ECHO)
    for command in (["run"], ["init", "--force", "--input", "rows.csv"]):
        assert "read.columns" in quick_cli(*command, code=2)
    assert "Done: 2 rows" in quick_cli("run", "--set", "read.columns=[id, text]")


@pytest.mark.model
@pytest.mark.parametrize("task", ["complete", "chat"])
def test_a_text_that_starts_with_bos_gets_no_second_one(project, model, task):
    from transformers import AutoTokenizer

    folder = project.path / "model"
    (tokenizer := AutoTokenizer.from_pretrained(model, add_bos_token=True)).save_pretrained(folder)
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(model / name)
    template = {"chat_template": "{{ bos_token }}{{ messages[0].content }}"} if task == "chat" else {}
    rows = [{"q": "Once"}, {"q": f"{tokenizer.bos_token}Once"}]
    found = project.results(rows=rows, prompt="{{ q }}", task=task, model="./model", engine=TOKEN_ECHO, **template)
    assert texts(found) == [f"{tokenizer.bos_token}Once"] * 2


def test_check_says_where_a_prompt_prints_one_empty_value_among_others(project, cli):
    project.write([{"q": "a", "hint": ""}, {"q": "b", "hint": "c"}], prompt="{{ q }} Hint: {{ hint }}")
    assert "In 1 of 2 sampled rows, the template prints an empty value" in cli("check")
