"""How long --reuse takes to match a shuffled input with an old run, and its peak memory over all its processes.

The old run is a real one, made with an engine that answers at once. A hundredth of the rows are edited.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import local

MATCH = """
import sys, hpcbatch
from hpcbatch.launch.opening import opened, reusing
from hpcbatch.launch.resolving import resolve
from hpcbatch.spec.mode import Mode
resolved = resolve(hpcbatch.load_job(sys.argv[1]), Mode(reuse=True), has_gpus=False)
with reusing(resolved) as matched, opened(matched) as run:
    assert run.folder.plan.reuse.samples_reused == int(sys.argv[2])
"""


def rows(order, edited):
    for n in order:
        yield {
            "id": n,
            "prompt": f"What is {n} plus {n % 977}? Think it through{', please' * (edited and n % 100 == 0)}.",
        }


def measure(count):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        local.write_rows(folder / "rows.jsonl", rows(range(count), edited=False))
        engine = {"name": "simulated_engines:Instant", "args": {"report": str(folder / "report.json")}}
        job = local.write_job(folder, engine=engine, order="input")
        local.watch([*local.HPCBATCH, "run", job])
        local.write_rows(folder / "rows.jsonl", rows(random.Random(0).sample(range(count), count), edited=True))
        seconds, peaks = local.watch([sys.executable, "-c", MATCH, job, count - count // 100])
        return {"rows": count, "seconds": round(seconds, 1), "peak_mb": round(peaks["all"])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    for count in parser.parse_args().rows:
        print(json.dumps(measure(count)), flush=True)
