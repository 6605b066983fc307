"""Finds the samples of a WAV or AIFF file that its header leaves out, as after a recorder that crashed."""

import io
import os
import re
from typing import Any, BinaryIO, Literal

from hpcbatch.spec.results import ProblemError

_LEAST_BYTES = 1024  # Fewer are padding, or a tag.
_MOST_CHUNKS = 1000
_LONGEST = b"\xff\xff\xff\xff"  # With this length, libsndfile reads to the end of the file.


class _Patched(io.RawIOBase):
    """The file, with another length at one place in its header."""

    def __init__(self, file: BinaryIO, place: int) -> None:
        self._file, self._place = file, place

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, data = self._file.tell(), bytearray(self._file.read(len(buffer)))
        for position in range(max(start, self._place), min(start + len(data), self._place + len(_LONGEST))):
            data[position - start] = _LONGEST[position - self._place]
        buffer[: len(data)] = bytes(data)
        return len(data)


def with_true_length(file: BinaryIO) -> io.RawIOBase | None:
    """Return the file as it should be, or None if its header covers all of it."""
    try:
        kind = file.read(12)
        is_wav = kind.startswith(b"RIFF") and kind.endswith(b"WAVE")
        if not (is_wav or kind.startswith(b"FORM")):
            return None
        name, place, rest = _last_chunk(file, "little" if is_wav else "big")
    finally:
        file.seek(0)
    if rest is None or rest.startswith(b"ID3"):
        return None
    if rest == b"RIFF":
        raise ProblemError("bad_audio", "is several WAV files in one. Join them anew, as with: sox a.wav b.wav out.wav")
    if name != b"data":
        raise ProblemError("bad_audio", "holds more than its header declares. Save it again from its source")
    return _Patched(file, place)


def _last_chunk(file: BinaryIO, order: Literal["little", "big"]) -> tuple[bytes, int, bytes | None]:
    """Return its name, the place of its length, and the start of what follows it, if that is much."""
    name, place, position, size = b"", 0, file.tell(), file.seek(0, os.SEEK_END)
    for _ in range(_MOST_CHUNKS):
        if size - position < _LEAST_BYTES:
            break
        file.seek(position)
        header = file.read(9)
        if header.startswith(b"\0") and position % 2:  # A chunk of odd length should be padded, and not all are.
            position, header = position + 1, header[1:]
        length = int.from_bytes(header[4:8], order)
        # A file that was cut short ends inside its samples.
        is_a_chunk = header[:4] in (b"data", b"SSND") or position + 8 + length <= size
        if header[:4] in (b"RIFF", b"FORM") or not (re.fullmatch(rb"\w[\w ]{3}", header[:4]) and is_a_chunk):
            return name, place, header[:4]
        name, place, position = header[:4], position + 4, position + 8 + length
    return name, place, None
