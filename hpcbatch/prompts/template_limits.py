"""Limits the work that a template may do for one row, so that a wrong one cannot hold a job up."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from jinja2.sandbox import safe_range

from hpcbatch.spec.results import ProblemError

_MAX_STEPS = 250_000  # rounds of loops, and calls
_MAX_ITEMS = 100_000_000  # in a repeated text or list
_MAX_BITS = 1_000_000  # in a power


class StepBudget:
    def __init__(self, steps: int = _MAX_STEPS) -> None:
        self._steps = self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            message = f"the template takes over {self._steps:,} loop rounds and calls for one row"
            raise ProblemError("too_large", message)

    def loop_over(self, items: Iterable[Any]) -> Iterable[Any]:
        """Pay for a loop before it runs, where its length is known."""
        if isinstance(items, Sized):
            self.spend(len(items))
            return items
        return self._one_by_one(items)

    def _one_by_one(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.spend(1)
            yield item

    def range(self, *arguments: int) -> Iterable[int]:
        return self.loop_over(safe_range(*arguments))


def check_operands(operator: str, left: Any, right: Any) -> None:
    if operator == "**":
        is_huge = isinstance(left, int) and isinstance(right, int) and (left.bit_length() - 1) * right > _MAX_BITS
    else:
        items, count = (right, left) if isinstance(left, int) else (left, right)
        is_huge = isinstance(items, Sized) and isinstance(count, int) and len(items) * count > _MAX_ITEMS
    if is_huge:
        raise ProblemError("too_large", f"a {operator} in the template gives a value that is too large")
