"""Has an engine's parsers read what each family's own template writes for an answer. test_parsers.py runs it.

    python parser_comparison.py ENGINE CASES.json RESULTS.json

It is a program, so that it can run in the environment of each vLLM version.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from hpcbatch import Job, JobError
from hpcbatch.engines import Completion
from hpcbatch.engines.models.tokenizer import make_encoder
from hpcbatch.engines.parsers import with_parsers
from hpcbatch.engines.registry import engine_config
from hpcbatch.engines.sglang import SglangEngine
from hpcbatch.engines.transformers.calling import find_calls
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Columns
from hpcbatch.spec.work import Model
from hpcbatch.tasks.generating import split_up
from hpcbatch.worker.model.requests import RequestMaker

ENCODERS = {}


def by_vllm(config, tokenizer, request, text):
    from hpcbatch.engines.vllm.parsers import Parsers

    shape = SimpleNamespace(model_type="llama")
    model = SimpleNamespace(hf_config=shape, hf_text_config=shape, hf_overrides={}, model=config.model)
    parser = Parsers(tokenizer, model, config).prepare(request, {}, {})
    return parser.parse(text, tokenizer.encode(text, add_special_tokens=False)) if parser else (None, text, None)


def by_sglang(config, tokenizer, request, text):
    engine = SglangEngine(config)
    engine._manager = SimpleNamespace(tokenizer=tokenizer)
    return engine._parse(request, engine._reasoner(request), text)


def by_transformers(config, tokenizer, request, text):
    reasoning, text = request.split_reasoning(text) if request.split_reasoning else (None, text)
    return reasoning, *(find_calls(config.tool_parser, text, request.tools) if config.tool_parser else (text, None))


def read(engine, case):
    job = Job(input="-", output="-", model=case["folder"], engine=engine)
    empty = {"left_out": [], "image_columns": [], "files": [], "shards": [], "added": Columns(), "schema": None}
    flags = {"text_is_prompt": False, "is_batch": False}
    plan = Plan(task="chat", output_format="jsonl", features=["tools"] * bool(case["tools"]), **empty, **flags)
    try:
        model = with_parsers(job, Model(job.model, fingerprint="-"), "chat", plan)
    except JobError:
        return "refused"
    if job.model not in ENCODERS:
        ENCODERS[job.model] = make_encoder(job, model)
    encoder, config = ENCODERS[job.model], engine_config(job, model, "chat", 0)
    [prompt] = encoder.encode([Prompt([{"role": "user", "content": "When?"}], tools=case["tools"])])
    request, tokenizer = RequestMaker(job, model, plan, None).request(prompt, 0), encoder.tokenizer
    try:
        reasoning, text, calls = globals()[f"by_{engine}"](config, tokenizer, request, case["answer"])
    except Exception as error:
        return repr(error)
    split_up(answer := Completion(text, reasoning=reasoning, tool_calls=calls), request)
    calls = [[each.name, json.loads(each.arguments)] for each in answer.tool_calls or ()]
    return [(answer.reasoning or "").strip(), answer.text.strip(), calls]


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[2]).read_text())
    Path(sys.argv[3]).write_text(json.dumps({name: read(sys.argv[1], case) for name, case in cases.items()}))
