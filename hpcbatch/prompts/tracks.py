"""Reads the sound of the files that libsndfile does not know: M4A, AAC, WebM, and videos.

PyAV seeks by timestamps, so it reads only these. libsndfile seeks to the exact sample, and the windows of existing runs
were cut by its samples.
"""

import contextlib
import errno
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hpcbatch.spec.results import ProblemError

REENCODE = "Convert it, as with: ffmpeg -i FILE out.flac"
# Other formats of FFmpeg's, such as playlists, would open the files and URLs that they name.
_OPTIONS = {"format_whitelist": "mov,matroska,aac,avi,asf,amr,caf,flv,mpeg", "protocol_whitelist": "none"}
_STARTS = (b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75", b"#!AMR", b"caff", b"FLV", b"\0\0\1\xba")
_ATOMS = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_SECONDS_BEFORE = 0.5  # A decoder needs some sound before the first sample that is to be right.
_SECONDS_OF_JITTER = 0.1  # in timestamps
SECONDS_OF_DRIFT = 1  # by which they may fall behind the samples


def is_a_container(file: BinaryIO) -> bool:
    head = file.read(12)
    if head.startswith(b"ID3") and len(head) == 12:  # An AAC file may have this tag, as MP3 files do.
        file.seek(10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10]))))
        head = file.read(12)
    file.seek(0)
    is_aac = len(head) > 1 and head[0] == 0xFF and head[1] & 0xF6 == 0xF0
    return is_aac or head.startswith(_STARTS) or head[4:8] in _ATOMS or head[8:12] == b"AVI "


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ProblemError("bad_audio", f"is corrupt, or cannot be decoded: {cause}. {REENCODE}") from None
    except OSError as error:
        if error.errno != errno.EINVAL:  # A corrupt file may make it seek to before the start.
            raise
        raise ProblemError("bad_audio", f"is corrupt. {REENCODE}") from None


class Track:
    """It has the methods of soundfile's reader that we use. A sample's position follows from its timestamp."""

    format, frames = "", sys.maxsize  # Many such files declare no length, or only an estimate.

    def __init__(self, file: BinaryIO) -> None:
        import av

        with _explaining():
            self._container: Any = av.open(file, "r", options=_OPTIONS, metadata_errors="ignore")
            if not self._container.streams.audio:
                raise ProblemError("bad_audio", "has no sound")
            self._stream = self._container.streams.best("audio") or self._container.streams.audio[0]
            frames = self._container.decode(self._stream)
            if (first := next(frames, None)) is None:
                raise ProblemError("bad_audio", "holds no samples")
            self.samplerate: int = first.sample_rate
            self._layout, self._origin = first.layout, first.time or 0
            self._blocks = self._in_time(first, frames, 0)
        self._held = np.zeros((0, first.layout.nb_channels), "float32")

    def seek(self, position: int) -> int:
        if (seconds := position / self.samplerate - _SECONDS_BEFORE) > 0:
            with _explaining():
                self._container.seek(int((self._origin + seconds) / self._stream.time_base), stream=self._stream)
                frames = self._container.decode(self._stream)
                first = next(frames, None)
            self._blocks = self._in_time(first, frames, position) if first else iter(())
        else:
            self.read(position)
        return position

    def read(self, count: int, dtype: str = "float32", always_2d: bool = True) -> NDArray[np.float32]:
        blocks, size = [self._held], len(self._held)
        with _explaining():
            while size < count and (block := next(self._blocks, None)) is not None:
                blocks.append(block)
                size += len(block)
        whole: NDArray[np.float32] = np.concatenate(blocks)
        self._held = whole[count:]
        return whole[:count]

    def _in_time(self, first: Any, rest: Iterator[Any], start: int) -> Iterator[NDArray[np.float32]]:
        """Yield the samples from `start` on. A gap in the timestamps becomes silence."""
        import av

        rate, frame = self.samplerate, first
        converter, position = av.AudioResampler("fltp", self._layout, rate), min(start, self._position_of(first, start))
        while frame is not None:
            gap = self._position_of(frame, position) - position
            if gap < -SECONDS_OF_DRIFT * rate:
                raise ProblemError("bad_audio", f"has timestamps that go backwards, as joined files do. {REENCODE}")
            while gap > _SECONDS_OF_JITTER * rate:
                yield np.zeros((step := min(gap, rate), self._layout.nb_channels), "float32")[
                    max(0, start - position) :
                ]
                position, gap = position + step, gap - step
            for each in converter.resample(frame):
                yield each.to_ndarray().T[max(0, start - position) :]
                position += each.samples
            frame = next(rest, None)

    def _position_of(self, frame: Any, otherwise: int) -> int:
        return otherwise if frame.time is None else round((frame.time - self._origin) * self.samplerate)

    def close(self) -> None:
        self._container.close()
