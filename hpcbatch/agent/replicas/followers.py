"""A rank's view of its followers: the other nodes of a replica that spans several."""

from collections.abc import Callable

from hpcbatch.agent import heartbeat
from hpcbatch.host import network
from hpcbatch.spec.job import Job
from hpcbatch.store.attempts import Attempt
from hpcbatch.store.heartbeats import FollowerHeartbeat, FollowerStart


class Followers:
    """With no followers, it is a replica on one node."""

    def __init__(self, attempt: Attempt, rank: int, hosts: list[str], job: Job, clock: Callable[[], float]) -> None:
        self._attempt, self._rank, self._hosts, self._job, self._clock = attempt, rank, hosts, job, clock
        self._began = self._polled = clock()
        self._seen: dict[
            str, tuple[FollowerHeartbeat, float]
        ] = {}  # with when its counter was first seen at that value
        self._token: bytes | None = None
        self.latest_start: FollowerStart | None = None  # The followers find it in the rank's heartbeat.

    @property
    def nodes(self) -> int:
        return 1 + len(self._hosts)

    def start(self, serial: int, args: dict[str, int]) -> FollowerStart | None:
        """Each follower ends its part of the last replica, and starts its part of this one."""
        if not self._hosts:
            return None
        address = network.own_address(self._hosts, self._job.node.interface)
        self.latest_start = FollowerStart(serial, address, network.free_port_pair(address), args)
        return self.latest_start

    def poll(self) -> None:
        now, seen = self._clock(), dict(self._seen)
        for node_rank, host in enumerate(self._hosts, 1):
            self._token = self._token or self._attempt.existing_token()
            beat = heartbeat.ask(seen[host][0], self._token) if host in seen else None
            beat = beat or self._attempt.follower_beat(self._rank, node_rank)
            if beat and (host not in seen or beat.counter > seen[host][0].counter):
                seen[host] = beat, self._clock()
        self._seen, self._polled = seen, now

    def death(self, serial: int) -> str | None:
        """Why a follower's part of this replica has ended, if one has."""
        ended = ((host, beat) for host, (beat, _) in self._seen.items() if beat.serial == serial and beat.death)
        return next((f"on {host}, {beat.death}" for host, beat in ended), None)

    def failure(self) -> str | None:
        failed = ((host, beat.failure) for host, (beat, _) in self._seen.items() if beat.failure)
        return next((f"its replica also needs {host}, where {failure}" for host, failure in failed), None)

    def loss(self) -> str | None:
        timeouts = self._job.timeouts
        for host in self._hosts:
            if host not in self._seen:
                if self._polled - self._began > timeouts.join:
                    return f"its replica also needs {host}, which did not join in time (timeouts.join)."
            elif self._seen[host][0].has_left or self._polled - self._seen[host][1] > timeouts.silence:
                return f"its replica also needs {host}, which was lost."
        return None

    def warnings(self) -> list[str]:
        return [warning for beat, _ in self._seen.values() for warning in beat.warnings]
