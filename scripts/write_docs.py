"""Writes the parts of the manual that come from the code: all below the mark in each page."""

import dataclasses
import inspect
from collections.abc import Iterable
from pathlib import Path

from hpcbatch.cli.flags import KEYS_OF_FLAGS, JobFlags
from hpcbatch.report.rules import RULES
from hpcbatch.spec.job import Job
from hpcbatch.spec.keys import declared
from hpcbatch.spec.reference import entries, sections
from hpcbatch.spec.section import Section

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARK = "<!-- What follows is written by scripts/write_docs.py. -->"


def pages() -> dict[Path, str]:
    keys = [f"## Top level\n\n{_keys(Job, '')}"]
    keys += [f"## {name}\n\n{inspect.getdoc(kind)}\n\n{_keys(kind, f'{name}.')}" for name, kind in sections().items()]
    kinds = {f"`{rule.kind}`" + (f" ({rule.engine})" if rule.engine else ""): rule for rule in RULES}
    rules = ([kind, rule.cause, rule.fix] for kind, rule in kinds.items())
    made = {"job-file.md": "\n".join(keys), "troubleshooting.md": _table(["Kind", "Cause", "What to change"], rules)}
    return {
        DOCS / name: f"{(DOCS / name).read_text().partition(MARK)[0]}{MARK}\n\n{text}" for name, text in made.items()
    }


def _keys(section: type[Section], prefix: str) -> str:
    names = (each.name for each in dataclasses.fields(JobFlags))
    flags = {KEYS_OF_FLAGS.get(name, name): f" (`--{name.replace('_', '-')}`)" for name in names}
    keys = {prefix + entry.name: entry for entry in entries(section)}
    rows = (
        [
            f"`{key}`{flags.get(key, '')}",
            entry.default,
            entry.meaning + ("" if declared(key).voids == "nothing" else " **work**"),
        ]
        for key, entry in keys.items()
    )
    return _table(["Key", "Default", "Meaning"], rows)


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, ["---"] * len(heads), *rows])


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page)
