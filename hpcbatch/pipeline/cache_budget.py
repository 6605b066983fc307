"""Foresees whether the requests in an engine will outgrow its KV cache.

An engine takes requests while its cache has room now. When their answers grow, it throws some out, and later
computes them again. So a request is held back here until there is room for the answer that it is likely to get.
"""

# Until answers have ended, they are taken to be long. This guess weighs as much as a few of them.
_GUESS, _GUESS_WEIGHT = 4096, 4
_ANSWERS_TO_REMEMBER = 4096
# Requests start at different times, so they do not all hold a whole answer at once.
_SHARE_OF_ANSWER = 0.75
_LEAST_REQUESTS = 4


class CacheBudget:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._requests = self._prompt_tokens = self._max_tokens = 0  # in the engine
        self.grown = 0  # the tokens that those have generated so far
        self._answers = self._generated = self._prompts = self._cached = 0.0  # of recent answers

    def has_room(self) -> bool:
        return self._requests < _LEAST_REQUESTS or self.fullness() < 1

    def fullness(self) -> float:
        # Unfinished answers count too, or the short ones, which end first, would set the length.
        length = (self._generated + self.grown + _GUESS * _GUESS_WEIGHT) / (self._answers + _GUESS_WEIGHT)
        answers = max(self.grown, _SHARE_OF_ANSWER * min(self._max_tokens, self._requests * length))
        prompts = self._prompt_tokens * (1 - self._cached / max(1, self._prompts))
        return (prompts + answers) / self._capacity

    def enter(self, prompt_tokens: int, max_tokens: int) -> None:
        self._requests += 1
        self._prompt_tokens += prompt_tokens
        self._max_tokens += max_tokens

    def leave(self, prompt_tokens: int, max_tokens: int) -> None:
        self._requests -= 1
        self._prompt_tokens -= prompt_tokens
        self._max_tokens -= max_tokens

    def learn(self, prompt_tokens: int, cached_tokens: int, generated_tokens: int) -> None:
        kept = 1 - 1 / _ANSWERS_TO_REMEMBER
        self._answers = self._answers * kept + 1
        self._generated = self._generated * kept + generated_tokens
        self._prompts = self._prompts * kept + prompt_tokens
        self._cached = self._cached * kept + cached_tokens
        self.grown = max(0, self.grown - generated_tokens)
