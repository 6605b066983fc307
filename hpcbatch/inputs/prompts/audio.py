"""Checks recordings, cuts them into windows at their pauses, and decodes a window."""

import contextlib
import errno
import io
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcbatch.spec.prompt import Attachment, Recording
from hpcbatch.spec.results import ProblemError

SUFFIXES = ("wav", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff")
MAX_HOURS = 10
_STEPS_A_SECOND = 10  # at which the loudness is measured
_STEPS_A_BLOCK = 100
_STEPS_OF_A_PAUSE = 3
_SHARE_SEARCHED = 1 / 3  # of a window, at its end, for a pause
_LEAST_STEPS = 20  # of the last window. A model invents words for a very short one.
_MOST_TAG_BYTES = 8 << 10  # after the audio of a compressed file
_LOUDEST = 4  # A lossy decoder may go somewhat past 1.
_REENCODE = "Convert it, as with: ffmpeg -i FILE out.flac"


@contextlib.contextmanager
def _open(source: str | bytes) -> Iterator[tuple[Any, Any]]:
    """Yield the decoder, and the file under it."""
    import soundfile

    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb", buffering=0) as file:
        try:
            with soundfile.SoundFile(file if isinstance(source, bytes) else os.dup(file.fileno())) as sound:
                yield sound, file
        except soundfile.LibsndfileError as error:
            if error.error_string.startswith("System error"):  # The storage is at fault, and not the row.
                raise OSError(errno.EIO, error.error_string) from error
            raise ProblemError("bad_audio", f"is corrupt, or none of WAV, FLAC, MP3 and Ogg. {_REENCODE}") from None


def inspect(source: str | bytes) -> Recording:
    """`source` is a path or the content. Only decoding all of it gives its true length."""
    with _open(source) as (sound, file):
        rate, step = sound.samplerate, _step(sound.samplerate)
        frames, loudness = 0, []
        while len(block := sound.read(step * _STEPS_A_BLOCK, "float32", always_2d=True)):
            if (frames := frames + len(block)) > MAX_HOURS * 3600 * rate:
                raise ProblemError("too_large", f"is longer than the limit of {MAX_HOURS} hours. Split it")
            loudness.append(np.add.reduceat(np.square(block).sum(1), range(0, len(block), step)))
        # libsndfile stops at the length in the first header. Joined files, and some MP3 files, go on after that.
        if sound.format in ("MP3", "OGG", "FLAC") and _unread_bytes(file) > _MOST_TAG_BYTES:
            raise ProblemError("bad_audio", f"goes on after the {frames / rate:.1f} s that it declares. {_REENCODE}")
    if not frames or not np.isfinite(whole := np.concatenate(loudness)).all():
        raise ProblemError("bad_audio", "holds no samples, or some that are not numbers")
    return Recording(rate, 0, frames, whole)


def _unread_bytes(file: Any) -> int:
    position: int = file.tell()
    return int(file.seek(0, os.SEEK_END)) - position


def _step(rate: int) -> int:
    return max(1, rate // _STEPS_A_SECOND)


def windows(loaded: Attachment, seconds: float) -> list[Attachment]:
    """Cut at the quietest moment near each window's end, so that few words are split."""
    assert loaded.recording
    whole, step = loaded.recording, _step(loaded.recording.rate)
    most, cuts = int(seconds * whole.rate) // step, [0]
    loudness = np.convolve(whole.loudness, np.ones(_STEPS_OF_A_PAUSE), "same")
    while whole.end - cuts[-1] * step > seconds * whole.rate:
        first = cuts[-1] + int(most * (1 - _SHARE_SEARCHED))
        last = max(first + 1, min(cuts[-1] + most, len(whole.loudness) - _LEAST_STEPS))
        cuts.append(last - 1 - int(loudness[first:last][::-1].argmin()))
    edges = itertools.pairwise([*(cut * step + step // 2 if cut else 0 for cut in cuts), whole.end])
    return [
        replace(loaded, digest=f"{loaded.digest} {start}-{end}", recording=Recording(whole.rate, start, end))
        for start, end in edges
    ]


def decode(loaded: Attachment, rate: int) -> NDArray[np.float32]:
    """Return its samples as one channel, at this rate."""
    import soxr

    assert loaded.recording
    part = loaded.recording
    with _open(loaded.data or loaded.source) as (sound, _):
        if part.start:
            sound.seek(part.start)
        block = sound.read(part.end - part.start, "float32", always_2d=True)
    if len(block) < part.end - part.start:
        raise ProblemError("bad_audio", "the audio has become shorter since it was checked")
    samples: NDArray[np.float32] = block.mean(1)
    return samples if rate == part.rate else soxr.resample(samples, part.rate, rate)


def from_array(samples: Any, rate: Any) -> bytes:
    """Return a file of decoded audio, as `datasets` gives it: one list of samples, or one for each channel."""
    import soundfile

    try:  # Not as WAV, whose header for floats holds the time, and would change the request's hash.
        soundfile.write(file := io.BytesIO(), array := np.asarray(samples, "float32").T, rate, "FLOAT", format="AU")
    except (TypeError, ValueError, RuntimeError):
        raise ProblemError("bad_audio", "decoded audio needs numbers in 'array', and a 'sampling_rate'") from None
    if np.abs(array).max(initial=0) > _LOUDEST:
        raise ProblemError("bad_audio", "decoded audio lies between -1 and 1; divide 16-bit samples by 32768")
    return file.getvalue()
