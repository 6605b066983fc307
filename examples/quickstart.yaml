# A small instruct model answers a few questions on the CPU:
#   hpcbatch run examples/quickstart.yaml
input: questions.jsonl
output: runs/quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: "{{ question }} Answer in one sentence."
sampling: {temperature: 0, max_tokens: 32}
engine: {name: transformers}
