"""Strikes one run with random faults, on a caching file system, and counts what that cost. Nobody resumes it."""

import argparse
import contextlib
import os
import random
import time
from collections import Counter

import psutil
from harness import STREAMING, most_at_once, project_on_cluster, questions, unbroken, wait_until

NODES = ["node1", "node2", "node3"]
PROCESSES = {"replica": "replica_host", "driver": "-m hpcbatch.worker.driver", "raylet": "raylet/raylet"}
OPERATIONS = ["open", "write", "sync", "rename", "link", "stat", "list", "mkdir"]
WEIGHTS = {"one I/O error": 120, "I/O errors": 30, "stall": 30, "replica": 12, "controller": 3}
WEIGHTS |= {"driver": 2, "raylet": 1, "node": 1, "preemption": 1}


class Faults:
    """Each method returns whether its fault struck."""

    def __init__(self, project, cluster, chance):
        self.project, self.cluster, self.chance = project, cluster, chance

    def strike(self, kind, node):
        if kind in PROCESSES:
            return self.kill_process(node, PROCESSES[kind])
        methods = {"one I/O error": self.fail_once, "I/O errors": self.fail_a_while, "stall": self.stall}
        methods |= {"controller": self.stop_controller, "node": self.power_off, "preemption": self.preempt}
        return methods[kind](node)

    def nodes_at_work(self):
        listed = self.cluster.slurm("squeue", "-h", "-t", "running", "-o", "%N").replace("\n", ",")
        return self.cluster.slurm("scontrol", "show", "hostnames", listed).split() if listed else []

    def last(self, mean_seconds):
        time.sleep(self.chance.expovariate(1 / mean_seconds))

    def fail_once(self, node):
        error = self.chance.choice(["EIO", "EIO", "ESTALE", "ETIMEDOUT", "ESHUTDOWN"])
        self.cluster.call("fail", node, self.chance.choice(OPERATIONS), error)
        deadline = time.monotonic() + 3
        while not self.cluster.has_injected(node) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.cluster.call("mend", node)
        return self.cluster.has_injected(node)

    def fail_a_while(self, node):
        self.cluster.call("break", node, "any")
        self.last(2)
        self.cluster.call("mend", node)
        return self.cluster.has_injected(node)

    def stall(self, node):
        hosts = self.chance.choice([[node], NODES])
        self.cluster.call("stall", *hosts)
        self.last(3)
        self.cluster.call("mend", *hosts)
        return True

    def stop_controller(self, _):
        self.cluster.call("stop-controller")
        self.last(5)
        self.cluster.call("start-controller")
        return True

    def preempt(self, _):
        urgent = self.cluster.occupy(len(NODES))
        wait_until(lambda: self.cluster.jobs()[urgent] == "RUNNING", "the preemption")
        self.cluster.slurm("scancel", urgent)
        return True

    def power_off(self, node):
        self.cluster.call("kill-node", node)
        wait_until(lambda: node not in self.nodes_at_work(), "Slurm to notice")
        self.cluster.call("revive-node", node)
        return True

    def kill_process(self, node, word):
        init = (self.cluster.folder / "state/pid" / node).read_text().split()[0]
        for process in self.project.processes(word):
            with contextlib.suppress(psutil.Error, OSError):
                is_there = os.path.samefile(f"/proc/{process.pid}/ns/uts", f"/proc/{init}/ns/uts")
                if is_there and "process_tree" not in " ".join(process.cmdline()):
                    process.kill()
                    return True
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=250)
    parser.add_argument("--max-gpus", type=int, help="in place of one job of three nodes")
    options = parser.parse_args()
    chance, struck = random.Random(options.seed), Counter()
    with project_on_cluster(len(NODES)) as (project, cluster):
        project.out.mkdir()
        cluster.call("mount", project.out)
        project.env |= {"FAKE_DELAY": "0.5", "FAKE_STEP": "0.1", "FAKE_HURRY": str(project.path / "hurry")}
        count = 600 * options.faults
        # One row in 400 takes 40 s, so that most faults strike some unfinished answers.
        given = questions(count, WAIT=[count - 1], **{"TOKENS=400": range(0, count - 1, 400)})
        rows = project.write(given, engine={"name": STREAMING, "max_restarts": 100}, shard_rows=64)
        began, done, faults = time.monotonic(), 0, Faults(project, cluster, chance)
        project.cli("submit", *(["--max-gpus", options.max_gpus] if options.max_gpus else ["--nodes", len(NODES)]))
        while struck.total() < options.faults:
            # Faults come between spells of progress, as on a real cluster. Without any, a run rightly gives up.
            wait_until(lambda done=done: project.rows_done() > done, "progress", 600)
            [kind] = chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
            # Slurm itself fails a job whose log it cannot open, so no fault comes before the tasks are launched.
            wait_until(lambda: ".0\n" in cluster.slurm("squeue", "-h", "-s", "-o", "%i") + "\n", "the job's tasks")
            node = chance.choice(wait_until(faults.nodes_at_work, "the job to run"))
            done = project.rows_done()
            if faults.strike(kind, node):
                struck[kind] += 1
                print(f"{time.monotonic() - began:5.0f} s, {done} rows: {kind} on {node}", flush=True)
        (project.path / "hurry").touch()
        project.open_gate()
        project.cli("status", "out", "--watch")
        assert project.status()["state"] == "done", project.status()

        found, expected = project.exported(), unbroken(rows)
        copies = Counter(row["row_index"] for row in found)
        print(f"{len(rows)} rows in {time.monotonic() - began:.0f} s; attempts: {project.stops()}")
        print(f"most GPUs at once: {most_at_once(cluster.spans('hpcbatch'))}")
        print(f"faults: {struck.total()} {dict(struck)}")
        print(f"rows lost: {len(rows) - len(copies)}, duplicated: {len(found) - len(copies)}")
        print(f"rows wrong or failed: {sum(row != expected[row['row_index']] for row in found)}")
        continued = {event["prompt"] for event in project.events("begin") if event["saved"]}
        inexact = sum(row != expected[row["row_index"]] for row in found if f"Q: {row['q']}" in continued)
        print(f"answers continued from saved tokens: {len(continued)}, not as unbroken: {inexact}")
        print(f"answers redone: {len(project.events('answer')) - len(rows)}")


if __name__ == "__main__":
    main()
