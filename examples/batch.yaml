# A file in OpenAI's Batch format, with each line's own parameters.
#   hpcbatch run examples/batch.yaml
#   hpcbatch export examples/runs/batch answers.jsonl --format openai
input: batch.jsonl
output: runs/batch
model: HuggingFaceTB/SmolLM2-135M-Instruct
