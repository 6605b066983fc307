import re


def grade(row):
    # A sample that was cut off while thinking has no text.
    texts = [sample["generated_text"] or "" for sample in row["samples"]]
    correct = [str(row["answer"]) in re.findall(r"\d+", text) for text in texts]
    return row | {"correct": correct, "pass_at_1": sum(correct) / len(correct), "pass_at_k": any(correct)}
