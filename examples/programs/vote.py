"""Self-consistency: sample answers three at a time, and stop once one leads by three votes."""

import asyncio
from collections import Counter

import hpcbatch


async def solve(row, llm: hpcbatch.LLM):
    votes = Counter()
    for _ in range(3):
        calls = (llm.chat(f"{row['question']} Give only the number.", regex="-?[0-9]{1,6}") for _ in range(3))
        votes.update(int(reply.parsed) for reply in await asyncio.gather(*calls))
        (answer, most), *others = votes.most_common(2)
        if most - sum(count for _, count in others) >= 3:
            break
    return {"answer": answer, "agreement": most / votes.total()}
