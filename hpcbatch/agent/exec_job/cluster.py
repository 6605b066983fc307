"""One node of a Ray cluster that exists for one command, which the first node runs."""

import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hpcbatch.agent.exec_job.folder import CommandResult, ExecJob
from hpcbatch.agent.ray_node import RayNode
from hpcbatch.errors import HpcbatchError
from hpcbatch.host import logs
from hpcbatch.host.process_tree import ProcessTree
from hpcbatch.slurm import commands as slurm
from hpcbatch.store import files
from hpcbatch.store.attempts import RayHead

T = TypeVar("T")


class _OverError(Exception):
    pass


@dataclass
class ExecNode:
    job: ExecJob
    hosts: list[str]
    index: int
    scratch: Path
    stopped: Callable[[], bool]

    def __post_init__(self) -> None:
        self.attempt = self.job.attempt(slurm.restart_count())
        self._ray: RayNode | None = None
        self._script: ProcessTree | None = None

    def serve(self) -> None:
        try:
            ray, cluster = self._join()
            if self.index:
                self._wait(lambda: None)
            else:
                self.attempt.announce_head(RayHead(0, cluster))
                self._wait(lambda: not self._absent(), lambda: f"{', '.join(self._absent())} did not join")
                self._run_script(ray, cluster)
        except _OverError:
            pass
        finally:
            for process in filter(None, [self._script, self._ray.process if self._ray else None]):
                process.stop()
            if not self.index:
                self.attempt.mark_over()

    def _join(self) -> tuple[RayNode, str]:
        head = self._wait(self.attempt.head, lambda: f"{self.hosts[0]} started no head") if self.index else None
        self._ray = ray = RayNode(
            self.job.resources,
            hosts=self.hosts,
            rank=self.index,
            head=head.address if head else None,
            gpus=self.job.record.gpus,
            token=self._wait(self.attempt.token, lambda: "Ray's token could not be read"),
            scratch=self.scratch,
            log=self.job.path / f"{socket.gethostname()}-ray.log",
            runs_user_script=True,
        )
        cluster = self._wait(ray.cluster_address, lambda: "Ray did not start")
        files.create(self.attempt.path / f"ready-{self.index}", b"\n", sync=False)
        return ray, cluster

    def _absent(self) -> list[str]:
        present = files.names_in(self.attempt.path)
        return [host for node, host in enumerate(self.hosts) if f"ready-{node}" not in present]

    def _run_script(self, ray: RayNode, cluster: str) -> None:
        # So that `python` is the one that has this Ray.
        env = ray.env | {"RAY_ADDRESS": cluster, "PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}"}
        env.setdefault("PYTHONUNBUFFERED", "1")
        # For a missing program, the shell prints a clear message and exits with 127.
        command = ["/bin/sh", "-c", 'exec "$@"', "hpcbatch exec", *(self.job.record.command or ())]
        self._script = script = ProcessTree(command, env, self.job.output, self.scratch, self.job.resources.workdir)
        self._wait(lambda: not script.is_running())
        self.job.finish(CommandResult(script.exit_code or 0))

    def _wait(self, check: Callable[[], T | None], on_timeout: Callable[[], str] | None = None) -> T:
        """Poll until `check` has a result. Without `on_timeout`, there is not a time limit."""
        deadline = time.monotonic() + self.job.resources.timeouts.join
        while not (found := check()):
            if self.stopped() or self.job.outcome():
                raise _OverError
            if self._ray and not self._ray.process.is_running():
                time.sleep(1)  # A signal that ended Ray reaches this process too.
                if self.stopped() or self.job.outcome():
                    raise _OverError
                self._ray.save_logs(self._ray.process.log.with_suffix(""))
                raise HpcbatchError(f"Ray died: {logs.last_error(self._ray.process.log)}")
            if on_timeout and time.monotonic() > deadline:
                raise HpcbatchError(f"{on_timeout()} in time (timeouts.join)")
            time.sleep(0.2)
        return found
