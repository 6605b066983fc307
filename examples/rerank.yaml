# A reranker scores each sentence against one query. See score.
#   hpcbatch run examples/rerank.yaml
input: sentences.txt
output: runs/rerank
task: score
model: cross-encoder/ms-marco-MiniLM-L6-v2
prompt: Which of these is about an animal?
document: "{{ text }}"
on_overflow: truncate
