input: problems/*.jsonl
output: runs/solve
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: "{{ question }} Answer with the number."
sampling: {n: 4, temperature: 0.7, max_tokens: 16}
postprocess: grade.py:grade
