"""Digests of a model's files. Small files are read whole. Weights can fill a terabyte, so each tensor is sampled."""

import contextlib
import functools
import itertools
import json
import os
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from hpcbatch.engines.models.fetching import embedding_modules
from hpcbatch.spec.job import Job, locate
from hpcbatch.spec.plan import file_checksum
from hpcbatch.spec.work import Model, other_tokenizer

_SMALL_FILE_BYTES = 64 << 20
_BLOCK_BYTES = 16 << 10
_BLOCKS_PER_FILE = 512  # or one for each tensor, if that is more
_THREADS = 32  # A cluster's file system takes milliseconds for each read.
# No engine reads these: notes, a trainer's state, and the jobs and results that people keep beside a checkpoint.
_UNREAD = re.compile(
    r"\..*|(readme|licen[sc]e|notice|optimizer|scheduler|rng_state|trainer_state|training_args|events\.out).*"
    r"|.*(results\.json|\.(md|log|out|err|sh|ya?ml|jsonl|csv|parquet|html|png|jpg|pdf))",
    re.IGNORECASE,
)


def model_files(job: Job, model: Model) -> dict[str, Path]:
    """Return the files in the user's own folders, each under a name that moving its folder does not change."""
    folders = {}
    own = locate(job, model.location)
    # A mere name for a model may happen to be a folder's too, such as the output's.
    may_be_a_name = job.engine.traits.is_server or own.resolve() == locate(job, job.output).resolve()
    if not model.revision and (os.path.exists(own / "config.json") or not may_be_a_name):
        folders["model"] = own
    if job.lora and not (model.lora and model.lora.revision):
        folders["lora"] = locate(job, job.lora)
    if isinstance(tokenizer := other_tokenizer(job.engine.args), str):
        folders["tokenizer"] = locate(job, tokenizer)
    return {f"{key}/{path.relative_to(root)}": path for key, root in folders.items() for path in _files_in(root)}


def _files_in(folder: Path) -> Iterator[Path]:
    if not os.path.isdir(folder):
        yield from filter(os.path.isfile, [folder])
        return
    inner = {"", "additional_chat_templates", *(module.get("path", "") for module in embedding_modules(folder))}
    for path in sorted(path for name in inner for path in (folder / name).glob("*")):
        if path.is_file() and not _UNREAD.fullmatch(path.name) and os.access(path, os.R_OK):
            yield path


def digests(files: Mapping[str, Path]) -> dict[str, str]:
    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip(files, threads.map(_digest, files.values()), strict=True))


def _digest(path: Path) -> str:
    if (stat := path.stat()).st_size <= _SMALL_FILE_BYTES:
        return file_checksum(str(path))
    return _sampled_digest(path, stat.st_size, stat.st_ctime_ns)


@functools.lru_cache(4096)
def _sampled_digest(path: Path, size: int, changed: int) -> str:
    """`changed` is for the cache: a Processor or a sweep asks again and again."""
    starts = sorted({0, size, *(start for start in _tensor_starts(path) if 0 < start < size)})
    digest, blocks = xxhash.xxh3_128(str(starts).encode()), max(1, _BLOCKS_PER_FILE // (len(starts) - 1))
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for start, end in itertools.pairwise(starts):
            count = min(blocks, -((start - end) // _BLOCK_BYTES))
            for step in range(1, count + 1):
                stop = start + (end - start) * step // count
                digest.update(os.pread(file.fileno(), min(_BLOCK_BYTES, stop - start), max(start, stop - _BLOCK_BYTES)))
    return digest.hexdigest()


def _tensor_starts(path: Path) -> list[int]:
    """A file of another format is sampled evenly."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile):
        if path.suffix != ".safetensors":
            with zipfile.ZipFile(path) as archive:  # PyTorch saves each tensor as a member.
                return [member.header_offset for member in archive.infolist()]
        with path.open("rb") as file:
            [length] = struct.unpack("<Q", file.read(8))
            tensors = json.loads(file.read(min(length, _SMALL_FILE_BYTES)))
        return [8 + length + each["data_offsets"][0] for name, each in tensors.items() if name != "__metadata__"]
    return []


def changed_files(job: Job, model: Model, since: float) -> list[str]:
    """Return the names of those that are no longer the model's. Only files touched after `since` are read."""
    known, files = model.files or {}, model_files(job, model)
    touched = {name: path for name, path in files.items() if name in known and path.stat().st_ctime >= since}
    return [name for name, digest in digests(touched).items() if digest != known[name]]
