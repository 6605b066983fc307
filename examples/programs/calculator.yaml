#   hpcbatch run examples/programs/calculator.yaml
input: problems.jsonl
output: ../runs/calculator
program: calculator.py:solve
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: tools.jinja
engine: vllm
tool_parser: hermes
sampling: {temperature: 0, max_tokens: 64}
