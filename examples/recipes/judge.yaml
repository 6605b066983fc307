input: runs/draft
explode: samples
output: runs/judge
output_prefix: judge_
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: "Question: {{ question }}\nAnswer: {{ generated_text }}\nIs the answer right? Say yes or no."
sampling: {temperature: 0, max_tokens: 4}
