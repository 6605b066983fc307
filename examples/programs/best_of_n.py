"""Best of n: a second model scores each of four answers."""

import asyncio

import hpcbatch


async def scored_answer(question, llm: hpcbatch.LLM):
    answer = (await llm.chat(question)).text
    prompt = f"Question: {question}\nAnswer: {answer}\nHow good is the answer, from 1 to 5?"
    verdict = await llm["judge"].chat(prompt, choice=["1", "2", "3", "4", "5"])
    return int(verdict.parsed), answer


async def solve(row, llm: hpcbatch.LLM):
    scored = await asyncio.gather(*(scored_answer(row["question"], llm) for _ in range(4)))
    score, answer = max(scored)
    return {"answer": answer, "score": score}
