"""WebDataset tars. Neighbouring files that share a name up to its first dot are one row, with a column for each."""

import io
import itertools
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from hpcbatch.errors import JobError
from hpcbatch.inputs.edits import json_object
from hpcbatch.inputs.formats import compression, json_rows, text
from hpcbatch.inputs.formats.base import Format
from hpcbatch.inputs.planning.sharder import Sharder
from hpcbatch.inputs.rows import TOO_LARGE, JsonRows, Rows
from hpcbatch.inputs.sources import Source
from hpcbatch.json_text import to_json
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Piece, file_checksum
from hpcbatch.spec.row import MAX_ROW_BYTES

_TEXT_MEMBERS = ("txt", "text", "cls", "caption", "md", "html")
_ROWS_TO_MEASURE = 50


class WebDataset(Format):
    name, suffixes, piece_kind = "webdataset", (".tar", ".tgz", ".tbz2", ".txz", ".tzst"), "members"
    family, has_json_rows = "WebDataset", True

    def encoding(self, job: Job, source: Source) -> str:
        return job.read.encoding or "utf-8"

    def estimate_rows(self, source: Source) -> int:
        with compression.open_bytes(source.path) as stream:
            ends = [sample.end for sample in itertools.islice(_samples(stream), _ROWS_TO_MEASURE)]
        if len(ends) < _ROWS_TO_MEASURE:
            return len(ends)
        return max(len(ends), compression.estimate_bytes(source.path) * len(ends) // ends[-1])

    def cut(self, job: Job, source: Source, encoding: str, sharder: Sharder) -> None:
        in_place = sharder.allows_in_place and not compression.codec_of(source.path)
        batch: list[_Sample] = []
        keys: set[str] = set()

        def add_piece(first: int) -> None:
            if batch and in_place and batch[0].members is not None:
                sharder.stats.see_rows(_to_rows(batch, first, encoding))
                start, end = batch[0].start, batch[-1].end
                digest = file_checksum(str(source.path), start, end - start)
                sharder.add_in_place(
                    "members", (start, end), rows=len(batch), size=end - start, first_line=first, checksum=digest
                )
            elif batch:
                sharder.add_spooled(_to_rows(batch, first, encoding))
            batch.clear()

        with compression.open_bytes(source.path) as stream:
            for sample in _samples(stream):
                if sample.key in keys:
                    raise JobError(
                        f"In {source.path}, the files of '{sample.key}' are not next to each other, "
                        "as WebDataset needs. Pack it again with: tar --sort=name"
                    )
                if sample.members is None:
                    add_piece(len(keys) - len(batch) + 1)
                keys.add(sample.key)
                batch.append(sample)
                if sample.members is None or sharder.is_full(len(batch), sample.end - batch[0].start):
                    add_piece(len(keys) - len(batch) + 1)
        add_piece(len(keys) - len(batch) + 1)

    def is_read_in_place(self, job: Job, source: Source) -> bool:
        return True

    def read(self, path: Path, piece: Piece, encoding: str, positions: Sequence[int] | None) -> Rows | None:
        if (data := piece.read_from(path)) is None:
            return None
        samples = list(_samples(io.BytesIO(data + bytes(tarfile.BLOCKSIZE))))
        return _to_rows(samples, piece.first_line, encoding).take(positions)


class _Sample(NamedTuple):
    key: str
    start: int
    end: int
    members: dict[str, bytes] | None  # None if it is over the limit


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: Any) -> Self:
        try:
            header = super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                tar.is_at_an_end = True
            elif str(error) != "empty header" or not getattr(tar, "is_at_an_end", False):
                # tarfile would take this for the end of the archive, and the later rows would be lost.
                raise tarfile.ReadError(f"it is damaged or cut short at byte {tar.offset}") from None
            raise
        tar.is_at_an_end = False
        return header


def _samples(stream: BinaryIO) -> Iterator[_Sample]:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header, ignore_zeros=True, bufsize=1 << 16) as tar:
        for key, group in itertools.groupby(_members(tar), lambda member: member[0]):
            members, spans, size = {}, [], 0
            for _, column, info in group:
                spans.append((info.offset, tar.offset))
                if (size := size + info.size) <= MAX_ROW_BYTES and (file := tar.extractfile(info)):
                    members[column] = file.read()
            yield _Sample(key, spans[0][0], spans[-1][1], members if size <= MAX_ROW_BYTES else None)


def _members(tar: Any) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    while info := tar.next():
        tar.members.clear()  # It would remember them all.
        folder, name = posixpath.split(posixpath.normpath(info.name).encode(errors="replace").decode())
        stem, _, column = name.partition(".")
        if stem and column and "__MACOSX" not in folder and not info.isdir():
            if not info.isreg():
                raise tarfile.ReadError(
                    f"{info.name} is a link. Pack it again with: tar --dereference --hard-dereference"
                )
            yield posixpath.join(folder, stem), column.lower(), info


def _to_rows(samples: list[_Sample], first: int, encoding: str) -> Rows:
    rows = JsonRows([], [], unit="sample")
    for number, sample in enumerate(samples, first):
        fields, blobs = {"__key__": to_json(sample.key)}, {}
        problem = TOO_LARGE if sample.members is None else None
        for column, data in (sample.members or {}).items():
            if (kind := column.rpartition(".")[2]) == "json":
                fields[column] = json_rows.clean(data)
            elif kind in _TEXT_MEMBERS:
                own = text.encoding_by_bom(data) if encoding == "utf-8" else encoding
                try:
                    fields[column] = to_json(data.decode(own).removeprefix("\ufeff"))
                except UnicodeDecodeError:
                    problem = text.undecodable(own)
            else:
                blobs[column] = data
        json_rows.append_row(rows, json_object(fields), number, "utf-8")
        if problem:
            rows.problems[len(rows) - 1] = problem
        if len(rows) - 1 in rows.problems:
            rows.data[-1] = json_object({"__key__": fields["__key__"]})
        rows.blobs.append(blobs)
    return rows
