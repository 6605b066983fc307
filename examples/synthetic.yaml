# Synthetic data: three questions on each topic, with their logprobs, tidied by hooks.
#   hpcbatch run examples/synthetic.yaml
input: topics.csv
output: runs/synthetic
model: HuggingFaceTB/SmolLM2-135M-Instruct
preprocess: hooks.py:choose_audience
prompt: "Write one short quiz question about {{ topic }} for {{ audience }}."
sampling: {n: 3, temperature: 0.9, max_tokens: 24, logprobs: 2}
postprocess: hooks.py:count_distinct
