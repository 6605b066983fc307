"""A template that would take minutes, or all memory, for one row."""

import pytest
from support import MODEL, questions, texts

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    "template",
    [
        LOOPS,
        "{% for a in q * 999 %}{% for b in (q * 999) | map('upper') %}{% endfor %}{% endfor %}",
        "{% for n in [60] recursive %}{% if n %}{{ loop([n - 1, n - 1]) }}{% endif %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ q * 10 ** 11 }}",
    ],
    ids=["loops", "iterators", "calls", "power", "repetition"],
)
@pytest.mark.lengthy
def test_it_makes_an_error_row(project, template):
    rows = project.results(rows=questions(2), prompt="{{ q }}{% if id %}" + template + "{% endif %}")
    assert texts(rows) == ["question 0", "too_large"]


def test_ordinary_loops_keep_their_meaning(project):
    prompt = "{% for w in q.split() if w %}{{ loop.index }}/{{ loop.length }}{{ w * 2 }}{% else %}-{% endfor %}"
    assert texts(project.results(rows=[{"q": "a b"}, {"q": " "}], prompt=prompt)) == ["1/2aa2/2bb", "-"]


def test_check_names_the_limit(project, cli):
    project.write(questions(20_000), prompt="{{ q }}" + LOOPS)
    said = " ".join(cli("check", code=2).split())
    assert "21 of 21 sampled rows will be error rows" in said and "over 250,000 loop rounds and calls" in said


@pytest.mark.model
def test_a_chat_template_has_the_limit_too(project, model):
    template = "{{ messages[0].content }}{% if 'question 1' in messages[0].content | string %}" + LOOPS + "{% endif %}"
    settings = {"model": MODEL, "engine": "fake_engine:TokenEcho", "chat_template": template}
    good, bad = project.results(rows=questions(2), **settings)
    assert good["generated_text"] == "Q: question 0" and "over 2,000,000 loop rounds" in bad["error"]["message"]
