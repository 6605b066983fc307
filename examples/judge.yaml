# Judges each sample of synthetic.yaml's finished run. The verdict is in judge_parsed.
#   hpcbatch run examples/judge.yaml
input: runs/synthetic
explode: samples
keep_columns: [topic, generated_text, row_index, sample_index]
output: runs/judge
output_prefix: judge_
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: vllm
prompt: |
  Is this a good quiz question about {{ topic }}? Answer in JSON, with a score from 1 to 5.
  {{ generated_text }}
sampling:
  temperature: 0
  max_tokens: 64
  json_schema:
    type: object
    properties:
      on_topic: {type: boolean}
      score: {type: integer, enum: [1, 2, 3, 4, 5]}
    required: [on_topic, score]
    additionalProperties: false
