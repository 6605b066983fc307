"""Kills replicas, drivers, raylets and nodes at random during one run, and counts what that cost."""

import argparse
import contextlib
import os
import random
import time
from collections import Counter

import psutil
from harness import FAKE, project_on_cluster, questions, unbroken, wait_until

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--rows", type=int, default=80000)
parser.add_argument("--interval", type=float, default=4, help="mean seconds between faults")
options = parser.parse_args()
chance = random.Random(options.seed)
NODES = ["node1", "node2", "node3"]
TARGETS = {"replica": "ReplicaStage", "driver": "-m hpcbatch.pipeline.driver", "raylet": "raylet/raylet"}


def kill_process(project, cluster, node, word):
    init = (cluster.folder / "state/pid" / node).read_text().split()[0]
    for process in project.processes(word):
        with contextlib.suppress(psutil.Error, OSError):
            is_there = os.path.samefile(f"/proc/{process.pid}/ns/uts", f"/proc/{init}/ns/uts")
            if is_there and "keeper" not in " ".join(process.cmdline()):
                process.kill()
                return True
    return False


def kill_node(project, cluster, node):
    cluster.call("kill-node", node)
    wait_until(lambda: "down" in cluster.slurm("sinfo", "-h", "-n", node, "-o", "%T"), "Slurm to notice")
    cluster.call("revive-node", node)
    return True


with project_on_cluster(len(NODES)) as (project, cluster):
    project.env["FAKE_DELAY"] = "0.25"
    rows = project.write(questions(options.rows), engine={"name": FAKE, "max_restarts": 100})
    began = time.monotonic()
    project.cli("submit", "--nodes", len(NODES))
    faults = Counter()
    while (status := project.status())["state"] in ("queued", "running"):
        # Faults come between spells of progress, as on a real cluster. Without any, a run rightly gives up.
        if status["rows_done"] == project.rows_done():
            continue
        time.sleep(chance.expovariate(1 / options.interval))
        [kind], node = chance.choices([*TARGETS, "node"], [10, 2, 1, 1]), chance.choice(NODES)
        struck = (
            kill_node(project, cluster, node) if kind == "node" else kill_process(project, cluster, node, TARGETS[kind])
        )
        if struck:
            faults[kind] += 1
            print(f"{time.monotonic() - began:5.0f} s: killed {kind} on {node}", flush=True)
    assert status["state"] == "done", status

    found, expected = project.exported(), unbroken(rows)
    copies = Counter(row["row_index"] for row in found)
    print(f"{len(rows)} rows in {time.monotonic() - began:.0f} s; attempts: {project.stops()}")
    print(f"faults: {faults.total()} {dict(faults)}")
    print(f"rows lost: {len(rows) - len(copies)}, duplicated: {len(found) - len(copies)}")
    print(f"rows wrong or failed: {sum(row != expected[row['row_index']] for row in found)}")
    print(f"answers redone: {len(project.events('answer')) - len(rows)}")
