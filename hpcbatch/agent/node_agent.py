"""One node's part in one attempt: the loop that watches everything, and the orderly way out."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from hpcbatch.agent import stop_conditions
from hpcbatch.agent.clock import AwakeClock
from hpcbatch.agent.dispatcher import Dispatcher
from hpcbatch.agent.error_rate import ErrorRate
from hpcbatch.agent.heartbeat import Publisher
from hpcbatch.agent.peers import ACTIVE, SECONDS_TO_FLUSH, Peers, next_survey
from hpcbatch.agent.protocol import Setup
from hpcbatch.agent.ray_runtime import HeadLostError, Node, NodeFailedError
from hpcbatch.agent.replicas.followers import Group
from hpcbatch.agent.replicas.supervisor import Warden
from hpcbatch.agent.server import NodeDesk, serve
from hpcbatch.errors import describe
from hpcbatch.host import gpus, machine
from hpcbatch.spec.layout import Layout
from hpcbatch.store import files
from hpcbatch.store.attempts import Attempt, Start, Stop
from hpcbatch.store.claims import Owner
from hpcbatch.store.heartbeats import Endpoint, Heartbeat, RankState, Tally
from hpcbatch.store.launches import Launch, gpu_hours
from hpcbatch.store.progress import ProgressReader

_TICK = 0.1
_SECONDS_BETWEEN_TIMELINES = 10
_SECONDS_BETWEEN_SAVED_LOGS = 60
_SECONDS_BETWEEN_AUDITS = 5
_SECONDS_TO_CLOSE = 5


class Rank:
    def __init__(
        self,
        launch: Launch,
        attempt: Attempt,
        start: Start,
        rank: int,
        layout: Layout,
        scratch: Path,
        failure: str | None,
        warnings: list[str],
    ) -> None:
        self._launch, self._attempt, self._start, self._rank = launch, attempt, start, rank
        self._job = job = launch.job
        self._others = [other for other in range(len(start.hosts)) if other != rank]
        self._clock = clock = AwakeClock()
        self._next_survey = self._next_audit = self._next_timeline = 0.0
        self._failure, self._own_warnings = failure, warnings
        self._others_tally = Tally()
        self._has_left = self._is_lost = False
        self._has_storage = True

        replicas, size = layout.replicas_on(rank), layout.gpus_per_replica
        visible = gpus.visible_gpus(os.environ)
        each = [visible[index * size : (index + 1) * size] for index in range(replicas)]
        self._group = Group(attempt, rank, start.followers_of(rank), job, clock)
        self._warden = Warden(launch, attempt, rank, each, self._group, scratch, clock)
        self._chronicle = self._warden.chronicle
        self._incidents_logged, self._next_saving = 0, 0.0
        self._peers = Peers(launch.folder, attempt, job.timeouts, clock)
        self._error_rate = ErrorRate(launch.folder.plan, start.pending, job.max_error_rate)
        self._progress = ProgressReader(launch.folder)
        self._dispatcher = Dispatcher(
            launch.folder, start, rank, self._peers, self._is_dead, job.rebalance, self._error_rate.section_of
        )
        self._desk = NodeDesk(self._warden, self._dispatcher, self._judge_errors)
        setup = Setup(
            str(launch.folder.path),
            launch.number,
            rank,
            self._error_rate.samples_first(start.share(rank), rank),
            replicas,
            size,
            machine.usable_cpus(),
            *serve(self._desk),
        )
        self._node = Node(launch, attempt, start, setup, self._peers, scratch, self._warden, clock)
        node = rank * layout.nodes_per_rank
        self._publisher = Publisher(launch, attempt, start, node, self._heartbeat, self._save_heartbeat, clock)

    def work(self, outside_stop: Callable[[], Stop | None]) -> Stop:
        """Works until there is a reason to stop, and returns it."""
        self._publisher.start()
        try:
            while not (stop := outside_stop() or self._desk.stop or self._survey()):
                if error := self._desk.storage_error or self._publisher.error:
                    raise error
                self._tend_node()
                self._warden.patrol()
                self._save_logs_of_deaths()
                time.sleep(_TICK)
        except HeadLostError as error:
            return Stop("node_lost", str(error))
        except OSError as error:
            if files.is_full(error):
                return Stop("storage", files.explain_storage_fault(error))
            return self._leave_the_work_to_others(error, outside_stop)
        return stop

    def _leave_the_work_to_others(self, error: OSError, outside_stop: Callable[[], Stop | None]) -> Stop:
        """For a node that has lost the run folder. It stays while others work, since they may need its Ray."""
        files.set_retry_seconds(0)
        self._flush()
        self._node.give_up()
        self._has_storage, self._is_lost = False, True
        self._failure = f"it cannot use the output folder: {describe(error)}"
        while not (stop := outside_stop()) and self._peers.any_works_on(self._rank):
            self._warden.patrol()
            time.sleep(1)
        return stop or Stop("node_lost", f"On {self._start.hosts[self._rank]}, {self._failure}.")

    def leave(self) -> None:
        """Saves what is finished, and ends every process of this rank."""
        try:
            self._flush()
            self._has_left = True
            with contextlib.suppress(OSError):
                self._publisher.finish()
            self._wait(lambda: not self._warden.any_in("flushed"), _SECONDS_TO_CLOSE)
            if self._node.is_head:  # The others' replicas need it until they have flushed.
                self.wait_for_others()
        finally:
            self._node.stop()

    def wait_for_others(self) -> None:
        def have_left() -> bool:
            self._peers.survey(whole=True)
            return all(self._peers.standing(rank) in ("left", "silent", "missing") for rank in self._others)

        with contextlib.suppress(OSError):
            self._wait(have_left, SECONDS_TO_FLUSH)

    @property
    def speaks_for_all(self) -> bool:
        return self._node.is_head or self._node.head is None

    def all_have_left(self) -> bool:
        return all(self._peers.standing(rank) == "left" for rank in self._others)

    def _save_logs_of_deaths(self) -> None:
        if self._chronicle.incident_count > self._incidents_logged and time.monotonic() >= self._next_saving:
            self._incidents_logged = self._chronicle.incident_count
            self._next_saving = time.monotonic() + _SECONDS_BETWEEN_SAVED_LOGS
            self._node.save_logs()

    def _tend_node(self) -> None:
        if self._failure:
            return
        try:
            if not self._warden.places:
                raise NodeFailedError(self._warden.retirements[0])
            if failure := self._desk.failure or self._group.failure():
                raise NodeFailedError(failure)
            if loss := self._group.loss():
                self._is_lost = True
                raise NodeFailedError(loss)
            self._node.advance()
        except (NodeFailedError, OSError) as error:
            # A full scratch disk is this node's fault alone.
            if isinstance(error, OSError) and str(error.filename).startswith(str(self._launch.folder.path)):
                raise
            self._flush()
            self._node.save_logs()
            self._node.give_up()
            self._failure = describe(error)

    def _survey(self) -> Stop | None:
        began = time.monotonic()
        if began < self._next_survey:
            return None
        if stop := self._attempt.stop():
            return stop
        if self._launch.is_cancelled():
            return Stop("cancelled")
        self._peers.survey(always=self._node.head.rank if self._node.head else None)
        beats = filter(None, map(self._peers.heartbeat, self._others))
        self._others_tally = sum((beat.tally for beat in beats), Tally())
        self._group.survey()
        self._dispatcher.refresh(self._warden.places)
        self._next_survey = next_survey(self._clock(), began)
        if not self._dispatcher.pending:
            return Stop("done")
        self._node.check_head()
        return self._judge_errors() or self._judge_nodes() or self._audit()

    def _judge_errors(self) -> Stop | None:
        return self._error_rate.judge(self._others_tally + self._warden.tally())

    def _judge_nodes(self) -> Stop | None:
        start, pending = self._start, self._dispatcher.pending
        ranks = [r for r in range(len(start.hosts)) if self._job.rebalance or pending.intersection(start.share(r))]
        standings = {r: self._state() if r == self._rank else self._peers.standing(r) for r in ranks}
        if not ranks or any(standing in ACTIVE for standing in standings.values()):
            return None
        causes = {r: self._failure_of(r) for r in ranks}
        failures = {start.hosts[rank]: cause for rank, cause in causes.items() if cause}
        lost = ["+".join([start.hosts[rank], *start.followers_of(rank)]) for rank in ranks if not causes[rank]]
        return stop_conditions.no_node_can_work(failures, lost)

    def _failure_of(self, rank: int) -> str | None:
        if rank == self._rank:
            return None if self._is_lost else self._failure
        beat = self._peers.heartbeat(rank)
        return beat.failure if beat and not beat.is_lost else None

    def _audit(self) -> Stop | None:
        """Check the limits that span all attempts. One node does it, since it reads much of the run folder."""
        if not self.speaks_for_all or (began := time.monotonic()) < self._next_audit:
            return None
        stop, tally = None, self._others_tally + self._warden.tally()
        if self._job.max_gpu_hours is not None:
            stop = stop_conditions.over_budget(gpu_hours(self._launch.folder), self._job.max_gpu_hours)
        if not stop and self._error_rate.is_high(tally):
            stop = self._error_rate.judge(tally, self._progress.read().errors.total())
        self._next_audit = began + max(_SECONDS_BETWEEN_AUDITS, 20 * (time.monotonic() - began))
        return stop

    def _is_dead(self, owner: Owner) -> bool:
        if owner[:3] == (self._attempt.launch, self._attempt.number, self._rank):
            return owner.serial not in self._warden.serials()[1]
        return self._peers.is_dead(owner)

    def _flush(self) -> None:
        self._warden.stopping = True
        self._wait(lambda: not self._warden.any_in("working"), SECONDS_TO_FLUSH)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(_TICK)
            self._warden.patrol()

    def _state(self) -> RankState:
        if self._has_left:
            return "left"
        if self._failure:
            return "failed"
        return "working" if self._desk.is_fed else "loading" if self._warden.serials_issued else "starting"

    def _warnings(self) -> list[str]:
        host = self._start.hosts[self._rank]
        if self._failure:
            warnings = [f"{host} was left out: {self._failure}"]
        else:
            warnings = [f"{host} lost a replica: {cause}" for cause in self._warden.retirements]
        warnings += [f"{self._start.hosts[rank]} {why}." for rank, why in self._unheard().items()]
        return warnings + self._own_warnings + self._group.warnings()

    def _unheard(self) -> dict[int, str]:
        """The ranks that cannot speak for themselves. The head names them, and any rank names the head."""
        found = {}
        for rank in self._others if self._node.is_head else [self._node.head.rank] if self._node.head else []:
            standing, beat = self._peers.standing(rank), self._peers.heartbeat(rank)
            if beat and not beat.has_storage:
                found[rank] = "cannot use the output folder, so the other nodes do its work"
            elif standing == "missing" and self._node.is_head:
                found[rank] = "did not join in time (timeouts.join): it is stuck, or cannot see the output folder"
            elif standing == "silent" and self._node.is_head:
                found[rank] = "stopped responding"
        return found

    def _heartbeat(self, counter: int, endpoint: Endpoint) -> Heartbeat:
        issued, alive = self._warden.serials()
        chronicle, tally = self._chronicle, self._warden.tally()
        chronicle.note_totals(tally)
        # While its file system stalls for too long, it gives its claims up. It goes on if that comes back.
        is_stalled = self._publisher.seconds_unsaved > self._job.timeouts.storage and not self._has_left
        return Heartbeat(
            counter=counter,
            host=socket.gethostname(),
            state="failed" if is_stalled else self._state(),
            seconds=chronicle.seconds(),
            replicas=self._warden.places,
            serials_issued=issued,
            serials_alive=[] if is_stalled else alive,
            tally=tally,
            failure=self._failure,
            warnings=self._warnings(),
            is_lost=self._is_lost,
            held=self._dispatcher.held(),
            is_reloading=self._desk.is_fed and not self._warden.any_in("working", "flushed", "closed"),
            pace=chronicle.pace(overall=self._has_left),
            answers=chronicle.answers,
            incidents=chronicle.incidents,
            incident_count=chronicle.incident_count,
            unheard=list(self._unheard()),
            endpoint=endpoint,
            call=self._group.latest_call,
            has_storage=self._has_storage and not is_stalled,
        )

    def _save_heartbeat(self, beat: Heartbeat) -> None:
        self._attempt.beat(self._rank, beat)
        if beat.state == "left" or beat.seconds >= self._next_timeline:
            self._next_timeline = beat.seconds + _SECONDS_BETWEEN_TIMELINES
            self._attempt.save_timeline(self._rank, self._chronicle.timeline())
        if beat.state == "left":
            self._attempt.mark_left(self._rank)
