"""Answers the calls of the processes under Ray.

They are not Ray calls, because the agent has to keep working when Ray is dead or frozen.
"""

import random
from collections.abc import Callable
from typing import Literal, cast

from hpcbatch.agent.dispatcher import Dispatcher
from hpcbatch.agent.protocol import Claim, Grant, Report, Setup, ShardRequest
from hpcbatch.agent.replicas.supervisor import ReplicaSupervisor
from hpcbatch.errors import describe
from hpcbatch.host import rpc
from hpcbatch.store import files
from hpcbatch.store.attempts import Stop
from hpcbatch.store.claims import Owner

_BORROWERS_AT_ONCE = 8  # for each lender. Hundreds of idle replicas must not all call the last busy one.


class AgentServer:
    """Each caller has a thread of its own."""

    def __init__(
        self,
        supervisor: ReplicaSupervisor,
        dispatcher: Dispatcher,
        check_errors: Callable[[], Stop | None],
        lenders_elsewhere: Callable[[], dict[str, int]] = dict,
    ) -> None:
        self._supervisor = supervisor
        self._dispatcher = dispatcher
        self._check_errors = check_errors
        self._lenders_elsewhere = lenders_elsewhere
        self.has_pipeline = False
        self.failure: str | Stop | OSError | None = None

    def register(self, pid: int, index: int, gpus: list[str]) -> Grant | Literal["wait", "retired"]:
        return self._supervisor.register(pid, index, gpus)

    def report(self, report: Report) -> bool:
        """Return False if the replica is to save its results and stop."""
        self._supervisor.note_report(report)
        if stop := self._check_errors():
            self.fail(stop)
        return not self._supervisor.stopping

    def report_death(self, owner: Owner, cause: str, is_final: bool) -> None:
        self._supervisor.note_death(owner, cause, is_final)

    def free_shards(self) -> tuple[list[int], list[int]] | None:
        """Return this rank's own free shards and the other ranks'. None if the node is stopping."""
        self.note_progress()
        return None if self._supervisor.stopping else self._dispatcher.free_shards()

    def is_free(self, shard: int) -> bool:
        return not self._supervisor.stopping and self._dispatcher.is_free(shard)

    def request_shard(self, owner: Owner, held_rows: int) -> ShardRequest | None:
        self.note_progress()
        return None if self._supervisor.stopping else self._dispatcher.request(owner, held_rows)

    def claim(self, report: Report, shard: int) -> Claim | None:
        # Each claim carries a report: error rows take no time, so a bad input could be through between two reports.
        try:
            return self._dispatcher.claim(report.owner, shard) if self.report(report) else None
        except OSError as error:
            self.fail(error)
            return None

    def find_lender(self, borrower: str) -> str | None:
        """Choose a replica with calls to spare, once no whole shard is left. By chance, so that borrowers spread."""
        lenders = self._lenders_elsewhere() | self._supervisor.lenders()
        lenders.pop(borrower, None)
        if not lenders or self._supervisor.stopping or self._dispatcher.has_free_shards():
            return None
        if random.random() * self._dispatcher.replicas > _BORROWERS_AT_ONCE * len(lenders):
            return None
        return random.choices(list(lenders), list(lenders.values()))[0]

    def note_pipeline(self) -> None:
        self.has_pipeline = True

    def note_progress(self) -> None:
        """Tell the supervisor that the pipeline is not stuck, as during a slow hook or download."""
        self._supervisor.note_pipeline_progress()

    def fail(self, failure: str | Stop | OSError) -> None:
        """Text fails this node, a Stop ends the attempt, and an OSError means that the run folder is lost."""
        self.failure = self.failure or failure
        self._supervisor.stopping = True


def input_failure(error: Exception) -> str | OSError:
    """Return what to pass to `fail` when the input cannot be read or prepared."""
    if isinstance(error, OSError) and files.is_transient(error):
        return error
    return f"cannot prepare the input: {describe(error)}"


def connect(setup: Setup) -> AgentServer:
    return cast(AgentServer, rpc.connect(setup.agent))
