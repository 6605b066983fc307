"""A program of four turns with a tool of one second between them: how full the engine stays, and what a kill costs."""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import local
import psutil
import throughput
import workloads

TURNS = 4
PROGRAM = """
import os, time

def tool(row, turn):
    time.sleep(1)
    with open("steps.log", "a") as log:
        log.write(f"{row} {turn}\\n")
    return "w1 w2 w3 w4 w5 w6 w7 w8"

async def solve(row, llm):
    messages = [{"role": "user", "content": row["prompt"]}]
    for turn, length in enumerate(row["lengths"]):
        if turn:
            result = await llm.step(tool, row["id"], turn)
            messages.append({"role": "user", "content": str(length * 0.004) if "SLOTS" in os.environ else result})
        messages.append((await llm.chat(messages, max_tokens=length, ignore_eos=True)).message)
    return {"turns": len(messages)}
"""


def prepare(folder, count, prompt_of):
    chance = random.Random(0)
    lengths = [[workloads.heavy_tailed(chance, 150, 900) for _ in range(TURNS)] for _ in range(count)]
    rows = [{"id": n, "lengths": each, "prompt": prompt_of(chance, each)} for n, each in enumerate(lengths)]
    local.write_rows(folder / "rows.jsonl", rows)
    (folder / "turns.py").write_text(PROGRAM)
    return sum(map(sum, lengths))


def slots_job(folder, count):
    prepare(folder, count, lambda _, lengths: str(lengths[0] * 0.004))
    engine = {"name": "simulated_engines:Turns", "args": {"slots": 256, "report": str(folder / "report.json")}}
    return local.write_job(folder, program="turns.py:solve", engine=engine), local.environment() | {"SLOTS": "1"}


def slots(folder, options):
    job, env = slots_job(folder, options.rows or 4000)
    local.watch([*local.HPCBATCH, "run", job], env)
    print(f"256 slots: {json.loads((folder / 'report.json').read_text())['busy']:.1%} busy until the input ends")


def kill(folder, options):
    """Only what had finished counts. What was in flight at the kill is in neither log."""
    (job, env), count = slots_job(folder, options.rows or 2000), options.rows or 2000
    logs = {"calls": folder / "calls.log", "steps": folder / "steps.log"}

    def done(kind):
        return logs[kind].read_text().count("\n") if logs[kind].exists() else 0

    process = psutil.Popen([*local.HPCBATCH, "run", job], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)
    while done("calls") < count * TURNS // 3 and process.poll() is None:
        time.sleep(0.1)
    before, seconds = {kind: done(kind) for kind in logs}, 4 + random.random() * 1.5
    time.sleep(seconds)
    local.kill_tree(process)
    rates = {kind: (done(kind) - before[kind]) / seconds for kind in logs}
    local.watch([*local.HPCBATCH, "run", job], env)
    for kind, needed in {"calls": count * TURNS, "steps": count * (TURNS - 1)}.items():
        print(f"finished {kind} done again: {done(kind) - needed}, or {(done(kind) - needed) / rates[kind]:.1f} s")


async def by_hand(folder):
    """What a researcher would write: a task for each row on AsyncLLM, a semaphore, and nothing saved."""
    from contenders import TEMPERATURE, adapt_to_toolchain

    adapt_to_toolchain()
    from transformers import AutoTokenizer
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.sampling_params import RequestOutputKind
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    settings = json.loads((folder / "settings.json").read_text())
    arguments = AsyncEngineArgs(settings["model"], disable_log_stats=True, **settings["args"])
    llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.LLM_CLASS)
    tokenizer, room = AutoTokenizer.from_pretrained(settings["model"]), asyncio.Semaphore(settings["rows_in_flight"])

    async def solve(row):
        messages = [{"role": "user", "content": row["prompt"]}]
        async with room:
            for turn, length in enumerate(row["lengths"]):
                if turn:
                    await asyncio.sleep(1)
                    messages.append({"role": "user", "content": "w1 w2 w3 w4 w5 w6 w7 w8"})
                tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
                params = SamplingParams(
                    temperature=TEMPERATURE,
                    max_tokens=length,
                    ignore_eos=True,
                    output_kind=RequestOutputKind.FINAL_ONLY,
                )
                async for output in llm.generate({"prompt_token_ids": tokens}, params, f"{row['id']}-{turn}"):
                    text = output.outputs[0].text
                messages.append({"role": "assistant", "content": text})

    await asyncio.gather(*(solve({"id": -n, "prompt": "w1", "lengths": [30]}) for n in range(1, 65)))
    began = time.time()
    await asyncio.gather(*map(solve, map(json.loads, (folder / "rows.jsonl").read_text().splitlines())))
    (folder / "seconds").write_text(str(time.time() - began))
    llm.shutdown()


def simulated(folder, options):
    throughput.set_up(options.speed)
    tokens = prepare(folder, options.rows or 2000, lambda chance, _: workloads.text(chance, 150))
    local.write_rows(folder / "warm-up.jsonl", workloads.chat(throughput.WARM_UP_ROWS, 30))
    model, args = str(workloads.write_model(folder / "model", "8b")), {"load_format": "dummy", "max_model_len": 4608}
    engine, sampling = {"name": "contenders:WarmVllm", "args": args}, {"temperature": throughput.TEMPERATURE}
    job = local.write_job(folder, model=model, program="turns.py:solve", engine=engine, sampling=sampling)
    local.watch([*local.HPCBATCH, "run", job])
    ours = local.last_commit(folder / "out") - json.loads((folder / "hpcbatch.json").read_text())["warm"]
    print(f"hpcbatch: {tokens / ours:,.0f} tokens/s", flush=True)
    for rows in options.by_hand:
        (folder / "settings.json").write_text(json.dumps({"model": model, "args": args, "rows_in_flight": rows}))
        local.watch([sys.executable, __file__, "by_hand"], os.environ | {"FOLDER": str(folder)})
        theirs = float((folder / "seconds").read_text())
        print(f"by hand, {rows} rows at once: {tokens / theirs:,.0f} tokens/s; ratio {theirs / ours:.3f}", flush=True)


MEASURES = {each.__name__: each for each in (slots, kill, simulated)}

if __name__ == "__main__" and sys.argv[1:] == ["by_hand"]:
    asyncio.run(by_hand(Path(os.environ["FOLDER"])))
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--rows", type=int, help="in place of each measure's own number")
    parser.add_argument("--speed", type=float, default=1, help="of the simulated H200")
    parser.add_argument("--by-hand", type=int, nargs="+", default=[2000], help="that loop's rows at once")
    given = parser.parse_args()
    for name in given.measures:
        with tempfile.TemporaryDirectory() as place:
            MEASURES[name](Path(place), given)
