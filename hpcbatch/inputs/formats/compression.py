"""Opens a file whatever it is compressed with. Its first bytes tell, and not its name.

Arrow and fsspec go by the name. xopen lacks lz4 and pzstd's frames, and takes any text that starts with BZh for bzip2.
"""

import bz2
import contextlib
import io
import lzma
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ERRORS = (EOFError, lzma.LZMAError, zstd.ZstdError)  # beside OSError, for a file that is damaged or cut short
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame.
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "lz4": rb"\x04\x22\x4d\x18",
}
_BUFFER_BYTES = 1 << 20
_BYTES_TO_MEASURE = 4 << 20
_LONGEST_WINDOW = 31  # as a power of two; `zstd --long=31` writes it


def codec_of(path: Path) -> str | None:
    with path.open("rb") as file:
        return _codec_in(file)


def _codec_in(file: BinaryIO) -> str | None:
    head = os.pread(file.fileno(), 10, 0)
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb", buffering=_BUFFER_BYTES) as file:
        codec = _codec_in(file)
        yield io.BufferedReader(_decompressing(file, codec), _BUFFER_BYTES) if codec else file


def estimate_bytes(path: Path) -> int:
    """Return the size of the content, going by how well its start compresses."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if not (codec := _codec_in(file)):
            return size
        stream = _decompressing(file, codec)  # Arrow closes the file along with it.
        length = len(stream.read(_BYTES_TO_MEASURE))
        return length if length < _BYTES_TO_MEASURE else size * length // file.tell()


def _decompressing(file: BinaryIO, codec: str) -> Any:
    if codec == "zstd":
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW})
    if codec in ("bz2", "xz"):
        return bz2.BZ2File(file) if codec == "bz2" else lzma.LZMAFile(file)
    return pa.input_stream(file, compression=codec)
