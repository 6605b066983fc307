"""The restart budget of one replica slot."""

from dataclasses import dataclass, field
from typing import NamedTuple

_START_TRIES = 2  # A port clash is transient. A model that does not fit is not.
_SEARCH_DEATHS = 16  # extra crashes allowed while poison rows are being isolated
_DEATHS_WITHOUT_ANSWERS = 24  # An engine that dies on every row has no poison rows: it is broken.
_SECONDS_TO_FORGIVE = 1800


class _Death(NamedTuple):
    rows: set[int]  # in flight
    probing: bool


@dataclass
class RestartBudget:
    max_restarts: int
    _failed_starts: int = 0
    _unanswered: int = 0  # deaths in a row of replicas that never answered
    _is_broken: bool = False
    _deaths: list[_Death] = field(default_factory=list)

    def failed_to_start(self) -> None:
        self._failed_starts += 1

    def died(self, rows: set[int], *, probing: bool, answered: bool, seconds_worked: float) -> None:
        self._failed_starts = 0
        self._unanswered = 0 if answered else self._unanswered + 1
        if answered and seconds_worked > _SECONDS_TO_FORGIVE:
            self._deaths.clear()
        self._deaths.append(_Death(rows, probing))

    def failed_its_check(self) -> None:
        """Call it after `died`, if the engine had only the harmless request. No row is to blame for that."""
        self._is_broken = self._unanswered > 1

    def excuse(self, poison_row: int) -> None:
        self._deaths = [death for death in self._deaths if poison_row not in death.rows]

    @property
    def is_in_doubt(self) -> bool:
        return self._unanswered > 0

    @property
    def is_spent(self) -> bool:
        return (
            self._is_broken
            or self._failed_starts >= min(_START_TRIES, self.max_restarts + 1)
            or self._unanswered > _DEATHS_WITHOUT_ANSWERS
            or sum(not death.probing for death in self._deaths) > self.max_restarts
            or len(self._deaths) > self.max_restarts + _SEARCH_DEATHS
        )
