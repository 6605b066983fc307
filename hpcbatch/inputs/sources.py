"""A source is one input file, or one set of images."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from hpcbatch.inputs.images import SUFFIXES
from hpcbatch.spec.job import InputFormat
from hpcbatch.spec.plan import checksum, file_checksum

_FORMATS: dict[str, InputFormat] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),  # or a JSON document, which its first lines show
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".tar", ".tgz"), "webdataset"),
    **dict.fromkeys((f".{suffix}" for suffix in SUFFIXES), "images"),
}


@dataclass(frozen=True)
class Source:
    path: Path  # for images, the folder that they lie under
    format: InputFormat
    base: Path  # where its rows' relative paths start
    images: list[str] = field(default_factory=list)
    upstream_prefix: str | None = None  # set for a shard of a finished run

    def checksum(self) -> str:
        """Images count by name and size: reading millions of files would take as long as the job."""
        if self.format != "images":
            return file_checksum(str(self.path))
        return checksum(os.fsencode("\n".join(f"{name} {os.stat(self.path / name).st_size}" for name in self.images)))


def suffix_of(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz").removesuffix(".zst").removesuffix(".zstd"))[1]


def format_by_name(name: str) -> InputFormat | None:
    return _FORMATS.get(suffix_of(name))


def data_files(names: list[str]) -> list[str]:
    """Of the files in a folder, those that hold its rows. The others describe them, or are named by them."""

    def rank(name: str) -> int:
        return 1 if suffix_of(name) == ".json" else {"images": 2, "text": 3}.get(format_by_name(name) or "", 0)

    known = [name for name in names if format_by_name(name) and not _describes(name)]
    stems = {os.path.splitext(name)[0] for name in known if format_by_name(name) == "images"}
    known = [name for name in known if not (rank(name) == 1 and os.path.splitext(name)[0] in stems)]
    best = min(map(rank, known), default=0)
    return [name for name in known if rank(name) == best]


def _describes(name: str) -> bool:
    base = os.path.basename(name).lower()
    return base in ("dataset_info.json", "dataset_infos.json") or base.startswith(("readme.", "license."))
