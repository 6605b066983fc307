"""`auto` on the real chat templates of the main families, as the trl package ships them.

Each answer is what the family's own template writes for one. The tokenizer is SmolLM2's, with the family's markers.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, chat_template, texts

import hpcbatch
from hpcbatch.engines import ToolCall
from hpcbatch.engines.models.chat_template import TemplateRenderer
from hpcbatch.engines.models.reasoning import REASONING_FORMATS
from hpcbatch.engines.models.resolve import reasoning_format
from hpcbatch.engines.models.tokenizer import make_encoder
from hpcbatch.engines.models.tokenizer_files import load_tokenizer
from hpcbatch.engines.models.tool_calls import TOOL_FORMATS
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.work import Model

pytestmark = pytest.mark.model

# The format of the reasoning, whether the model thinks by default, and what turns that off.
FAMILIES = {
    "qwen2_5": (None, "no", None),
    "qwen3": ("think", "yes", "enable_thinking: false"),
    "qwen3_instruct_2507": (None, "no", None),
    "qwen3_thinking_2507": ("think", "begun", None),
    "qwen3_coder": (None, "no", None),
    "qwen3_5_think": ("think", "begun", "enable_thinking: false"),
    "qwen3_5_nothink": ("think", "no", None),
    "llama3_1": (None, "no", None),
    "mistral_medium_3_5": ("mistral", "maybe", None),
    "gemma3": (None, "no", None),
    "gemma4": ("gemma4", "maybe", None),
    "deepseek_r1_distill": ("think", "begun", None),
    "deepseek_r1_distill_v2": ("think", "yes", None),
    "deepseekv3_v6": ("think", "no", None),
    "deepseekv4_1_flash": ("think", "begun", "enable_thinking: false"),
    "glm4moe": ("think", "yes", "enable_thinking: false"),
    "glm5": ("think", "begun", "enable_thinking: false"),
    "gptoss": ("harmony", "yes", None),
    "olmo3_instruct": (None, "no", None),
    "olmo3_think": ("think_as_text", "begun", None),
    "nemotron_3_nano": ("think", "begun", "enable_thinking: false"),
    "phi4_mini_reasoning": ("think_as_text", "yes", None),
    "lfm2_2_5": ("think", "maybe", None),
    "muse_glimmer": ("muse", "yes", None),
    "inkling": ("inkling", "maybe", None),
}
MARKERS = r"<[|\uff5c][^<>\s]+>|<[^<>|\s]+\|>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]"
END_OF_TURN = r"(<\|(im_end|eot_id|eot|tool_response|content_model_end_sampling|call|return)\|?>|<turn\|>"
END_OF_TURN += r"|<.end▁of▁sentence.>|<end_of_turn>)\s*$"
PROPERTIES = {"port": {"type": "string", "description": "A port."}, "days": {"type": "integer", "description": "Days."}}
TIDE = {"name": "tide", "description": "The tide.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS, ARGUMENTS = [{"type": "function", "function": TIDE}], {"port": "Cork", "days": 2}
QUESTION = {"role": "user", "content": "When?"}
# These templates leave out the reasoning of an earlier answer.
AS_THE_MODEL_WRITES = {
    "deepseek_r1_distill": "Hm.\n</think>\n\nAt six.",
    "deepseek_r1_distill_v2": "<think>\nHm.\n</think>\n\nAt six.",
    "gemma4": "<|channel>thought\nHm.\n<channel|>At six.",
    "olmo3_think": "Hm.</think>At six.",
    "phi4_mini_reasoning": "<think>\nHm.\n</think>\n\nAt six.",
}
WITHOUT_CALLS = {*AS_THE_MODEL_WRITES, "gemma3"} - {"gemma4"}


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for name, (reasoning, _, _) in FAMILIES.items():
        tokenizer, template = load_tokenizer(str(model), {}), chat_template(name)
        markers = set(re.findall(MARKERS, template)) | {"<think>", "</think>"}
        tokenizer.add_tokens(sorted(markers - ({"<think>", "</think>"} if reasoning == "think_as_text" else set())))
        tokenizer.chat_template = template
        tokenizer.save_pretrained(root / name)
        shutil.copy(model / "config.json", root / name)
        (root / name / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return root


def test_which_models_think_and_what_turns_that_off(folders):
    found = {}
    for name in FAMILIES:
        job = hpcbatch.Job(input="-", output="-", model=folders / name, engine="transformers")
        encoder = make_encoder(job, Model(job.model))
        [prompt] = encoder.encode([Prompt([QUESTION])])
        switch = encoder.thinking_switch(prompt) if prompt.thinking in ("yes", "begun") else None
        found[name] = reasoning_format(job, folders / name), prompt.thinking, switch
    assert found == FAMILIES


@pytest.fixture(scope="module")
def cases(folders, model):
    """Return the file of cases, and the right reading of each."""
    tokenizer, found, expected = load_tokenizer(str(model), {}), {}, {}
    call = {"id": "call00000", "type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
    for name, (_, thinking, _) in FAMILIES.items():
        render, thought = TemplateRenderer(tokenizer, chat_template(name)).render, "" if thinking == "no" else "Hm."
        for kind, tools, said in [("answer", [], "At six."), ("call", TOOLS, "")][: 2 - (name in WITHOUT_CALLS)]:
            answer = {"role": "assistant", "content": said} | ({"tool_calls": [call]} if tools else {})
            answer |= dict.fromkeys(("reasoning", "reasoning_content", "thinking") if thought else (), thought)
            prompt = render([QUESTION], tools, {"add_generation_prompt": True}).rpartition("When?")[2]
            whole = render([QUESTION, answer], tools, {"add_generation_prompt": False}).rpartition("When?")[2]
            text = (not tools and AS_THE_MODEL_WRITES.get(name)) or re.sub(END_OF_TURN, "", whole.removeprefix(prompt))
            found[f"{name} {kind}"] = {"folder": str(folders / name), "tools": tools, "answer": text}
            expected[f"{name} {kind}"] = [thought, said, [["tide", ARGUMENTS]] if tools else []]
    (folders / "cases.json").write_text(json.dumps(found))
    return folders / "cases.json", expected


def misread(python, engine, cases):
    """Return the cases that the engine refuses, and those that it reads wrongly."""
    file, expected = cases
    command = [python, ROOT / "tests/parser_comparison.py", engine, file, results := file.with_name("results.json")]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    found = json.loads(Path(results).read_text())
    refused = {name.removesuffix(" call") for name in found if found[name] == "refused"}
    return refused, {name: each for name, each in found.items() if each not in ("refused", expected[name])}


def test_vllm_reads_each_familys_answers(vllm_python, cases):
    refused, wrong = misread(vllm_python, "vllm", cases)
    assert (wrong, refused) == ({}, {"deepseekv4_1_flash", "muse_glimmer"} if "oldest" in str(vllm_python) else set())


@pytest.mark.slow
def test_sglang_reads_each_familys_answers(sglang, cases):
    refused, wrong = misread(sys.executable, "sglang", cases)
    assert (wrong, refused) == ({}, {"olmo3_instruct"})


def test_transformers_reads_each_familys_answers(cases):
    refused, wrong = misread(sys.executable, "transformers", cases)
    assert wrong == {}
    assert refused == {"deepseekv3_v6", "deepseekv4_1_flash", "olmo3_instruct", "lfm2_2_5", "muse_glimmer", "inkling"}


def test_gpt_oss_may_name_the_tool_in_the_channel_and_say_something_first():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment."
    text += '<|end|><|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"days": 2}'
    reasoning, rest = REASONING_FORMATS["harmony"].split(text, "yes")
    assert (reasoning, *TOOL_FORMATS["harmony"].find(rest)) == ("Hm.", "One moment.", [ToolCall("tide", '{"days": 2}')])
    assert TOOL_FORMATS["harmony"].find(rest[:-1]) == (rest[:-1], None)


def saying(*answers):
    return [{"q": f"SAY={answer}"} for answer in answers]


def test_the_reasoning_has_its_own_column_and_a_cut_thought_is_no_answer(project, folders, quick_cli):
    answers = ["<think>\nHm.\n</think>\n\nSix.", "Six, in <think> and </think> tags.", "<think>\nHm, CUT"]
    answers += ["<think>Hm.</think>Si CUT", "<think>Hm.</think>", *["Six."] * 6]
    job = {"model": str(folders / "qwen3"), "engine": "fake_engine:TokenEcho"}
    project.write(saying(*answers), **job)
    assert "reasoning think" in quick_cli("check")
    assert "1 cut short by max_tokens, 1 cut off while thinking, with no answer" in quick_cli("run")
    rows, status = project.exported(), hpcbatch.Run("out").status()
    assert texts(rows)[:5] == ["Six.", answers[1], "length", "Si CUT", "bad_output"]
    assert [row["reasoning"] for row in rows[:5]] == ["Hm.", None, "Hm, CUT", "Hm.", "Hm."]
    assert rows[2]["generated_text"] is None and (status.rows_truncated, status.rows_cut_in_reasoning) == (2, 1)

    [row] = project.results(rows=saying(answers[0]), reasoning_parser="none", **job)
    assert row["generated_text"] == answers[0] and "reasoning" not in row


def test_a_limit_that_leaves_no_room_to_think_is_refused_with_fixes_that_work(project, folders, quick_cli):
    project.write(saying("Six."), model=str(folders / "qwen3"), engine="transformers", sampling={"max_tokens": 64})
    said = quick_cli("check", code=2)
    assert "thinks before it answers" in said and "chat_template_kwargs: {enable_thinking: false}" in said
    for fix in re.findall(r"(--max-tokens) (\d+)|(--set) (\S+)", said):
        assert "can run" in quick_cli("check", *filter(None, fix))
    assert said.count("--") == 2 and "thinks before" in quick_cli("run", code=2)

    said = quick_cli("check", "--model", folders / "qwen3_thinking_2507", code=2)
    assert "--max-tokens" in said and "enable_thinking" not in said
    small = ["--max-tokens", 4000, "--set", "engine.args.max_model_len=512"]
    assert "Raise engine.args.max_model_len" in quick_cli("check", *small, code=2)
    quick_cli("check", "--model", folders / "qwen3_instruct_2507")


def test_tools_without_a_parser_that_fits_are_refused(project, folders, quick_cli):
    project.write(saying("Six."), model=str(folders / "olmo3_instruct"), engine="transformers", tools=TOOLS)
    assert "--set tool_parser=none" in quick_cli("check", code=2)
    quick_cli("check", "--set", "tool_parser=none")
    assert "tools hermes" in quick_cli("check", "--model", folders / "qwen2_5")


def test_reasoning_that_auto_does_not_read_is_refused(project, model, vllm, quick_cli):
    project.write(saying("Six."), model=str(model), engine="vllm", chat_template="{{ messages[0].content }}<mm:think>")
    fixes = re.findall(r"--set (\w+=\w+)", quick_cli("check", code=2))
    assert len(fixes) == 2 and all("can run" in quick_cli("check", "--set", fix) for fix in fixes)
