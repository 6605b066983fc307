"""The messages between a replica and a program's process. A rollout is the program's work on one sample."""

from msgspec import Struct, structs

from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Inputs, Plan
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Sample
from hpcbatch.spec.work import Model
from hpcbatch.store.launches import Launch
from hpcbatch.worker.children.child import Child, UserCode

SECONDS_BETWEEN_BEATS = 0.5


class ProgramSetup(Struct, frozen=True):
    code: UserCode
    plan: Plan
    model: Model
    inputs: Inputs
    is_preview: bool = False  # It then tokenizes nothing, and reads no image.

    @classmethod
    def of(cls, launch: Launch) -> "ProgramSetup":
        plan = structs.replace(launch.folder.plan, files=[], shards=[])
        return cls(UserCode.of(launch, "program"), plan, launch.record.model, launch.inputs)

    @property
    def job(self) -> Job:
        return self.code.job

    async def start_child(self) -> tuple[Child, dict[str, Prompt | None]]:
        """Return it loaded, with a harmless request for each model."""
        # With a fixed seed, a set has the same order in a replay.
        child = Child(self.code, "hpcbatch.worker.programs.host", {"PYTHONHASHSEED": "0"})
        return child, await child.load(self)


class StartRollout(Struct, frozen=True):
    rollout: int  # its serial number
    row: int
    sample_index: int
    file: int
    values: bytes  # pickled, so that each rollout gets its own copy


class Answer(Struct, frozen=True):
    rollout: int
    call: str
    sample: Sample | None  # None: the step has no saved result, and is to be run


class Abort(Struct, frozen=True):
    rollout: int


class Ask(Struct, frozen=True):
    rollout: int
    call: str
    label: str
    prompt: Prompt | None = None  # None for a step
    seed: int | None = None
    model: str = ""


class Done(Struct, frozen=True):
    """A step has ended, or the program no longer waits for a call."""

    rollout: int
    call: str
    result: str | None = None  # a step's, as JSON


class Finished(Struct, frozen=True):
    rollout: int
    sample: Sample


class Beat(Struct, frozen=True):
    busy_seconds: float  # since the last
