# Multiple choice, by how likely the model finds each answer. See loglikelihoods and best_choice.
#   hpcbatch run examples/choices.yaml
input: choices.jsonl
output: runs/choices
task: loglikelihood
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: "Question: {{ question }}\nAnswer:"
choices: options
