"""A source is one input file, or one set of image or audio files."""

import itertools
import os
import urllib.parse
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hpcbatch.inputs.prompts import audio, images
from hpcbatch.spec.job import InputFormat
from hpcbatch.spec.plan import checksum, file_checksum
from hpcbatch.spec.prompt import MediaKind

SEGMENT_BYTES = 32 << 20  # A file is hashed by segments, so that several processes can share the work.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_UNREADABLE_IMAGES = ("heic", "heif", "jxl", "jp2")  # Listed, so that they show as error rows.
_UNREADABLE_AUDIO = ("m4a", "aac", "wma", "amr", "webm", "mp4")
MEDIA_FORMATS: dict[InputFormat, MediaKind] = {"images": "image", "audio": "audio"}  # with the name of their column
_FORMATS: dict[str, InputFormat] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),  # or a JSON document, which its first lines show
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".tar", ".tgz"), "webdataset"),
    **dict.fromkeys((f".{suffix}" for suffix in (*images.SUFFIXES, *_UNREADABLE_IMAGES)), "images"),
    **dict.fromkeys((f".{suffix}" for suffix in (*audio.SUFFIXES, *_UNREADABLE_AUDIO)), "audio"),
}


@dataclass(frozen=True)
class Source:
    path: Path  # for images or audio, the folder that they lie under
    format: InputFormat
    base: Path  # where its rows' relative paths start
    media: list[str] = field(default_factory=list)
    upstream_prefix: str | None = None  # set for a shard of a finished run
    stands_for: Path | None = None  # the unfinished run, if the file only shows what its rows will look like

    def checksum(self) -> str:
        return joined_checksum(self.digests())

    def digests(self, span: tuple[int, int] | None = None) -> list[str]:
        """Return the checksums of the file's segments, or of those that start within `span`.

        Media count by name: reading millions would take as long as the job, and a corrupt one may be replaced.
        """
        if self.media:
            return [checksum(os.fsencode("\n".join(self.media)))]
        start, end = span or (0, self.path.stat().st_size)
        starts = range(start + -start % SEGMENT_BYTES, end, SEGMENT_BYTES)
        return [file_checksum(str(self.path), offset, SEGMENT_BYTES) for offset in starts]

    def partitions(self) -> dict[str, str]:
        """Return the columns that Spark and pyarrow keep in folder names, as in lang=en/part-0.parquet."""
        folders = itertools.takewhile(lambda name: "=" in name[1:], reversed(self.path.parent.parts))
        pairs = [name.split("=", 1) for name in folders if self.format == "parquet" and self.upstream_prefix is None]
        return {key: urllib.parse.unquote(value) for key, value in reversed(pairs) if value != _HIVE_NULL}


def joined_checksum(digests: Iterable[str]) -> str:
    return checksum("".join(digests).encode())


def suffix_of(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz").removesuffix(".zst").removesuffix(".zstd"))[1]


def format_by_name(name: str) -> InputFormat | None:
    return _FORMATS.get(suffix_of(name))


def data_files(names: list[str], wants_audio: bool = False) -> list[str]:
    """Return those of a folder's files that hold its rows. The others are metadata, or files that the rows name."""
    media, ranks = "audio" if wants_audio else "images", {"text": 3, "images": 4, "audio": 4}

    def rank(name: str) -> int:
        return 1 if suffix_of(name) == ".json" else (ranks | {media: 2}).get(format_by_name(name) or "", 0)

    known = [name for name in names if format_by_name(name) and not _describes(name)]
    stems = {os.path.splitext(name)[0] for name in known if format_by_name(name) == media}
    known = [name for name in known if not (rank(name) == 1 and os.path.splitext(name)[0] in stems)]
    best = min(map(rank, known), default=0)
    return [name for name in known if rank(name) == best]


def _describes(name: str) -> bool:
    return os.path.basename(name).lower() in ("dataset_info.json", "dataset_infos.json", "readme.txt", "license.txt")
