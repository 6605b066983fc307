#   hpcbatch run examples/programs/best_of_n.yaml
input: problems.jsonl
output: ../runs/best_of_n
program: best_of_n.py:solve
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: {name: vllm, args: {gpu_memory_utilization: 0.3}}  # With their shares of its memory, both fit one GPU.
sampling: {temperature: 0.9, max_tokens: 32}
models:
  judge:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    engine: {args: {gpu_memory_utilization: 0.5}}
    sampling: {temperature: 0, max_tokens: 4}
