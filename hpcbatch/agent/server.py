"""Answers the calls of the driver, the pipeline and the replicas.

They are not Ray calls, because the agent has to keep working when Ray is dead or frozen.
"""

import random
from collections.abc import Callable
from typing import Literal, cast

from hpcbatch.agent.context import Node
from hpcbatch.agent.dispatcher import Dispatcher
from hpcbatch.agent.protocol import Claim, Contact, Grant, ReplicaName, Report, Setup, ShardRequest
from hpcbatch.agent.replicas.followers import Followers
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
        node: Node,
        is_dead_elsewhere: Callable[[Owner], bool] = lambda owner: True,
        check_errors: Callable[[], Stop | None] = lambda: None,
        lenders_elsewhere: Callable[[], dict[str, int]] = dict,
        exchange_elsewhere: Callable[[ReplicaName, bytes], bytes | None] = lambda name, message: None,
    ) -> None:
        """The defaults are for a node that has the run to itself."""
        self._rank = node.attempt.launch, node.attempt.number, node.rank
        self._is_dead_elsewhere, self._check_errors = is_dead_elsewhere, check_errors
        self._lenders_elsewhere, self._exchange_elsewhere = lenders_elsewhere, exchange_elsewhere
        self.followers = Followers(node)
        self.supervisor = ReplicaSupervisor(node, self.followers)
        self.dispatcher = Dispatcher(node, self._is_dead)
        self.has_pipeline = False
        self.failure: str | Stop | OSError | None = None

    def _is_dead(self, owner: Owner) -> bool:
        if owner[:3] == self._rank:
            return owner.serial not in self.supervisor.serials()[1]
        return self._is_dead_elsewhere(owner)

    def register(self, pid: int, index: int, contact: Contact | None = None) -> Grant | Literal["wait", "retired"]:
        return self.supervisor.register(pid, index, contact)

    def contact_of(self, index: int) -> Contact | None:
        return self.supervisor.contact_of(index)

    def report(self, report: Report) -> bool:
        """Return False if the replica is to save its results and stop."""
        self.supervisor.note_report(report)
        if stop := self._check_errors():
            self.fail(stop)
        return not self.supervisor.stopping

    def report_death(self, owner: Owner, cause: str, is_final: bool) -> None:
        self.supervisor.note_death(owner, cause, is_final)

    def free_shards(self) -> tuple[list[int], list[int]] | None:
        """Return this rank's own free shards and the other ranks'. None if the node is stopping."""
        self.note_progress()
        return None if self.supervisor.stopping else self.dispatcher.free_shards()

    def is_free(self, shard: int) -> bool:
        return not self.supervisor.stopping and self.dispatcher.is_free(shard)

    def request_shard(self, owner: Owner, held_rows: int) -> ShardRequest | None:
        self.note_progress()
        return None if self.supervisor.stopping else self.dispatcher.request(owner, held_rows)

    def claim(self, report: Report, shard: int) -> Claim | None:
        # Each claim carries a report: error rows take no time, so a bad input could be through between two reports.
        try:
            return self.dispatcher.claim(report.owner, shard) if self.report(report) else None
        except OSError as error:
            self.fail(error)
            return None

    def find_lender(self, borrower: str) -> str | None:
        """Choose a replica with calls to spare, once no whole shard is left. By chance, so that borrowers spread."""
        lenders = self._lenders_elsewhere() | self.supervisor.lenders()
        lenders.pop(borrower, None)
        if not lenders or self.supervisor.stopping or self.dispatcher.has_free_shards():
            return None
        if random.random() * self.dispatcher.replicas > _BORROWERS_AT_ONCE * len(lenders):
            return None
        return random.choices(list(lenders), list(lenders.values()))[0]

    def exchange_with(self, lender: str, message: bytes) -> bytes | None:
        """Bring a borrower's message to a replica on another node, or in another job."""
        return self._exchange_elsewhere(ReplicaName.parse(lender), message)

    def retired_replicas(self, model: str) -> list[int]:
        """Return the positions, among that model's replicas on this node, of those that will never load again."""
        return self.supervisor.retired_replicas(model)

    def note_pipeline(self) -> None:
        self.has_pipeline = True

    def note_progress(self) -> None:
        """Tell the supervisor that the pipeline is not stuck, as during a slow hook or download."""
        self.supervisor.note_pipeline_progress()

    def fail(self, failure: str | Stop | OSError) -> None:
        """Text fails this node, a Stop ends the attempt, and an OSError means that the run folder is lost."""
        self.failure = self.failure or failure
        self.supervisor.stopping = True


def input_failure(error: Exception) -> str | OSError:
    """Return what to pass to `fail` when the input cannot be read or prepared."""
    if isinstance(error, OSError) and files.is_transient(error):
        return error
    return f"cannot prepare the input: {describe(error)}"


def connect(setup: Setup) -> AgentServer:
    return cast(AgentServer, rpc.connect(setup.agent))
