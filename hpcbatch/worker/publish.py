"""Assembles and commits a finished shard, in the replica or in a process of its own."""

import pickle
import signal
import subprocess
import sys
from dataclasses import dataclass

from hpcbatch.agent.protocol import Claim
from hpcbatch.host.process_tree import SLURM_SIGNALS
from hpcbatch.spec.results import Problem
from hpcbatch.store import files
from hpcbatch.store.claims import Owner
from hpcbatch.store.commit import commit
from hpcbatch.store.launches import Launch
from hpcbatch.worker.assembly import Assembly
from hpcbatch.worker.children.hooks import HookResult
from hpcbatch.worker.prepared import PreparedShard
from hpcbatch.worker.records import LargeSamples

# The checksum of the file, if this owner wrote one, and the problems that rows got after their samples were finished.
Published = tuple[str | None, list[Problem]]


@dataclass
class FinishedShard:
    launch: Launch
    owner: Owner
    claim: Claim
    epoch: int
    shard: PreparedShard
    large: LargeSamples
    hook_results: dict[int, HookResult]
    dimensions: int | None

    def publish(self) -> Published:
        folder, number = self.launch.folder, self.shard.number
        with folder.ignoring_errors_if_committed(number):
            assembly = Assembly(self.launch, self.shard, self.large, self.hook_results, self.dimensions)
            written = commit(folder, number, assembly, self.owner, self.claim.taken_over, self.epoch)
            return written, assembly.late_problems()
        return None, []

    def publish_from_a_child(self) -> Published:
        """For rows of hundreds of MB, which Arrow needs whole. A child gives all of that memory back.

        If the child fails, this process tries, and so gets the error itself.
        """
        before = signal.pthread_sigmask(signal.SIG_BLOCK, SLURM_SIGNALS)  # The child inherits this.
        try:
            command = [sys.executable, "-P", "-m", __name__]
            child = subprocess.run(command, input=pickle.dumps(self), stdout=subprocess.PIPE, check=False)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return self.publish() if child.returncode else pickle.loads(child.stdout)


if __name__ == "__main__":
    given: FinishedShard = pickle.load(sys.stdin.buffer)
    files.set_retry_seconds(given.launch.job.timeouts.storage)
    pickle.dump(given.publish(), sys.stdout.buffer)
