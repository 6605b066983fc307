"""The cache budget, against a model of an engine that throws requests out when its KV cache is full."""

import collections
import math
import random
from dataclasses import dataclass

import pytest

from hpcbatch.pipeline.cache_budget import CacheBudget

CAPACITY, SLOTS = 40_000, 256


@dataclass
class Sequence:
    prompt: int
    answer: int
    made: int = 0


def simulate(sizes, max_tokens, budget=None, cached_share=0):
    """Returns the steps until the last request entered, and the share of tokens that were computed again."""
    unsent = collections.deque(Sequence(*each) for each in sizes)
    waiting, running, steps, redone = collections.deque(), [], 0, 0

    def size(each):
        return each.prompt * (1 - cached_share) + each.made + 1

    while unsent:
        while unsent and len(waiting) + len(running) < SLOTS * 1.5 and (budget is None or budget.has_room()):
            waiting.append(unsent.popleft())
            if budget:
                budget.enter(waiting[-1].prompt, max_tokens)
        used = sum(map(size, running))
        while used > CAPACITY:
            waiting.appendleft(running.pop())
            used, redone = used - size(waiting[0]), redone + size(waiting[0])
        while waiting and len(running) < SLOTS and (used := used + size(waiting[0])) <= CAPACITY:
            running.append(waiting.popleft())
        for each in running:
            each.made += 1
            if each.made == each.answer and budget:
                budget.leave(each.prompt, max_tokens)
                budget.learn(each.prompt, each.prompt * cached_share, each.answer)
        running, steps = [each for each in running if each.made < each.answer], steps + 1
        if budget:
            budget.grown = sum(each.made for each in (*running, *waiting))
    return steps, redone / sum(map(sum, sizes))


def lengths(count, prompt, median):
    chance = random.Random(0)
    return [(prompt, math.ceil(chance.lognormvariate(math.log(median), 0.6))) for _ in range(count)]


def test_long_answers_are_seldom_computed_twice():
    sizes = lengths(1500, 20, 300)
    assert simulate(sizes, 4000)[1] > 0.3
    assert simulate(sizes, 4000, CacheBudget(CAPACITY))[1] < 0.05


@pytest.mark.parametrize(("prompt", "cached_share"), [(20, 0), (400, 0), (2000, 0.95)])
def test_short_answers_are_not_held_back_by_a_large_max_tokens_or_a_shared_prefix(prompt, cached_share):
    sizes = lengths(20_000, prompt, 15)
    free, budgeted = (simulate(sizes, 30_000, each, cached_share)[0] for each in (None, CacheBudget(CAPACITY)))
    assert budgeted < 1.1 * free
