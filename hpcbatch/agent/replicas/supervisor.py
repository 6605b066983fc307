"""Watches this node's replicas from outside: gives them GPUs, ends those that hang, and buries the dead."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from hpcbatch.agent.metrics import Chronicle
from hpcbatch.agent.protocol import Grant, Report
from hpcbatch.agent.replicas.environment import engine_variables
from hpcbatch.agent.replicas.followers import Group
from hpcbatch.agent.replicas.restarts import RestartBudget
from hpcbatch.engines.vllm.arguments import args_after_failed_start
from hpcbatch.host import logs, network
from hpcbatch.host.oom import OomWatch
from hpcbatch.store.attempts import Attempt
from hpcbatch.store.claims import Owner
from hpcbatch.store.heartbeats import Tally
from hpcbatch.store.launches import Launch
from hpcbatch.store.suspects import Death, record_death, suspects
from hpcbatch.worker.window import read_board

# Blame waits this long, in case the death was the first sign of a preemption or of Ray going down.
_SECONDS_BEFORE_BLAME = 1.5
_SECONDS_TO_DIE = 60
_UNKILLABLE = "the engine cannot be killed, as when a GPU hangs"


@dataclass
class _Replica:
    grant: Grant
    process: psutil.Process
    active_at: float
    reported_at: float = 0
    held_rows: int = 0
    state: Literal["loading", "working", "flushed", "closed"] = "loading"
    activity: float | None = None
    loaded_at: float = 0
    died_at: float | None = None
    cause: str | None = None
    hung: bool = False
    final: bool = False
    blameless: bool = False


@dataclass(eq=False)
class _Slot:
    gpus: list[str]
    budget: RestartBudget
    replica: _Replica | None = None
    retired_for: str | None = None


class Warden:
    def __init__(
        self,
        launch: Launch,
        attempt: Attempt,
        rank: int,
        gpus: list[list[str]],
        group: Group,
        scratch: Path,
        clock: Callable[[], float],
    ) -> None:
        """`gpus` lists each replica's."""
        self._launch = launch
        self._attempt = attempt
        self._rank = rank
        self._group = group
        self._scratch = scratch
        self._clock = clock
        self._staffed_at = self._fed_at = clock()
        self._slots = [_Slot(own, RestartBudget(launch.job.engine.max_restarts)) for own in gpus]
        self._tallies: dict[Owner, Tally] = {}
        self._engine_args: dict[str, int] = {}  # learnt from failed starts
        self._lock = threading.RLock()  # The heartbeat needs it, so it is never held for a file operation.
        self._oom = OomWatch(clock)
        self.chronicle = Chronicle()
        self.serials_issued = 0
        self.stopping = False

    def enrol(self, pid: int) -> Grant | None:
        with self._lock:
            slot = next((slot for slot in self._slots if not slot.replica and not slot.retired_for), None)
            if slot is None or self.stopping:
                return None
            serial, attempt = self.serials_issued, self._attempt
            call, cache = (
                self._group.call(serial, self._engine_args),
                self._scratch / f"cache-{self._slots.index(slot)}",
            )
            processes = len(self._slots) * self._launch.job.engine.size // self._group.size
            env = engine_variables(slot.gpus, cache, call.address if call else network.LOOPBACK, processes)
            log = self._launch.logs(attempt.number) / f"{socket.gethostname()}-replica-{serial}.log"
            owner = Owner(attempt.launch, attempt.number, self._rank, serial)
            board, leader = self._scratch / f"board-{serial}", (call.address, call.port) if call else None
            grant = Grant(
                owner,
                env,
                len(slot.gpus),
                str(log),
                str(board),
                str(cache),
                self._group.size,
                leader,
                self._engine_args,
            )
            slot.replica = _Replica(grant, psutil.Process(pid), self._clock())
            self.chronicle.note_start(serial, self._slots.index(slot))
            self.serials_issued += 1
            return grant

    def note(self, report: Report) -> None:
        with self._lock:
            self._tallies[report.owner] = report.tally
            self.chronicle.note_report(report)
            if replica := self._find(report.owner):
                now = replica.reported_at = self._clock()
                if replica.state == "loading":
                    replica.loaded_at = now
                if report.activity != replica.activity or report.held_rows == 0:
                    replica.activity, replica.active_at = report.activity, now
                replica.state, replica.held_rows = report.state, report.held_rows

    def note_feeding(self) -> None:
        self._fed_at = self._clock()

    @property
    def served_at(self) -> float:
        """When Ray last did its part: a process in every place, and shards for a replica that has none."""
        return min(self._staffed_at, self._fed_at)

    def note_dying(self, owner: Owner, cause: str, final: bool) -> None:
        with self._lock:
            if replica := self._find(owner):
                replica.cause, replica.final = cause, final

    def patrol(self) -> None:
        self._oom.poll()
        if all(slot.replica or slot.retired_for for slot in self._slots):
            self._staffed_at = self._clock()
        if any(replica.state == "loading" or replica.held_rows for replica in self._replicas()):
            self.note_feeding()
        for slot in self._slots:
            if (replica := slot.replica) is None:
                continue
            now = self._clock()
            if death := self._group.death(replica.grant.owner.serial):
                if replica.cause is None or logs.is_echo(replica.cause):
                    replica.cause = death
                replica.died_at = replica.died_at or now
            if replica.died_at is None and (not _is_running(replica.process) or self._is_overdue(replica, now)):
                replica.died_at = now
            if replica.died_at is None:
                continue
            # The next engine gets these GPUs only when every process of this one is gone.
            if not _kill_group(replica.process.pid):
                if now - replica.died_at > _SECONDS_TO_DIE:
                    slot.retired_for = f"{_UNKILLABLE}. Log: {replica.grant.log}"
                    self.chronicle.note_death(replica.grant.owner.serial, _UNKILLABLE, Path(replica.grant.log))
                    self._vacate(slot, replica)
            elif self.stopping or replica.blameless:
                self._vacate(slot, replica)
            elif now - replica.died_at > _SECONDS_BEFORE_BLAME:
                self._bury(slot, replica)

    def _is_overdue(self, replica: _Replica, now: float) -> bool:
        timeouts = self._launch.job.timeouts
        if replica.state == "loading":
            if now - replica.active_at > timeouts.load:
                replica.cause, replica.final = f"it did not load in {timeouts.load:g} s (timeouts.load)", True
                return True
        elif now - replica.active_at > timeouts.stall:
            if now - replica.reported_at < timeouts.stall / 2 and not read_board(Path(replica.grant.board)):
                replica.active_at = now  # It waits for something else than the engine.
                return False
            replica.cause, replica.hung = (f"it made no progress for {timeouts.stall:g} s (timeouts.stall)", True)
            return True
        return False

    def _bury(self, slot: _Slot, replica: _Replica) -> None:
        cause = replica.cause
        if cause is None or logs.is_echo(cause):
            silent = "its process died without a word: a crash, or a kill for lack of memory (see slurm.mem)"
            cause = logs.cause_in(Path(replica.grant.log)) or cause or silent
        if self._oom.has_killed_lately():
            cause = f"just after the kernel killed a process for lack of host memory, {cause}"
        self.chronicle.note_death(replica.grant.owner.serial, cause, Path(replica.grant.log))
        if replica.state == "loading":
            if not self._learn_engine_args(replica, cause):
                slot.budget.failed_to_start()
            summary = f"the engine failed to start: {cause}"
        else:
            summary = f"the engine {'failed' if replica.final else 'kept failing'}: {cause}"
            if not replica.final:
                self._blame_rows(slot, replica, cause)
        with self._lock:
            if replica.final or slot.budget.is_spent:
                slot.retired_for = f"{summary.rstrip('.')}. Log: {replica.grant.log}"
            self._vacate(slot, replica)
        logs.say(f"Replica {replica.grant.owner} died: {cause}")

    def _learn_engine_args(self, replica: _Replica, cause: str) -> bool:
        """Return whether the next start will have better arguments than this one had."""
        args = args_after_failed_start(cause, self._launch.job.engine.args)
        if not args or args == replica.grant.args:
            return False
        self._engine_args = args
        logs.say(f"The next replica starts with {args}. Put that in engine.args to save a load.")
        return True

    def _vacate(self, slot: _Slot, replica: _Replica) -> None:
        self.chronicle.note_end(replica.grant.owner.serial)
        slot.replica = None

    def _blame_rows(self, slot: _Slot, replica: _Replica, cause: str) -> None:
        folder, owner = self._launch.folder, replica.grant.owner
        board = read_board(Path(replica.grant.board))
        rows = [entry for entry in board if entry.row >= 0]
        probing = any(entry.suspect for entry in rows)
        tally = self._tallies.get(owner, Tally())
        slot.budget.died(
            {entry.row for entry in rows},
            probing=probing,
            answered=tally.finished > tally.failed,
            seconds_worked=self._clock() - replica.loaded_at,
        )
        for shard in {entry.shard for entry in rows}:
            own = sorted({entry.row for entry in rows if entry.shard == shard})
            kind: Literal["engine_hang", "engine_crash"] = "engine_hang" if replica.hung else "engine_crash"
            record_death(folder, shard, owner, Death(own, len(board), probing, kind, cause[:500]))
            for row, suspicion in suspects(folder, shard).items():
                if suspicion.verdict:
                    for each in self._slots:
                        each.budget.excuse(row)

    def excuse_all(self) -> None:
        """The pipeline under the replicas is gone, which is no fault of theirs or of their rows."""
        for replica in self._replicas():
            replica.blameless, replica.died_at = True, self._clock()

    def _find(self, owner: Owner) -> _Replica | None:
        return next((replica for replica in self._replicas() if replica.grant.owner == owner), None)

    def _replicas(self) -> list[_Replica]:
        return [replica for slot in self._slots if (replica := slot.replica)]

    def serials(self) -> tuple[int, list[int]]:
        """How many were issued, and which of them still hold their claims."""
        with self._lock:
            return self.serials_issued, [replica.grant.owner.serial for replica in self._replicas()]

    def any_in(self, *states: str) -> bool:
        return any(replica.state in states and replica.died_at is None for replica in self._replicas())

    def tally(self) -> Tally:
        with self._lock:
            return sum(self._tallies.values(), Tally())

    @property
    def places(self) -> int:
        """Those that have an engine, or will have one again."""
        return len(self._slots) - len(self.retirements)

    @property
    def retirements(self) -> list[str]:
        return [slot.retired_for for slot in self._slots if slot.retired_for]


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill_group(group: int) -> bool:
    """True once the group is empty. The keeper reaps its orphans."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
        return False
    return True
