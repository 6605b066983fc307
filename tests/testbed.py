"""Drives slurm/testbed."""

import os
import re
import subprocess

from support import ROOT, wait_until


def most_at_once(spans):
    return max(sum(gpus for start, end, gpus in spans if start <= moment < end) for moment, _, _ in spans)


class Testbed:
    __test__ = False

    def __init__(self, folder, nodes, settings):
        self.folder = folder
        self.nodes = nodes
        self.env = {"TESTBED_DIR": str(folder), **settings}
        self.login = ["env", f"TESTBED_DIR={folder}", str(ROOT / "slurm/testbed"), "exec"]

    def call(self, *arguments, check=True):
        command = [ROOT / "slurm/testbed", *map(str, arguments)]
        result = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        assert not (check and result.returncode), result.stderr
        return result

    def slurm(self, *command):
        return self.call("exec", *command).stdout.strip()

    def jobs(self):
        """The state of each job that is queued or holds nodes."""
        return dict(line.split() for line in self.slurm("squeue", "-h", "-o", "%i %T").splitlines())

    def field(self, job, name):
        """By squeue's name for it. The job may have ended."""
        return self.slurm("squeue", "-h", "-t", "all", "-j", job, "-O", f"{name}:0")

    def limit(self, **limits):
        changes = [f"{name}={value}" for name, value in limits.items()]
        self.call("exec", "sacctmgr", "--immediate", "modify", "user", "root", "set", *changes, check=False)

    def spans(self, name):
        """When each start of the jobs of this name held how many GPUs, by Slurm's own accounting."""
        listing = self.slurm("env", "SLURM_TIME_FORMAT=%s", "sacct", "-DXnP", "-o", "JobName,Start,End,AllocTRES")
        rows = re.findall(rf"(?m)^{name}[^|]*\|(\d+)\|(\d+)\|.*gres/gpu=(\d+)", listing)
        return [tuple(map(int, row)) for row in rows]

    def has_injected(self, host):
        """Whether the fault of the last `fail` or `break` on that host has struck."""
        return "INJECTED" in (self.folder / f"log/{host}.calls").read_text(errors="replace")

    def wait_until_idle(self, timeout=60):
        wait_until(lambda: not self.jobs(), "the queue to empty", timeout)

    def occupy(self, nodes, partition="high"):
        """Starts a job that holds these nodes whole, preempting where it can. `nodes` is a count or their names."""
        which = f"--nodes={nodes}" if isinstance(nodes, int) else f"--nodelist={nodes}"
        options = ["--parsable", "--exclusive", "--output=/dev/null", f"--partition={partition}", which]
        return self.slurm("sbatch", *options, "--wrap=sleep 3600")

    def reset(self):
        self.call("unmount")
        self.call("start-controller")
        self.slurm("scancel", "--user=root")
        self.call("exec", "scancel", "--user=nobody", check=False)  # Slurm 26.05 refuses this user.
        self.call("up", self.nodes)  # revives any node that a test killed
        self.wait_until_idle()
