"""A source is one input file, or one set of image or audio files."""

import itertools
import os
import shlex
import urllib.parse
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hpcbatch.errors import quoted
from hpcbatch.inputs.prompts import audio, images
from hpcbatch.spec.job import InputFormat
from hpcbatch.spec.plan import checksum, file_checksum
from hpcbatch.spec.prompt import MediaKind

SEGMENT_BYTES = 32 << 20  # A file is hashed by segments, so that several processes can share the work.
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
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
    **dict.fromkeys((".tar", ".tgz", ".tbz2", ".txz", ".tzst"), "webdataset"),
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
    is_grouped: bool = False  # that run's shards are not in input order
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
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED else suffix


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


def conversion_advice(path: Path) -> str | None:
    """For the files that data often comes in, and that hpcbatch does not read."""
    suffix, folder = path.suffix.lower(), shlex.quote(str(path.with_suffix("")))
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        return f"{path} is a workbook. Save its sheet as 'CSV UTF-8' in your spreadsheet program, and use that file."
    if suffix == ".zip":
        unpack = f"python3 -m zipfile -e {quoted(path)} {folder}"
        return f"{path} is a zip archive. Unpack it, and set input to that folder or to its files: {unpack}"
    return f"{path} is an archive. Unpack it, and set input to its files." if suffix in (".7z", ".rar") else None


def describe_left_out(where: object, names: list[str]) -> str:
    suffixes = Counter(
        "".join(Path(name).suffixes[-2:]) if name.endswith(COMPRESSED) else suffix_of(name) for name in names
    )
    kinds = ", ".join(f"{count:,} {suffix or 'without a suffix'}" for suffix, count in suffixes.most_common(6))
    return (
        f"{len(names):,} other file(s) in {where} are not read as rows ({kinds}), such as {names[0]}. "
        "If they hold rows, name them in 'input'."
    )


def _describes(name: str) -> bool:
    return os.path.basename(name).lower() in ("dataset_info.json", "dataset_infos.json", "readme.txt", "license.txt")
