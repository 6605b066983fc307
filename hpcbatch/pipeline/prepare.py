"""The CPU stage: from a shard's number to its prompts. It has no side effects, so Ray may replay it."""

import functools
import logging
import pickle
import threading
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from hpcbatch.engines.registry import engine_class
from hpcbatch.engines.tokenizer import encode_chats, load_tokenizer
from hpcbatch.inputs.prompts import Messages, Prompter
from hpcbatch.inputs.reader import read_shard
from hpcbatch.inputs.rows import pack_table
from hpcbatch.pipeline.setup import Setup, call_desk, report_preparation_fault
from hpcbatch.spec.results import Problem
from hpcbatch.store.launches import Launch

TAKE_OVER = -1  # in place of a shard's number: the rank's own shards are used up


@dataclass
class Prepared:
    shard: int
    prompts: list["Messages | array[int] | Problem"]
    places: list[str]
    carried: list[bytes] | bytes  # JSON rows, or a packed table


class Preparer:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._prompter = Prompter(launch.job)
        self._paths = [Path(path) for path in launch.record.inputs]

    @functools.cached_property
    def tokenizer(self) -> Any:
        job = self._launch.job
        if not engine_class(job.engine.name, job.workdir).takes_token_ids:
            return None
        return load_tokenizer(self._launch.record.model.location, job.engine.args)

    def prepare(self, shard: int) -> Prepared:
        folder = self._launch.folder
        rows = read_shard(folder.plan, shard, self._paths, folder.spool_file(folder.manifest.plan))
        chats = [row if isinstance(row, Problem) else self._prompter.render(row) for row in rows.values]
        carried = rows.carried if isinstance(rows.carried, list) else pack_table(rows.carried)
        return Prepared(shard, self._encode(chats), rows.places, carried)

    def harmless_prompt(self) -> "Messages | array[int] | Problem":
        return self._encode([[{"role": "user", "content": "Count from one to twenty, in words."}]])[0]

    def _encode(self, chats: list[Messages | Problem]) -> list["Messages | array[int] | Problem"]:
        return [*(chats if self.tokenizer is None else encode_chats(self.tokenizer, chats))]


class PrepareStage:
    """A Ray Data actor. What it sends on is bytes, so that Arrow never guesses at a row's types."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._launch = setup.open_launch()
        setup.enter_job_environment(self._launch)
        self._preparer = Preparer(self._launch)

    def __call__(self, batch: pa.Table) -> pa.Table:
        [shard] = batch["shard"].to_pylist()
        payload = b""
        try:
            if shard != TAKE_OVER and not self._launch.folder.shard_file(shard).exists():
                payload = pickle.dumps(self._preparer.prepare(shard), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            logging.getLogger(__name__).exception("Cannot prepare shard %d", shard)
            report_preparation_fault(call_desk(self._setup), error)
            threading.Event().wait()  # Raising would kill the replicas before they have saved their results.
        return pa.table({"shard": [shard], "prepared": pa.array([payload], pa.large_binary())})
