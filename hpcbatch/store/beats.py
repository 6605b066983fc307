"""What the nodes of an attempt tell of themselves. Seconds count from a rank's start, by its own clock."""

from typing import Literal

from msgspec import Struct

from hpcbatch.spec.results import Problem

# "left": it has saved its results and holds no claim.
RankState = Literal["starting", "loading", "working", "failed", "left"]


class Tally(Struct):
    """Rows in this attempt. Those recovered from journals do not count."""

    started: int = 0
    finished: int = 0
    errors: dict[str, int] = {}
    examples: dict[str, str] = {}
    busy_seconds: float = 0  # in which a replica held any request
    full_seconds: float = 0  # the same, weighted by how full its window was
    prompt_tokens: int = 0  # of the requests for which the engine said how many it had cached
    cached_tokens: int = 0
    tokens: int = 0  # generated, or else embedded

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    def count(self, problem: Problem) -> None:
        self.errors[problem.kind] = self.errors.get(problem.kind, 0) + 1
        self.examples.setdefault(problem.kind, problem.message)

    def __add__(self, other: "Tally") -> "Tally":
        errors = {kind: self.errors.get(kind, 0) + other.errors.get(kind, 0) for kind in self.errors | other.errors}
        examples = other.examples | self.examples
        seconds = self.busy_seconds + other.busy_seconds, self.full_seconds + other.full_seconds
        tokens = self.prompt_tokens + other.prompt_tokens, self.cached_tokens + other.cached_tokens
        rows = self.started + other.started, self.finished + other.finished
        return Tally(*rows, errors, examples, *seconds, *tokens, self.tokens + other.tokens)


class Pace(Struct, frozen=True):
    """A second."""

    rows: float = 0
    tokens: float = 0


class Incident(Struct, frozen=True):
    """A replica, Ray or the pipeline died."""

    seconds: float
    cause: str
    log: str  # its name among the attempt's logs


class Heartbeat(Struct, frozen=True):
    counter: int
    host: str
    state: RankState
    seconds: float
    replicas: int  # that work, load or will restart
    serials_issued: int
    serials_alive: list[int]
    tally: Tally
    failure: str | None  # why this rank gave up
    warnings: list[str]
    is_lost: bool = False  # it gave up because a node of its group was lost, so a new start may cure it
    held: list[int] = []  # the shards that its replicas work on
    is_reloading: bool = False  # it has worked, and now has no engine that is loaded
    pace: Pace = Pace()  # of late; in its last beat, over all its work
    answers: list[tuple[int, str]] = []  # the start of the latest few, with their rows
    incidents: list[Incident] = []  # the first few
    incident_count: int = 0
    unheard: list[int] = []  # from the head alone: the ranks that are silent, or never joined


class FollowerBeat(Struct, frozen=True):
    counter: int
    serial: int | None  # of the call that it last answered
    death: str | None  # why its part of that replica ended
    failure: str | None  # why this node cannot work at all
    has_left: bool
    warnings: list[str]


class Point(Struct, frozen=True, array_like=True):
    seconds: float
    rows: int
    tokens: int


class Span(Struct):
    """One start of a replica."""

    place: int  # which of the node's replicas it is
    began: float
    loaded: float | None = None
    ended: float | None = None
    death: str | None = None
    rows: int = 0


class Timeline(Struct, frozen=True):
    points: list[Point]  # the rank's totals
    spans: list[Span]
    versions: dict[str, str]
