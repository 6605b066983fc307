"""The real Replica and agent classes in one process, without Ray."""

import asyncio

import pytest
from fake_engine import Echo
from support import MODEL, questions, running_replica, texts

from hpcbatch.worker.model import requests
from hpcbatch.worker.preparer import Preparer


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def test_a_long_answer_holds_up_neither_the_window_nor_the_other_shards(project, monkeypatch):
    project.write(questions(40), shard_rows=4, engine={"name": "fake_engine:Echo", "max_in_flight": 10})
    launch, in_engine, generate = project.create_run(), {}, Echo.generate

    async def held(self, request):
        row = int(request.messages[0]["content"].split()[-1])
        in_engine[row] = asyncio.Event()
        await in_engine[row].wait()
        return await generate(self, request)

    async def scenario():
        async with running_replica(launch, list(range(10))) as (_, hand_over), asyncio.TaskGroup() as tasks:

            async def feed():
                for shard in range(10):
                    await hand_over(shard)

            tasks.create_task(feed())
            for row in range(1, 40):  # Row 0 stays in the engine throughout.
                window = [0, *range(row, min(40, row + 9))]
                await until(lambda: sorted(in_engine) == window)  # noqa: B023
                assert max(launch.folder.begun()) <= window[-1] // 4 + 1, "it claims only what it needs"
                in_engine.pop(row).set()
            await until(lambda: launch.folder.committed() == set(range(1, 10)))
            in_engine.pop(0).set()
            await until(launch.folder.is_finished)

    monkeypatch.setattr(Echo, "generate", held)
    asyncio.run(scenario())
    assert texts(project.exported()) == [f"Q: question {row}" for row in range(40)]


@pytest.mark.model
def test_the_replica_gets_token_ids_and_loads_no_tokenizer_for_them(project, model, monkeypatch):
    project.write(questions(2), model=MODEL, engine="fake_engine:TokenEcho")
    launch = project.create_run()
    prepared = Preparer(launch).prepare(0)
    monkeypatch.setattr(Preparer, "prepare", lambda self, shard: prepared)
    monkeypatch.delattr(requests, "make_encoder")

    async def scenario():
        async with running_replica(launch, [0]) as (_, hand_over):
            await hand_over(0)
            await until(launch.folder.is_finished)

    asyncio.run(scenario())
    assert "<|im_start|>user\nQ: question 1<|im_end|>" in texts(project.exported())[1]
