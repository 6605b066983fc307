"""Takes a replica's finished samples to the journals, and its finished shards to their commits."""

import asyncio
import contextlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from hpcbatch.spec.results import Sample, is_failure, row_error
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.heartbeats import Tally
from hpcbatch.store.progress import ProgressReader
from hpcbatch.worker.assembly import Assembler
from hpcbatch.worker.chores import Chores, StorageFaultError
from hpcbatch.worker.writer import OpenShard

_SECONDS_BETWEEN_SAVES = 1.5
_SECONDS_BETWEEN_LOOKS = 0.05
_MAX_WAITING_COMMITS = 8
_MAX_PARKED = 64
_ANSWERS_SHOWN, _CHARACTERS_SHOWN = 3, 200


class Saver:
    def __init__(self, folder: RunFolder, assembler: Assembler, chores: Chores, tally: Tally) -> None:
        self._folder = folder
        self._assembler = assembler
        self._chores = chores
        self._tally = tally
        self._embeds = folder.plan.task == "embed"
        self._latest: deque[Sample] = deque(maxlen=_ANSWERS_SHOWN)
        self._open: dict[int, OpenShard] = {}
        self._commits: set[asyncio.Task[None]] = set()
        self._parked = 0  # commits that wait for another shard's
        self._parking = asyncio.Lock()  # one of them reads the run's journals for all
        self._thread = ThreadPoolExecutor(1, "journal")  # its own, so that slow commits do not delay the journals

    @property
    def held_rows(self) -> int:
        return sum(shard.unfinished_rows for shard in self._open.values())

    def latest_answers(self) -> list[tuple[int, str]]:
        return [(each.row, (each.text or "")[:_CHARACTERS_SHOWN]) for each in reversed(self._latest)]

    async def room(self) -> None:
        while len(self._commits) - self._parked >= _MAX_WAITING_COMMITS:
            await asyncio.wait(self._commits, timeout=1, return_when=asyncio.FIRST_COMPLETED)

    def take(self, shard: OpenShard) -> None:
        self._open[shard.number] = shard
        if shard.unfinished_rows == 0:
            self._chores.start(self._commit(shard), self._commits)

    def finish(self, shard: OpenShard, sample: Sample) -> None:
        self._tally.tokens += (sample.input_tokens if self._embeds else sample.generated_tokens) or 0
        if sample.text:
            self._latest.append(sample)
        if samples := shard.add(sample):
            self._tally.finished += 1
            if (error := row_error(samples)) and is_failure(error) and not shard.is_retry:
                self._tally.count_failure(error, shard.section)
            if shard.unfinished_rows == 0:
                self._chores.start(self._commit(shard), self._commits)

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
            await self._save()

    async def flush(self) -> None:
        with contextlib.suppress(StorageFaultError):
            await self._save()
        await asyncio.gather(*self._commits, return_exceptions=True)

    async def _save(self) -> None:
        shards = list(self._open.values())
        await self._chores.store(lambda: [shard.save() for shard in shards], thread=self._thread)  # type: ignore[func-returns-value]

    async def _commit(self, shard: OpenShard) -> None:
        for call in shard.hook_calls:
            while not call.done():
                if self._chores.ending.is_set():
                    return  # The next owner sends the remaining rows to the hook.
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        if not shard.has_an_answer():
            await self._let_another_shard_go_first()
            if self._chores.ending.is_set():
                return  # Its journal has it all.
        for problem in await self._chores.store(shard.commit, self._assembler):
            if not shard.is_retry:
                self._tally.count_failure(problem, shard.section)
        del self._open[shard.number]

    async def _let_another_shard_go_first(self) -> None:
        """The first shard settles the hooks' columns in Parquet, and one without an answer shows none of them."""
        if self._parked >= _MAX_PARKED:
            return
        self._parked += 1
        is_last_round, store, ending = False, self._chores.store, self._chores.ending
        async with self._parking:
            while not (await store(self._assembler.knows_its_columns) or is_last_round or ending.is_set()):
                is_last_round = (await store(ProgressReader(self._folder).read)).rows_done == self._folder.plan.rows
                await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
        self._parked -= 1
