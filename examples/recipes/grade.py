import re


def grade(row):
    correct = [str(row["answer"]) in re.findall(r"\d+", sample["generated_text"]) for sample in row["samples"]]
    return row | {"correct": correct, "pass_at_1": sum(correct) / len(correct), "pass_at_k": any(correct)}
