input: problems/*.jsonl
output: runs/draft
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: "{{ question }}"
sampling: {n: 2, temperature: 0.7, max_tokens: 16}
