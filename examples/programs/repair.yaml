#   hpcbatch run examples/programs/repair.yaml
input: problems.jsonl
output: ../runs/repair
program: repair.py:solve
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: vllm
sampling: {temperature: 0.3, max_tokens: 48}
