"""Long answers on the simulated H200: what stops cost, a replica's memory, and the end of a run."""

import argparse
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import local
import psutil
import throughput
import workloads

from hpcbatch import Run

STOPS = 5
ARGS = {"load_format": "dummy", "max_model_len": 32_768}


def prepare(folder, lengths, engine=None, **settings):
    chance = random.Random(1)
    rows = [workloads.asking(workloads.text(chance, 150), length) for length in lengths]
    local.write_rows(folder / "rows.jsonl", rows)
    model = workloads.write_model(folder / "model", "8b")
    return local.write_job(folder, model=str(model), engine={"name": "vllm", "args": ARGS} | (engine or {}), **settings)


def heavy_tailed(count, median, most):
    chance = random.Random(0)
    return [workloads.heavy_tailed(chance, median, most) for _ in range(count)]


def gpu_totals(log):
    """Sum the last entry of each engine."""
    entries = map(json.loads, log.read_text().split("\n")[:-1] if log.exists() else [])
    last = {entry["pid"]: entry for entry in entries}.values()
    return {name: sum(entry.get(name, 0) for entry in last) for name in ("sampled", "computed", "busy_seconds")}


def recent_rate(log):
    """Tokens a second, over the last 5 s of the last engine."""
    *earlier, last = map(json.loads, log.read_text().split("\n")[:-1])
    first = next(each for each in earlier if each["pid"] == last["pid"] and each["time"] > last["time"] - 5)
    return (last["sampled"] - first.get("sampled", 0)) / (last["time"] - first["time"])


def run_with_stops(folder, lengths, stop):
    """Stop the run at even steps of its tokens. Return the GPU's totals, and each stop's cost and journal size."""
    job, log, stops, lost_before = prepare(folder, lengths), folder / "gpu.jsonl", [], 0
    env = local.environment() | {"SIMGPU_LOG": str(log)}
    for step in range(1, STOPS + 1) if stop else ():
        process = psutil.Popen(
            [*local.HPCBATCH, "run", job], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
        while gpu_totals(log)["sampled"] < sum(lengths) * step / (STOPS + 1):
            if process.poll() is not None:
                raise RuntimeError(f"The run ended early: {Run(folder / 'out').status()}")
            time.sleep(0.5)
        rate = recent_rate(log)
        stop(process)
        process.wait()
        committed = sum(json.loads(path.read_text())["generated_tokens"] for path in folder.glob("out/receipts/*.json"))
        size = sum(path.stat().st_size for path in folder.glob("out/work/*/*.journal"))
        saved = Run(folder / "out").status().generated_tokens
        lost = gpu_totals(log)["sampled"] - saved
        stops.append(f"{(lost - lost_before) / rate:.1f} s of generation lost, {size / (saved - committed):.1f} bytes")
        lost_before = lost
    local.watch([*local.HPCBATCH, "run", job], env)
    # The simulated GPU's token depends on its position alone. A prompt has 152 tokens.
    expected = [[f"w{96 + (152 + n) % 1000}" for n in range(length)] for length in lengths]
    if [row["generated_text"].split() for row in Run(folder / "out").to_arrow().to_pylist()] != expected:
        raise RuntimeError("An answer is not that of an unbroken run.")
    return gpu_totals(log), stops


def measure_stops(stop):
    def measure(folder, options):
        lengths = heavy_tailed(options.rows or 150, 8000, 32_000)
        (totals, stops), needed = run_with_stops(folder, lengths, stop), sum(lengths)
        twice, prefilled = totals["sampled"] - needed, totals["computed"] - totals["sampled"]
        print(f"  {needed:,} tokens; made twice: {twice:,} ({twice / needed:.2%})")
        print(f"  prefilled: {prefilled:,} tokens; the GPU was busy for {totals['busy_seconds']:.1f} s")
        for each in stops:
            print(f"  a stop: {each} of journal a token")

    return measure


def memory(folder, options):
    sampling = {"n": 64, "logprobs": 5, "max_tokens": 16_000}
    job = prepare(folder, [16_000] * (options.rows or 1), sampling=sampling, format=options.format)
    process = psutil.Popen([*local.HPCBATCH, "run", job], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)
    peak = child = 0
    while process.poll() is None:
        peak = max(peak, local.high_water_megabytes(process, "replica_host"))
        child = max(child, local.high_water_megabytes(process, "worker.publish"))
        time.sleep(0.2)
    status, size = Run(folder / "out").status(), sum(path.stat().st_size for path in folder.glob("out/data/*"))
    print(f"  {status.state}: {status.generated_tokens:,} tokens, {size >> 20} MB of {options.format}")
    print(f"  the replica's peak: {peak} MB; that of the child which commits: {child} MB")


def tail(folder, options):
    """All 16 samples of a row have one length, which unbalances the replicas more than separate lengths would."""
    lengths, engine = heavy_tailed(options.rows or 200, 1000, 8192), {"name": "contenders:WarmVllm"}
    job = prepare(folder, lengths, engine, sampling={"n": 16, "temperature": throughput.TEMPERATURE})
    local.write_rows(folder / "warm-up.jsonl", [workloads.asking("w1", 1)])
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "WARM_REPLICAS": "4", "SIMGPU_LOG": str(folder / "ours")}
    local.watch([*local.HPCBATCH, "run", job], env)
    seconds = local.last_commit(folder / "out") - json.loads((folder / "hpcbatch.json").read_text())["warm"]
    print(
        f"  hpcbatch: {seconds:.0f} s; made twice: {gpu_totals(folder / 'ours')['sampled'] / 16 / sum(lengths) - 1:.2%}"
    )

    # The ideal is a perfect split, and a GPU that never waits for the host: bare vLLM on 4 samples of each row.
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    local.write_rows(folder / "rows.jsonl", [row for row in rows for _ in range(4)])
    settings = {"model": str(folder / "model"), "task": "chat", "gpus": 1, "args": ARGS}
    (folder / "settings.json").write_text(json.dumps(settings))
    unhurried = {"SIMGPU_SPEED": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "SIMGPU_LOG": str(folder / "bare")}
    local.watch([local.HPCBATCH[0], local.HERE / "contenders.py", "bare", folder], os.environ | unhurried)
    ideal = gpu_totals(folder / "bare")["busy_seconds"] / options.speed
    print(f"  ideal: {ideal:.0f} s; ratio {seconds / ideal:.3f}")


MEASURES = {
    "unbroken": measure_stops(None),
    "notice": measure_stops(lambda process: process.send_signal(signal.SIGTERM)),
    "kill": measure_stops(local.kill_tree),
    "memory": memory,
    "tail": tail,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--speed", type=float, default=1, help="of the simulated GPU; 1 is its real speed")
    parser.add_argument("--rows", type=int, help="in place of each measure's own number")
    parser.add_argument("--format", default="jsonl", help="of the output, for memory")
    given = parser.parse_args()
    throughput.set_up(given.speed)
    for name in given.measures:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as place:
            MEASURES[name](Path(place), given)
