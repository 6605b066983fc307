# The same questions through vLLM on 4 nodes with 8 GPUs each: 16 replicas of 2 GPUs.
#   hpcbatch submit examples/cluster.yaml --account my-lab
input: questions.jsonl
output: runs/cluster
model: Qwen/Qwen3-8B
system: You are a careful tutor.
prompt: "{{ question }}"
sampling: {max_tokens: 8192}
engine:
  name: vllm
  tp: 2
  args: {max_model_len: 16384}
slurm: {nodes: 4, gpus_per_node: 8, time: "04:00:00"}
