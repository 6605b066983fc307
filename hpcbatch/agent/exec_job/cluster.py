"""One node of a Ray cluster that exists for one command, which the first node runs."""

import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hpcbatch.agent.ray_node import RayNode
from hpcbatch.errors import HpcbatchError
from hpcbatch.host import logs
from hpcbatch.host.process_tree import ProcessTree
from hpcbatch.store import files
from hpcbatch.store.attempts import Attempt, Head
from hpcbatch.store.exec_job import ExecJob, Outcome

T = TypeVar("T")


class _OverError(Exception):
    pass


class ExecNode:
    def __init__(
        self,
        exec_job: ExecJob,
        attempt: Attempt,
        hosts: list[str],
        node: int,
        scratch: Path,
        stopped: Callable[[], bool],
    ) -> None:
        self._exec_job, self._attempt, self._hosts, self._node, self._scratch = exec_job, attempt, hosts, node, scratch
        self._stopped = stopped
        self._ray: RayNode | None = None
        self._script: ProcessTree | None = None

    def serve(self) -> None:
        try:
            ray, cluster = self._join()
            if self._node:
                self._wait(lambda: None)
            else:
                self._attempt.announce_head(Head(0, cluster))
                self._wait(lambda: not self._absent(), lambda: f"{', '.join(self._absent())} did not join")
                self._run_script(ray, cluster)
        except _OverError:
            pass
        finally:
            for process in filter(None, [self._script, self._ray.process if self._ray else None]):
                process.stop()
            if not self._node:
                self._attempt.mark_over()

    def _join(self) -> tuple[RayNode, str]:
        head = self._wait(self._attempt.head, lambda: f"{self._hosts[0]} started no head") if self._node else None
        self._ray = ray = RayNode(
            self._exec_job.resources,
            hosts=self._hosts,
            rank=self._node,
            head=head.address if head else None,
            gpus=self._exec_job.record.gpus,
            token=self._wait(self._attempt.token, lambda: "Ray's token could not be read"),
            scratch=self._scratch,
            log=self._exec_job.path / f"{socket.gethostname()}-ray.log",
            runs_user_script=True,
        )
        cluster = self._wait(ray.cluster_address, lambda: "Ray did not start")
        files.create(self._attempt.path / f"ready-{self._node}", b"\n", sync=False)
        return ray, cluster

    def _absent(self) -> list[str]:
        present = files.names_in(self._attempt.path)
        return [host for node, host in enumerate(self._hosts) if f"ready-{node}" not in present]

    def _run_script(self, ray: RayNode, cluster: str) -> None:
        # So that `python` is the one that has this Ray.
        env = ray.env | {"RAY_ADDRESS": cluster, "PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}"}
        env.setdefault("PYTHONUNBUFFERED", "1")
        # The shell says it plainly, and with 127, if there is no such program.
        command = ["/bin/sh", "-c", 'exec "$@"', "hpcbatch exec", *(self._exec_job.record.command or ())]
        self._script = script = ProcessTree(
            command, env, self._exec_job.output, self._scratch, self._exec_job.resources.workdir
        )
        self._wait(lambda: not script.is_running())
        self._exec_job.finish(Outcome(script.exit_code or 0))

    def _wait(self, check: Callable[[], T | None], on_timeout: Callable[[], str] | None = None) -> T:
        """Without `on_timeout`, for as long as it takes."""
        deadline = time.monotonic() + self._exec_job.resources.timeouts.join
        while not (found := check()):
            if self._stopped() or self._exec_job.outcome():
                raise _OverError
            if self._ray and not self._ray.process.is_running():
                time.sleep(1)  # A signal that ended Ray reaches this process too.
                if self._stopped() or self._exec_job.outcome():
                    raise _OverError
                self._ray.save_logs(self._ray.process.log.with_suffix(""))
                raise HpcbatchError(f"Ray died: {logs.last_error(self._ray.process.log)}")
            if on_timeout and time.monotonic() > deadline:
                raise HpcbatchError(f"{on_timeout()} in time (timeouts.join)")
            time.sleep(0.2)
        return found
