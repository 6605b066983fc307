"""Run folders as jobs would leave them, made without a job."""

import msgspec
from support import questions

from hpcbatch.launch.opening import opened
from hpcbatch.launch.resolving import resolve
from hpcbatch.store.attempts import Start, Stop
from hpcbatch.store.heartbeats import Counters, Heartbeat, Incident, Throughput
from hpcbatch.store.launches import SlurmJob


class Stage:
    """A Slurm job, 7, on the project's run. squeue is a stub, which counts its calls."""

    def __init__(self, project, rows=None, shards=(0,), alongside=False, **settings):
        self.project = project
        project.write(rows or questions(40), **{"shard_rows": 10} | settings)
        project.run_without_ray(shards=shards)
        with opened(resolve(project.job, has_gpus=False)) as run:
            self.launch = run.add_launch("slurm", 2, alongside=alongside)
        self.launch.set_slurm_job(SlurmJob("7", "hpcbatch"))
        project.program_stub("squeue", f'echo "$@" >> {project.path}/calls; echo "$(< {project.path}/queue)"')
        self.queue("RUNNING")

    def queue(self, state, reason="None"):
        (self.project.path / "queue").write_text(f"7|{state}|{reason}|hpcbatch|script")

    @property
    def calls(self):
        path = self.project.path / "calls"
        return len(path.read_text().splitlines()) if path.exists() else 0

    def begin(self, nodes=2, time="2026-01-01T00:00:00+00:00"):
        self.attempt = self.launch.attempt(len(self.launch.attempts()))
        hosts, log = [f"node{rank + 1}" for rank in range(nodes)], self.launch.batch_log()
        self.attempt.begin(Start(time, hosts, 2 * nodes, [1, 2, 3], log_offset=log.stat().st_size if log else 0))
        for rank in range(nodes):
            self.beat(rank)
        return self

    def beat(self, rank, **changes):
        usual = Heartbeat(
            0,
            f"node{rank + 1}",
            "working",
            900,
            2,
            2,
            [0, 1],
            Counters(5, 5),
            None,
            [],
            throughput=Throughput(0.25, 100),
        )
        self.attempt.beat(rank, msgspec.structs.replace(self.attempt.heartbeat(rank) or usual, **changes))

    def log(self, name, text):
        with (path := self.launch.log(self.attempt.number, name)).open("a") as file:
            file.write(text)
        return path

    def death(self, rank, seconds, cause, log_text=""):
        beat = self.attempt.heartbeat(rank)
        log = self.log(f"node{rank + 1}-replica-{len(beat.incidents)}", log_text)
        incidents = [*beat.incidents, Incident(seconds, cause, log.name)]
        self.beat(rank, incidents=incidents, incident_count=len(incidents))
        return log

    def end(self, reason, message="", then="FAILED"):
        self.attempt.request_stop(Stop(reason, message))
        for rank in self.attempt.beating_ranks():
            self.beat(rank, state="left")
        self.attempt.mark_over()
        self.queue(then)
        return self
