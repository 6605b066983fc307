"""The manual's job files, commands and links are valid, and so is the help for editors and shells."""

import ast
import json
import re
import shlex
import subprocess

import jsonschema
import pytest
import yaml
from support import ROOT

import hpcbatch
from hpcbatch.cli import app
from hpcbatch.spec.job import all_keys
from hpcbatch.spec.loading import build_job
from hpcbatch.spec.loading.yaml_files import read_settings
from hpcbatch.spec.reference import json_schema

PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
LEAST_JOB = {"input": "rows.jsonl", "output": "out", "model": "m"}
SCHEMA = jsonschema.Draft202012Validator(json_schema())


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def prose(text):
    return re.sub(r"(?ms)^```.*?^```", "", text)


def commands(text):
    lines = [line for block in blocks(text, "sh") for line in block.replace("\\\n", " ").splitlines()]
    lines += [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(text))]
    for found in filter(None, (re.search(r"(?:^|srun .*|&& )hpcbatch ((?:'[^']*'|[^>|])+)", line) for line in lines)):
        yield [word.strip("[]") for word in shlex.split(found[1], comments=True)]


@pytest.mark.parametrize("page", PAGES)
def test_job_files(page, tmp_path):
    for block in blocks(PAGES[page], "yaml"):
        (tmp_path / "job.yaml").write_text(block)
        settings = read_settings(tmp_path / "job.yaml", "job file", "")
        build_job(LEAST_JOB | settings, {})
        SCHEMA.validate(settings)


@pytest.mark.parametrize("page", PAGES)
def test_commands(page):
    for words in commands(PAGES[page]):
        assert words[0] in app, words
        if len(words) > 1:
            _, arguments, _ = app.parse_args(words, exit_on_error=False, print_error=False)
            overrides = flags.overrides() if (flags := arguments.kwargs.get("flags")) else {}
            build_job(LEAST_JOB, {key: value for key, value in overrides.items() if key != "KEY"})


@pytest.mark.parametrize("page", PAGES)
def test_links_keys_and_python(page):
    text = PAGES[page]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(text)):
        path = ((ROOT / page).parent / target if target else ROOT / page).resolve()
        assert path.exists(), target
        heads = re.findall(r"(?m)^#+ (.+)", prose(path.read_text())) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", head.lower()).replace(" ", "-") for head in heads]
    keys = re.findall(r"`((?:engine|slurm|node|container|timeouts|sampling|read)\.\w+)", prose(text))
    assert set(keys) - set(all_keys()) - {"slurm.json"} == set()
    for node in (node for block in blocks(text, "python") for node in ast.walk(ast.parse(block))):
        if isinstance(node, ast.Attribute) and (
            owner := {"hpcbatch": hpcbatch, "run": hpcbatch.Run}.get(ast.unparse(node.value))
        ):
            assert hasattr(owner, node.attr)


def test_every_command_and_page_is_in_the_manual():
    shown = {words[0] for text in PAGES.values() for words in commands(text)}
    assert {name for name in app if not name.startswith("-")} == shown
    assert all(f"]({page})" in PAGES["README.md"] for page in PAGES.keys() - {"README.md"})


def test_the_pages_made_from_the_code_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import write_docs

    for path, text in write_docs.pages().items():
        assert path.read_text() == text, "run: .venv/bin/python scripts/write_docs.py"
    sections = {key.partition(".")[0] for key in all_keys() if "." in key}
    assert [key for key in all_keys() if key not in sections and f"| `{key}`" not in PAGES["docs/job-file.md"]] == []


def test_the_schema_takes_what_hpcbatch_takes(project, cli):
    jsonschema.Draft202012Validator.check_schema(schema := json.loads(cli("schema")))
    assert "The longest answer" in schema["$defs"]["Sampling"]["properties"]["max_tokens"]["description"]
    for path in [*ROOT.glob("examples/*.yaml"), *ROOT.glob("slurm/sites/*.yaml")]:
        SCHEMA.validate(read_settings(path, "job file", ""))
    short = "{engine: vllm, input: [a, b], system: , sampling: {logprobs: true, stop: x}, env: {A: 1},"
    short += " slurm: {time: 60, nodes: 2-8, exclude: [a], gpu_memory: 80GB, mem: }}"
    SCHEMA.validate(yaml.safe_load(short))
    build_job(LEAST_JOB | yaml.safe_load(short), {})
    for wrong in ("promt: a", "slurm: {node: 1}", "engine: {tp: 0}", "sampling: {top_p: 2}", "task: sing"):
        assert not SCHEMA.is_valid(yaml.safe_load(wrong)), wrong


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("sta", ["status"]), ("submit --gpus-p", ["--gpus-per-node"]), ("logs out --fo", ["--follow"])],
)
def test_completion_in_bash(project, cli, typed, offered):
    script = f"""{cli("completion", "bash")}
        COMP_WORDS=(hpcbatch {typed}); COMP_CWORD={len(typed.split())}
        spec=$(complete -p hpcbatch); spec=${{spec#*-F }}; ${{spec%% *}}; echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(["/bin/bash"], input=script, capture_output=True, text=True).stdout.split() == offered
