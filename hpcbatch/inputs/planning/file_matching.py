"""Checks that a run's input is still the one that was planned, even if its files have moved."""

import os
from collections import defaultdict
from dataclasses import dataclass, field

from hpcbatch.inputs.formats.base import reading
from hpcbatch.inputs.sources import Source
from hpcbatch.spec.plan import InputFile


@dataclass
class MatchedFiles:
    matched: list[Source] = field(default_factory=list)  # in plan order
    missing: list[str] = field(default_factory=list)  # the names of planned files whose content is not there
    unplanned: list[Source] = field(default_factory=list)

    def differences(self) -> list[str]:
        old, new = set(map(os.path.basename, self.missing)), {source.path.name for source in self.unplanned}
        return [
            *(f"the input file {n} {'was edited' if os.path.basename(n) in new else 'is gone'}" for n in self.missing),
            *(f"the input has a new file, {each.path}" for each in self.unplanned if each.path.name not in old),
        ]


def match_files(planned: list[InputFile], sources: list[Source]) -> MatchedFiles:
    """Match the planned files to the current ones by content."""
    unchanged = {_stamp(file): file for file in planned}
    # Files that cannot be told apart by name, size and time have to be hashed.
    ambiguous = {key for file in planned if unchanged[key := _stamp(file)].checksum != file.checksum}
    by_content: defaultdict[str, list[Source]] = defaultdict(list)
    for source in sources:
        with reading(source.path):
            stat = source.path.stat()
            key = (source.path.name, stat.st_size, stat.st_mtime_ns)
            known = None if key in ambiguous or source.media else unchanged.get(key)
            by_content[known.checksum if known else source.checksum()].append(source)
    found = MatchedFiles()
    for file in planned:
        if by_content[file.checksum]:
            found.matched.append(by_content[file.checksum].pop(0))
        else:
            found.missing.append(file.name)
    found.unplanned = [source for rest in by_content.values() for source in rest]
    return found


def _stamp(file: InputFile) -> tuple[str, int, int]:
    return os.path.basename(file.name), file.size, file.mtime_ns
