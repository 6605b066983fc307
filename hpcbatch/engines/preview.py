"""Tokenizes prompts just as the nodes will, on a login node: in a process that cannot import PyTorch."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass

from hpcbatch.engines.tokenizer import Encoder, load_tokenizer
from hpcbatch.errors import HpcbatchError
from hpcbatch.spec.job import Job
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem


@dataclass(frozen=True)
class Preview:
    first: str | None  # the first prompt that has tokens, spelled out
    lengths: list[int | Problem | None]  # None: not counted


def preview(job: Job, location: str, prompts: list[Prompt]) -> Preview:
    question = pickle.dumps((location, job.engine.args, job.chat_template, prompts))
    env = os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._answer()"]
    folder = job.workdir if job.workdir.is_dir() else None
    result = subprocess.run(command, input=question, capture_output=True, env=env, cwd=folder)
    if result.returncode:
        raise HpcbatchError(result.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300])
    answer: Preview = pickle.loads(result.stdout)
    return answer


def _answer() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A model's own code may print.
    location, args, template, prompts = pickle.load(sys.stdin.buffer)
    tokenizer = load_tokenizer(location, args)
    encoded = Encoder(tokenizer, template).encode(prompts)
    tokens = [each if isinstance(each, Problem) else each.token_ids or () for each in encoded]
    first = next((tokenizer.decode(list(each)) for each in tokens if not isinstance(each, Problem)), None)
    with answers:
        pickle.dump(Preview(first, [each if isinstance(each, Problem) else len(each) for each in tokens]), answers)
