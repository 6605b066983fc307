# A classifier labels each sentence. See predicted_label and probabilities.
#   hpcbatch run examples/classify.yaml
input: sentences.txt
output: runs/classify
task: classify
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
on_overflow: truncate
