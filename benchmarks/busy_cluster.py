"""Compares --max-gpus with one job of whole nodes, on a test cluster that other people's jobs keep full.

One minute stands for about two hours. The other jobs only sleep. They take 1 GPU up to half of the nodes, ask for 1 to
12 minutes, and use 30 to 100% of that. Some are always waiting, so backfill is the only way past them.
"""

import argparse
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from harness import FAKE, most_at_once, project_on_cluster, questions, unbroken, wait_until

NODES, GPUS_PER_NODE, GPUS = 8, 4, 16
SECONDS_OF_WORK, SECONDS_TO_LOAD, SECONDS_PER_ANSWER, IN_FLIGHT = 180, 5, 2, 8
SECONDS_TO_FILL, BACKLOG = 60, 6
OTHERS_SHAPES = {(1, 1): 35, (1, 2): 15, (1, 4): 25, (2, 4): 15, (4, 4): 10}  # nodes and GPUs on each, with weights
OTHERS_MINUTES = [1, 2, 2, 4, 4, 6, 12]
FLAGS = {
    "whole nodes": ["--nodes", GPUS // GPUS_PER_NODE, "--gpus-per-node", GPUS_PER_NODE],
    # The default would be set by a real model's start-up, which this time scale has no room for.
    "pieces": ["--max-gpus", GPUS, "--set", "slurm.time_min=2"],
}
MEASURES = ("first answers", "done", "GPU-seconds")


def keep_busy(cluster, seed, is_over):
    """The same seed gives the same jobs in the same order."""
    chance = random.Random(seed)
    while not is_over.is_set():
        for _ in range(BACKLOG - len(cluster.slurm("squeue", "-h", "-n", "others", "-t", "PD", "-o", "%i").split())):
            [(nodes, gpus)] = chance.choices(list(OTHERS_SHAPES), list(OTHERS_SHAPES.values()))
            minutes = chance.choice(OTHERS_MINUTES)
            seconds = int(minutes * 60 * chance.uniform(0.3, 1)) - 2
            size = [f"--nodes={nodes}", f"--gpus-per-node={gpus}", f"--time={minutes}"]
            cluster.slurm("sbatch", "--job-name=others", "--output=/dev/null", *size, f"--wrap=sleep {seconds}")
        is_over.wait(2)


def measure(way, seed, tp):
    """Without a seed, the cluster is empty."""
    with project_on_cluster(NODES, TESTBED_GPUS=str(GPUS_PER_NODE)) as (project, cluster):
        project.env |= {"FAKE_DELAY": str(SECONDS_PER_ANSWER), "FAKE_LOAD": str(SECONDS_TO_LOAD)}
        given = questions(GPUS // tp * IN_FLIGHT * SECONDS_OF_WORK // SECONDS_PER_ANSWER)
        engine = {"name": FAKE, "tp": tp, "max_in_flight": IN_FLIGHT}
        rows = project.write(given, engine=engine, slurm={"time": "8", "cpus_per_gpu": 1})
        others = threading.Thread(target=keep_busy, args=(cluster, seed, is_over := threading.Event()), daemon=True)
        if seed is not None:
            others.start()
            time.sleep(SECONDS_TO_FILL)
        began = time.time()
        project.cli("submit", *FLAGS[way])
        wait_until(lambda: time.sleep(2) or not cluster.slurm("squeue", "-h", "-n", "hpcbatch-out"), "the end", 3600)
        is_over.set()
        assert project.exported() == unbroken(rows), project.status()
        spans = wait_until(lambda: time.sleep(3) or cluster.spans("hpcbatch"), "Slurm's accounting")
        assert most_at_once(spans) <= GPUS
        found = (
            project.events("answer")[0]["time"] - began,
            max(path.stat().st_ctime for path in (project.out / "data").iterdir()) - began,
            sum((end - start) * gpus for start, end, gpus in spans),
        )
        figures = ", ".join(f"{name} {value:.0f}" for name, value in zip(MEASURES, found, strict=True))
        print(f"seed {seed}, {way}: {figures}; {len(spans)} jobs; {project.stops()}", flush=True)
        return found


def summary(values, digits):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3, 4, 5])
    parser.add_argument("--empty", action="store_true", help="on an empty cluster, once")
    parser.add_argument("--tp", type=int, default=2, help="GPUs of a replica, and so of a piece")
    parser.add_argument("--at-once", type=int, default=1, help="clusters that run side by side")
    options = parser.parse_args()
    seeds = [None] if options.empty else options.seeds
    with ThreadPoolExecutor(options.at_once) as threads:
        runs = {(way, seed): threads.submit(measure, way, seed, options.tp) for seed in seeds for way in FLAGS}
    for position, name in enumerate(MEASURES):
        whole, pieces = ([runs[way, seed].result()[position] for seed in seeds] for way in FLAGS)
        shares = [own / theirs for own, theirs in zip(pieces, whole, strict=True)]
        print(f"{name}: whole nodes {summary(whole, 0)}, pieces {summary(pieces, 0)}, share {summary(shares, 2)}")


if __name__ == "__main__":
    main()
