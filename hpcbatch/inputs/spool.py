"""The spool: a folder with our copies of rows that cannot be read in place."""

import contextlib
import os
import secrets
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from hpcbatch.inputs.rows import JsonRows, Rows, TableRows, unpack_table
from hpcbatch.spec.plan import Piece, Plan, checksum
from hpcbatch.spec.results import Problem


class _Stored(msgspec.Struct):
    data: list[bytes] | bytes
    lines: list[int]
    unit: str
    problems: dict[int, Problem]
    blobs: list[dict[str, bytes]]
    indexes: list[int]
    files: list[int]


class Spool:
    """Writes one file in the folder. Neither is made until there is something to write."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / secrets.token_hex(8)
        self._file: BinaryIO | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._file:
            with self._file:
                if failure is None:
                    self._file.flush()
                    os.fsync(self._file.fileno())

    def add(self, rows: Rows, file: int, first_row: int) -> Piece:
        if self._file is None:
            self._path.parent.mkdir(exist_ok=True)
            self._file = self._path.open("xb")
        stored = _Stored(rows.packed(), rows.lines, rows.unit, rows.problems, rows.blobs, rows.indexes, rows.files)
        start, blob = self._file.tell(), msgspec.msgpack.encode(stored)
        self._file.write(blob)
        return Piece(
            "spool",
            file,
            start,
            start + len(blob),
            first_row=first_row,
            rows=len(rows),
            first_line=rows.lines[0],
            checksum=checksum(blob),
            spool=self._path.name,
        )


def unspool(piece: Piece, blob: bytes) -> Rows:
    stored = msgspec.msgpack.decode(blob, type=_Stored)
    # The process that planned a later part of a file did not know how many lines came before it.
    lines = [line + piece.first_line - stored.lines[0] for line in stored.lines]
    rest = lines, stored.unit, stored.problems, stored.blobs, stored.indexes, stored.files
    if isinstance(stored.data, list):
        return JsonRows(stored.data, *rest)
    return TableRows(unpack_table(stored.data), *rest)


def spooled_bytes(plan: Plan) -> int:
    return sum(piece.end - piece.start for shard in plan.shards for piece in shard.pieces if piece.spool)


def sweep(folder: Path, plan: Plan) -> None:
    used = {piece.spool for shard in plan.shards for piece in shard.pieces}
    for path in folder.glob("[0-9a-f]*"):
        if path.name not in used:
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
