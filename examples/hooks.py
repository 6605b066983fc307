"""The hooks of synthetic.yaml."""

from typing import Any

Row = dict[str, Any]


def choose_audience(row: Row) -> Row | None:
    if row["level"] == "draft":
        return None  # skips the row
    return row | {"audience": "children" if row["level"] == "easy" else "students"}


def count_distinct(row: Row) -> Row:
    answers = filter(None, (sample["generated_text"] for sample in row["samples"]))
    return row | {"distinct": len({answer.strip().lower() for answer in answers})}
