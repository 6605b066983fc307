"""For the same messages, our token ids are those of vLLM's own chat path.

The templates are the real ones of each family, as the trl package ships them. The tokenizers are SmolLM2's and
Mistral's, under each family's config where the loading differs.
"""

import json
import os
import re
import shutil
import subprocess

import pytest
from support import ROOT, chat_template, packaged

from hpcbatch.engines.models.resolve import RENDERED_IN_PYTHON
from hpcbatch.engines.models.tokenizer_files import GENERIC_MODEL_TYPES, corrected_tokenizer, load_tokenizer
from hpcbatch.engines.models.truncation import find_token_spans

pytestmark = pytest.mark.model

TEMPLATES = """llama3 llama3_1 llama3_2 qwen2_5 qwen2_5_vl qwen3 qwen3_coder qwen3_5_think qwen3_vl mistral mistral_v2
    mistral_v3 mistral_medium_3_5 gemma gemma3 gemma4 deepseekv3 deepseekv3_v6 deepseek_r1_distill phi3 phi4 phi4_mini
    glm4moe glm5 gptoss cohere2 olmo3_instruct nemotron_3_nano smollm2 smolvlm""".split()  # noqa: SIM905
FOLDERS = ["tekken", "mistral-format", "distilled", "deepseek-v3.2"]

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": PARAMETERS}}]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def tool_loop(*arguments, content=None, then=(), **more):
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "tide", "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    results = [says("tool", f"HIGH{number}", tool_call_id=call["id"]) for number, call in enumerate(calls)]
    return {
        "messages": [QUESTION, says("assistant", content, tool_calls=calls, **more), *results, *then],
        "tools": TOOLS,
    }


# The words in capitals must reach the prompt.
QUESTION, ANSWER, MORE = says("user", "Où est la MER? 🙂"), says("assistant", "At BREST."), says("user", "And MORE?")
PORT = '{"port": "ROSCOFF"}'
CHATS = {
    "user": {"messages": [QUESTION]},
    "white space": {"messages": [says("user", "  two  SPACES\n\n\tand a tab ")]},
    "system": {"messages": [says("system", "Be BRIEF."), QUESTION]},
    "developer": {"messages": [says("developer", "Be BRIEF."), QUESTION]},
    "system and developer": {"messages": [says("system", "Be BRIEF."), says("developer", "In DUTCH."), QUESTION]},
    "late system": {"messages": [QUESTION, ANSWER, says("system", "Be BRIEF."), MORE]},
    "turns": {"messages": [QUESTION, ANSWER, MORE]},
    "one part": {"messages": [says("system", parts("Be BRIEF.")), says("user", parts("The MER?"))]},
    "two parts": {"messages": [says("user", parts("The MER?", "And MORE?"))]},
    "null answer": {"messages": [QUESTION, says("assistant", None), MORE]},
    "no calls": {"messages": [QUESTION, ANSWER | {"tool_calls": []}, MORE]},
    "earlier reasoning": {"messages": [QUESTION, ANSWER | {"reasoning": "Let me see."}, MORE]},
    "think tags": {"messages": [QUESTION, says("assistant", "<think>Let me see.</think>At BREST."), MORE]},
    "unknown role": {"messages": [QUESTION, says("narrator", "It RAINS."), MORE]},
    "tools": {"messages": [QUESTION], "tools": TOOLS},
    "call": tool_loop(PORT),
    "call with an object": tool_loop({"port": "ROSCOFF"}),
    "call without arguments": tool_loop(""),
    "two calls": tool_loop(PORT, '{"port": "CORK"}'),
    "call with text": tool_loop(PORT, content="I will LOOK."),
    "call with reasoning": tool_loop(PORT, reasoning="Let me see."),
    "call, then more": tool_loop(PORT, then=[ANSWER, MORE]),
    "prefill": {"messages": [QUESTION, ANSWER], "kwargs": {"continue_final_message": True}},
    "no thinking": {"messages": [QUESTION], "kwargs": {"enable_thinking": False}},
}


def write_folder(path, source, config=(), tokenizer=(), leave_out=()):
    shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors", *leave_out))
    for name, changes in {"config.json": config, "tokenizer_config.json": tokenizer}.items():
        settings = json.loads((path / name).read_text()) if (path / name).exists() else {}
        (path / name).write_text(json.dumps(settings | dict(changes)))
    return path


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    context = {"max_position_embeddings": 8192}
    mistral = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "vocab_size": 131_072}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    for name in ("tekken", "mistral-format"):
        smollm_files = ["tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json"]
        write_folder(
            root / name, model, mistral, settings | {"chat_template": chat_template("mistral_v3")}, smollm_files
        )
        shutil.copy(packaged("mistral_common", "mistral_common/data/tekken_240718.json"), root / name / "tekken.json")
    (root / "mistral-format/consolidated.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    llama_class = {"tokenizer_class": "LlamaTokenizerFast", "chat_template": chat_template("deepseek_r1_distill")}
    # vLLM is given this one by its Hub name, which is how transformers knows that the class is wrong.
    write_folder(root / "distilled", model, tokenizer=llama_class)
    (root / "deepseek-ai").mkdir()
    (root / "deepseek-ai/DeepSeek-R1-Distill-Llama-8B").symlink_to(root / "distilled")
    deepseek = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "index_topk": 2048}
    write_folder(root / "deepseek-v3.2", model, deepseek | context, {"chat_template": None})
    return root


@pytest.fixture(scope="module")
def compared(vllm_python, folders, model):
    models = {str(model): {name: chat_template(name) for name in TEMPLATES}}
    models |= {str(folders / name): {name: None} for name in FOLDERS}
    hub_names = {str(folders / "distilled"): "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"}
    (folders / "cases.json").write_text(json.dumps({"models": models, "hub names": hub_names, "chats": CHATS}))
    command = [vllm_python, ROOT / "tests/chat_comparison.py", "cases.json", "results.json"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    result = subprocess.run(command, cwd=folders, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads((folders / "results.json").read_text())


def is_faithful(prompt, chat):
    """It has each message's text and each call, and nothing in Python's spelling."""
    if "error" in prompt:
        return False
    given, text = json.dumps(chat["messages"]), prompt["text"]
    has_calls = '"tide"' not in given or "tide" in text.rpartition("MER")[2]
    has_words = all(word in text for word in re.findall(r"\b[A-Z]{3,}\d?\b", given))
    return has_calls and has_words and not re.search(r"\{'(type': 'text|port': 'ROS)", text)


@pytest.mark.parametrize("name", TEMPLATES + FOLDERS)
def test_the_tokens_are_vllms_wherever_its_prompt_is_faithful(compared, name):
    wrong = {}
    for shape, found in compared["prompts"][name].items():
        ours, theirs = found["ours"], found["theirs"]
        if is_faithful(theirs, CHATS[shape]):
            is_right = ours.get("tokens") == theirs["tokens"]
        else:  # vLLM refuses the messages, drops one, or garbles one.
            is_right = "error" in ours or is_faithful(ours, CHATS[shape])
        if not is_right:
            wrong[shape] = [each.get("text") or each["error"] for each in (ours, theirs)]
    assert wrong == {}
    assert all("tokens" in compared["prompts"][name][shape]["ours"] for shape in ("user", "turns", "two parts"))


def test_our_lists_of_special_models_cover_vllms(compared):
    assert "DeepseekV32ForCausalLM" in compared["architectures"]
    assert [name for name in compared["architectures"] if not RENDERED_IN_PYTHON.search(name)] == []
    assert set(compared["model types"]) <= GENERIC_MODEL_TYPES


def test_mistrals_control_tokens_are_not_spelt_out(folders):
    tokenizer = load_tokenizer(str(folders / "tekken"), {})
    assert len(tokenizer("<s>[INST]Hello there[/INST]", add_special_tokens=False)["input_ids"]) == 5


def test_the_engine_decodes_with_the_corrected_tokenizer_too(folders, model):
    from transformers import AutoTokenizer

    text = "Spaces stay,\nand so do lines."
    tokens = AutoTokenizer.from_pretrained(model)(text)["input_ids"]
    assert AutoTokenizer.from_pretrained(folders / "distilled").decode(tokens) != text
    assert AutoTokenizer.from_pretrained(corrected_tokenizer(str(folders / "distilled"), {})).decode(tokens) == text
    assert corrected_tokenizer(str(model), {}) is None


@pytest.mark.parametrize(
    ("name", "start"),
    [("deepseek-v3.2", "<\uff5cbegin"), pytest.param("mistral-format", "<s>[INST]", marks=pytest.mark.slow)],
)
def test_check_shows_the_prompt_that_vllm_builds_in_python(project, vllm_python, folders, name, start):
    (folders / name / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    project.write([{"q": "Hello there"}], model=str(folders / name), engine="vllm")
    project.program = [str(vllm_python.with_name("hpcbatch"))]
    project.env["PATH"] = "/nowhere"
    prompt = json.loads(project.start("check", "--json").communicate()[0])["first_prompt"]
    assert prompt.startswith(start) and "Q: Hello there" in prompt


def test_the_rows_texts_are_found_among_tokens_without_offsets():
    assert find_token_spans([1, 2, *range(10, 30), 3], [[9, *range(11, 30)], [1, 2]]) == [(4, 20)]
