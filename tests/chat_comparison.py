"""Tokenizes conversations with hpcbatch and with `LLM.chat`'s own code, and saves both. test_chat_parity.py runs it.

    python chat_comparison.py CASES.json RESULTS.json

It is a program, so that it can run in the environment of each vLLM version.
"""

import ast
import copy
import json
import sys
from pathlib import Path

import vllm
from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.renderers.registry import renderer_from_config
from vllm.tokenizers import registry

from hpcbatch import Job
from hpcbatch.engines.models.chat_template import TemplateRenderer
from hpcbatch.engines.models.tokenizer import Encoder, make_encoder
from hpcbatch.prompts.messages import read_messages
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem
from hpcbatch.spec.work import Model


def llm_without_an_engine(model):
    llm = vllm.LLM.__new__(vllm.LLM)
    llm.model_config = ModelConfig(model, max_model_len=8192)
    llm.renderer = renderer_from_config(VllmConfig(model_config=llm.model_config, device_config=DeviceConfig("cpu")))
    llm.chat_template = None
    return llm


def theirs(llm, template, chat):
    kwargs = dict(chat.get("kwargs", {}))
    continues = kwargs.pop("continue_final_message", False)
    try:
        [prompt] = llm._preprocess_chat(
            [copy.deepcopy(chat["messages"])],
            chat_template=template,
            chat_template_kwargs=kwargs,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tools=copy.deepcopy(chat.get("tools")),
        )
    except Exception as error:
        return {"error": repr(error)}
    return spelled(llm.renderer.tokenizer, prompt["prompt_token_ids"])


def ours(encoder, chat):
    messages, _ = read_messages(chat["messages"])
    [prompt] = encoder.encode([Prompt(messages, tools=chat.get("tools", []), template_kwargs=chat.get("kwargs", {}))])
    return {"error": prompt.message} if isinstance(prompt, Problem) else spelled(encoder.tokenizer, prompt.token_ids)


def spelled(tokenizer, tokens):
    return {"tokens": list(tokens), "text": tokenizer.decode(list(tokens), skip_special_tokens=False)}


def architectures_with_a_renderer():
    """Those for which ModelConfig chooses a tokenizer mode."""
    tree = ast.parse(Path(vllm.__file__).with_name("config").joinpath("model.py").read_text())
    branches = [
        node for node in ast.walk(tree) if isinstance(node, ast.If) and ast.unparse(node.test).startswith("arch ")
    ]
    tests = [node.test for node in branches if ast.unparse(node.body[0]).startswith("self.tokenizer_mode =")]
    return [node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)]


def compare(cases):
    results = {}
    for model, templates in cases["models"].items():
        llm = llm_without_an_engine(cases["hub names"].get(model, model))
        encoder = make_encoder(Job(input="-", output="-", model=model, engine="vllm"), Model(model))
        for name, template in templates.items():
            own = Encoder(TemplateRenderer(encoder.tokenizer, template)) if template else encoder
            results[name] = {
                shape: {"ours": ours(own, chat), "theirs": theirs(llm, template, chat)}
                for shape, chat in cases["chats"].items()
            }
    return {
        "prompts": results,
        "architectures": architectures_with_a_renderer(),
        "model types": sorted(registry._MODEL_TYPES_WITH_INCORRECT_TOKENIZER_CLASS),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(compare(json.loads(Path(sys.argv[1]).read_text()))))
