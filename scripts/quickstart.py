"""Installs hpcbatch into .venv, runs examples/quickstart.yaml on the CPU, and shows the answers."""

import json

from environment import BIN, ROOT, call, install

install("--editable", ".[transformers]")
call(BIN / "hpcbatch", "run", "examples/quickstart.yaml")
call(BIN / "hpcbatch", "export", "examples/runs/quickstart", "examples/runs/answers.jsonl")
for line in (ROOT / "examples/runs/answers.jsonl").read_bytes().splitlines():
    row = json.loads(line)
    print(f"\nQ: {row['question']}\nA: {row['generated_text']}")
