"""Answers a run's rows on its real engine: unbroken, and then again from each of their tokens. Prints the samples."""

import asyncio
import gzip
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import msgspec

from hpcbatch.agent.replicas.environment import engine_variables, enter_job_environment
from hpcbatch.engines.registry import make_engine
from hpcbatch.host import gpus, network
from hpcbatch.spec import logprobs
from hpcbatch.spec.chunks import Chunk
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.launches import Launch
from hpcbatch.worker.model.call import Call
from hpcbatch.worker.model.client import ModelClient
from hpcbatch.worker.preparer import Preparer


def plain(sample):
    values = msgspec.structs.asdict(sample) | msgspec.structs.asdict(sample.details) | {"details": None}
    for name in ("logprobs", "prompt_logprobs"):
        values[name] = values[name] and [json.loads(line) for line in gzip.decompress(values[name]).splitlines()]
    return msgspec.to_builtins(values)


async def main(launch, scratch, own_gpus):
    engine = make_engine(launch.job, launch.record.model, "chat", len(own_gpus))
    await engine.start()
    samples, chunks, counters = {}, defaultdict(list), Counters()

    def take(call, result):
        chunks[id(call)].append(result) if isinstance(result, Chunk) else samples.update({id(call): result})

    client = ModelClient(launch, engine, scratch / "table", counters, take)
    crash = asyncio.create_task(client.raise_on_crash())

    async def answer(calls):
        """Looks for tokens at every turn of the event loop. A timer would miss a short answer that comes in a burst."""
        client.submit(calls)
        before = counters.tokens
        while not all(id(call) in samples for call in calls):
            time.sleep(0.002)  # Leaves the cores to the engine.
            await asyncio.sleep(0)
            if crash.done():
                crash.result()
            client.collect_tokens(save=True)
        return counters.tokens - before

    def call(row, saved):
        return Call(0, row.index, 0, 1, "", row.prompts[0], row.seeds[0], None, saved)

    found = []
    for row in Preparer(launch).prepare(0).rows:
        await answer([first := call(row, [])])
        whole = samples[id(first)]
        assert whole.details, whole
        tokens, scores = whole.details.generated_token_ids, whole.details.logprobs or b""
        # A truncated answer is also cut after its last token.
        counts = range(1, len(tokens) + (whole.finish_reason == "length"))
        cuts = [
            call(row, [Chunk(row.index, 0, 0, whole.request, tokens[:n], logprobs.head(scores, n))]) for n in counts
        ]
        # And it goes on from what was really saved on the way.
        cuts.append(call(row, chunks[id(first)][:]))
        saved = sum(len(chunk.token_ids) for chunk in chunks[id(first)])
        made = await answer(cuts)
        continued = [plain(samples[id(each)]) for each in cuts]
        found.append({"whole": plain(whole), "continued": continued, "saved": saved, "made": made})
        samples.clear()
        chunks.clear()
    Path("cuts.json").write_text(json.dumps(found))
    await engine.close()


if __name__ == "__main__":
    given, visible = Launch(RunFolder(sys.argv[1]), 1), gpus.visible_gpus(os.environ)
    enter_job_environment(given)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(engine_variables(visible, Path(folder), network.LOOPBACK, 1))
        asyncio.run(main(given, Path(folder), visible))
