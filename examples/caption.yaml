# A caption for each image in a folder.
#   hpcbatch run examples/caption.yaml
input: pictures
output: runs/caption
model: HuggingFaceTB/SmolVLM-256M-Instruct
engine: vllm
prompt: Describe this image in one sentence.
sampling: {temperature: 0, max_tokens: 48}
