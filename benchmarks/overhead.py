"""What hpcbatch itself costs, around simulated engines. It needs no GPU and no Slurm."""

import argparse
import itertools
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import large_run
import local
import workloads

PLAN = """
import sys, time, hpcbatch
from hpcbatch.launch.opening import opened
from hpcbatch.launch.resolving import resolve
began = time.monotonic()
with opened(resolve(hpcbatch.load_job(sys.argv[1]), has_gpus=False)):
    open(sys.argv[2], "w").write(str(time.monotonic() - began))
"""


def write_questions(folder, count):
    """About 300 bytes a row, with heavy-tailed lengths. No two start alike."""
    chance = random.Random(0)
    texts = [workloads.text(chance, workloads.heavy_tailed(chance, 25)) for _ in range(10_007)]
    with (folder / "rows.jsonl").open("w") as file:
        rows = zip(range(count), itertools.cycle(texts))
        file.writelines(f'{{"id": {n}, "source": "made up", "question": "{n} {text}"}}\n' for n, text in rows)
    return folder / "rows.jsonl"


def instant_job(folder, task="chat"):
    shutil.rmtree(folder / "out", ignore_errors=True)
    engine = {"name": "simulated_engines:Instant", "args": {"report": str(folder / "report.json")}}
    more = {"document": "{{ source }}"} if task == "score" else {}
    return local.write_job(folder, task=task, prompt="Answer: {{ question }}", engine=engine, **more)


def run_instantly(folder, task="chat"):
    """The seconds from the first request to the last commit, and the peaks of memory."""
    _, peaks = local.watch([*local.HPCBATCH, "run", instant_job(folder, task)])
    return local.last_commit(folder / "out") - json.loads((folder / "report.json").read_text())["first_request"], peaks


def slots(folder, options):
    chance = random.Random(0)
    rows = ({"prompt": str(workloads.heavy_tailed(chance, 150) * 0.004)} for _ in range(options.rows or 10_000))
    local.write_rows(folder / "rows.jsonl", rows)
    engine = {"name": "simulated_engines:Slots", "args": {"slots": 256, "report": str(folder / "report.json")}}
    shares = []
    for _ in range(options.repeats):
        local.watch([*local.HPCBATCH, "run", local.write_job(folder, engine=engine, shard_rows=100), "--restart"])
        shares.append(json.loads((folder / "report.json").read_text())["busy"])
    print(f"256 slots, 100-row shards: {statistics.median(shares):.1%} busy until the input ends")


def rows(folder, options):
    write_questions(folder, count := options.rows or 400_000)
    rates = {task: [] for task in options.tasks}
    for _ in range(options.repeats):
        for task in options.tasks:
            rates[task].append(count / run_instantly(folder, task)[0])
    for task, own in rates.items():
        print(f"{task}: {statistics.median(own):,.0f} rows/s ({min(own):,.0f} to {max(own):,.0f})")


def planning(folder, options):
    path = write_questions(folder, options.rows or 20_000_000)
    counting, planned = [], []
    for _ in range(options.repeats + 1):  # The first round fills the page cache.
        began = time.monotonic()
        subprocess.run(["wc", "-l", path], check=True, capture_output=True)
        counting.append(time.monotonic() - began)
        _, peaks = local.watch([sys.executable, "-c", PLAN, instant_job(folder), folder / "seconds"])
        planned.append(float((folder / "seconds").read_text()))
    own, other = statistics.median(planned[1:]), statistics.median(counting[1:])
    print(f"{path.stat().st_size / 1e9:.1f} GB: planning {own:.1f} s, wc -l {other:.2f} s, {own / other:.1f} times")
    print(f"  peak MB: {peaks}")


def grouping(folder, options):
    chance, count = random.Random(0), options.rows or 1_000_000
    text = workloads.text(chance, 350)
    order = chance.sample(range(count), count)
    local.write_rows(folder / "rows.jsonl", ({"question": f"{n // 4} {text} {n}"} for n in order))
    _, peaks = local.watch([sys.executable, "-c", PLAN, instant_job(folder), folder / "seconds"])
    size, seconds = (folder / "rows.jsonl").stat().st_size, float((folder / "seconds").read_text())
    print(f"{size / 1e9:.1f} GB of shuffled documents: planned and grouped in {seconds:.0f} s\n  peak MB: {peaks}")


def growth(folder, options):
    most, found = options.rows or 10_000_000, []
    for count in (most // 10, most):
        write_questions(folder, count)
        seconds, peaks = run_instantly(folder)
        found.append((seconds / count, peaks))
        print(f"{count:,} rows: {seconds / count * 1e6:.1f} µs a row\n  peak MB: {peaks}", flush=True)
    (small_time, small), (large_time, large) = found
    ratios = ", ".join(f"{kind} {large[kind] / small[kind]:.2f}" for kind in small if small[kind] and kind in large)
    print(f"time a row {large_time / small_time:.2f} times; memory: {ratios}")


MEASURES = {
    each.__name__: each
    for each in (slots, rows, planning, grouping, growth, large_run.large_run, large_run.file_operations)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=list(MEASURES), help=f"of: {', '.join(MEASURES)}")
    parser.add_argument("--rows", type=int, help="in place of each measure's own number")
    parser.add_argument("--repeats", type=int, default=3, help="for slots, rows and planning; the median is shown")
    parser.add_argument("--tasks", nargs="+", default=["chat", "embed", "classify", "score"], help="for rows")
    given = parser.parse_args()
    for name in given.measures:
        with tempfile.TemporaryDirectory() as place:
            MEASURES[name](Path(place), given)
