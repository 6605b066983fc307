"""The protocol between a replica and its engine. It knows nothing of Ray or Slurm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from hpcbatch.errors import HpcbatchError


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str  # a local folder if the engine takes token ids, else the name as the job gives it
    args: Mapping[str, Any] = field(default_factory=dict)
    tp: int = 1
    pp: int = 1
    gpus: int = 0  # how many are visible to this replica
    url: str | None = None
    api_key_env: str = "OPENAI_API_KEY"


@dataclass(frozen=True, kw_only=True, slots=True)
class Request:
    """One sample of one row."""

    sampling: Mapping[str, Any]  # the job's sampling keys that have a value, without n and seed
    seed: int
    messages: Sequence[Mapping[str, Any]] = ()
    token_ids: Sequence[int] = ()  # in place of `messages`, if the engine takes token ids


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    finish_reason: str = "stop"
    num_input_tokens: int | None = None
    num_generated_tokens: int | None = None


class RowError(Exception):
    """This request cannot be served, and the engine is fine. The row becomes an error row."""

    def __init__(self, message: str, kind: Literal["refused", "too_long"] = "refused") -> None:
        super().__init__(message)
        self.kind = kind


class EngineUnavailableError(HpcbatchError):
    """No row is to blame, and a restart would not help. The replica stops, and its rows stay pending."""


class Engine(ABC):
    """All methods run on one event loop, which they must not block once `start` has returned.

    Any exception but RowError and EngineUnavailableError counts as a crash, and restarts the replica.
    """

    takes_token_ids: ClassVar[bool] = False  # True: the model's chat template and tokenizer are applied for it

    # `start` may set these.
    max_in_flight: int = 256  # requests at once, unless the job sets engine.max_in_flight
    context_length: int | None = None  # with token ids: a longer prompt becomes an error row

    def __init__(self, config: EngineConfig) -> None:
        self.config = config

    async def start(self) -> None:  # noqa: B027
        """Loads the model."""

    @abstractmethod
    async def generate(self, request: Request) -> Completion:
        """Called for many requests at once."""

    def progress(self) -> float:
        """Any number that changes while the engine works, so that a long answer is not taken for a hang."""
        return 0

    async def close(self) -> None:  # noqa: B027
        """Releases what `start` took."""
