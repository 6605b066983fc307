#   hpcbatch run examples/programs/vote.yaml
input: problems.jsonl
output: ../runs/vote
program: vote.py:solve
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: vllm
sampling: {temperature: 0.8, max_tokens: 16}
