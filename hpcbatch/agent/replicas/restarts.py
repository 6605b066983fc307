"""The restart budget of one replica's place on a node."""

from dataclasses import dataclass, field

_START_TRIES = 2  # A clash of ports passes. A model that does not fit never will.
_SEARCH_DEATHS = 16  # room for the searches for poison rows that have not reached a verdict yet
_BARREN_DEATHS = 24  # An engine that dies on every row has no poison rows: it is broken.
_SECONDS_TO_FORGIVE = 1800


@dataclass
class RestartBudget:
    max_restarts: int
    _failed_starts: int = 0
    _barren: int = 0
    _deaths: list[tuple[set[int], bool]] = field(default_factory=list)  # the rows in flight; was it probing?

    def failed_to_start(self) -> None:
        self._failed_starts += 1

    def died(self, rows: set[int], *, probing: bool, answered: bool, seconds_worked: float) -> None:
        self._failed_starts = 0
        self._barren = 0 if answered else self._barren + 1
        if answered and seconds_worked > _SECONDS_TO_FORGIVE:
            self._deaths.clear()
        self._deaths.append((rows, probing))

    def excuse(self, poison_row: int) -> None:
        self._deaths = [death for death in self._deaths if poison_row not in death[0]]

    @property
    def is_spent(self) -> bool:
        return (
            self._failed_starts >= min(_START_TRIES, self.max_restarts + 1)
            or self._barren > _BARREN_DEATHS
            or sum(not probing for _, probing in self._deaths) > self.max_restarts
            or len(self._deaths) > self.max_restarts + _SEARCH_DEATHS
        )
