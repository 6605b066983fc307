# An embedding for each line of a text file, as fixed-size float lists in Parquet.
#   hpcbatch run examples/embed.yaml
input: sentences.txt
output: runs/embed
model: sentence-transformers/all-MiniLM-L6-v2
task: embed
on_overflow: truncate
