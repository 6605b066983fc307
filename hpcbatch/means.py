"""Means with their 95% intervals, from sums that can be added up shard by shard."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from msgspec import Struct, structs

_Z = 1.959964
_T_FOR_FEW = {1: 12.706, 2: 4.303}
_LARGEST = 1e100  # Its square must be finite.
_MOST_COLUMNS = 50


class Sum(Struct, frozen=True, array_like=True):
    """The values come in groups, such as a row's samples. Only the groups are taken to be independent.

    Receipts store it. Those from before format 3 have only the first two fields.
    """

    total: float = 0
    count: int = 0
    groups: float = math.nan
    # Each is summed over the groups.
    total_squared: float = 0
    total_times_count: float = 0
    count_squared: float = 0
    shares: float = 0  # the groups whose values are all 0 or 1

    @classmethod
    def of_group(cls, total: float, count: int, is_a_share: bool) -> "Sum":
        return cls(total, count, 1, total**2, total * count, count**2, is_a_share)

    def __add__(self, other: "Sum") -> "Sum":
        own, others = structs.astuple(self), structs.astuple(other)
        return Sum(*(first + second for first, second in zip(own, others, strict=True)))

    @property
    def mean(self) -> float:
        return self.total / self.count

    def interval(self) -> tuple[float, float] | None:
        """Student's, with a cluster-robust error. For values of 0 or 1 it is Wilson's, which is never empty."""
        groups, mean = self.groups, self.mean
        if not groups > 1:
            return None
        scatter = max(0, self.total_squared - 2 * mean * self.total_times_count + mean**2 * self.count_squared)
        if self.shares < groups:
            half = _t(round(groups) - 1) * math.sqrt(scatter * groups / (groups - 1)) / self.count
            return (mean - half, mean + half) if half else None  # Equal values do not show how far others may lie.
        # The number of independent values that would tell as much. If all are equal, a group counts as one.
        spread = mean * (1 - mean)
        size = self.count**2 / (max(self.count, scatter / spread) if spread else self.count_squared)
        middle = (mean * size + _Z**2 / 2) / (size + _Z**2)
        half = _Z * math.sqrt(spread * size + _Z**2 / 4) / (size + _Z**2)
        return max(0, middle - half), min(1, middle + half)


NO_VALUES = Sum(groups=0)
Sums = dict[str, Sum]  # by column


def _t(degrees: int) -> float:
    """Return the 97.5% point of Student's t, by Fisher's expansion."""
    terms = (_Z, 2.3723, 2.8225, 2.5558, 1.5895)
    return _T_FOR_FEW.get(degrees) or sum(term / degrees**power for power, term in enumerate(terms))


def numbers_in(row: Mapping[str, Any], samples_column: str | None, num_samples: int) -> dict[str, list[float]]:
    """Return the row's numbers and truth values by column, with those of its samples.

    `samples_column` lists what each rollout of a program returned. With several samples, a hook gives a list.
    It counts whatever its length: the hook may leave failed samples out, and such rows must still be in the mean.
    """
    listed, found = row.get(samples_column) if samples_column else None, defaultdict(list)
    for each in (row, *(each for each in listed if isinstance(each, dict))) if isinstance(listed, list) else (row,):
        for name, value in each.items():
            for item in value if isinstance(value, list) and num_samples > 1 else (value,):
                if isinstance(item, int | float) and abs(item) < _LARGEST:
                    found[name].append(float(item))
    return found


def add_up(rows: Iterable[tuple[Hashable, dict[str, list[float]]]]) -> Sums:
    """Each row comes with the key of its group."""
    columns: dict[str, defaultdict[Hashable, list[float]]] = {}
    for group, numbers in rows:
        for name, values in numbers.items():
            if name in columns or len(columns) < _MOST_COLUMNS:
                columns.setdefault(name, defaultdict(list))[group] += values
    return {
        name: sum((Sum.of_group(math.fsum(each), len(each), {*each} <= {0, 1}) for each in groups.values()), NO_VALUES)
        for name, groups in columns.items()
    }
