#   hpcbatch run examples/programs/summarize.yaml
input: documents.jsonl
output: ../runs/summarize
program: summarize.py:solve
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: vllm
sampling: {temperature: 0}
