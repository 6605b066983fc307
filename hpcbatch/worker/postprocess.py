"""Gives finished rows to the postprocess hook."""

from concurrent.futures import Future

from hpcbatch.inputs import convert
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.results import SKIPPED, Sample, row_error
from hpcbatch.store import output
from hpcbatch.worker.hooks import HookPool, HookResult
from hpcbatch.worker.preparer import Prepared


class Postprocessor:
    def __init__(self, plan: Plan, hook: HookPool) -> None:
        self._plan, self._hook = plan, hook

    @property
    def seconds(self) -> float:
        return self._hook.seconds

    def submit(self, prepared: Prepared, position: int, samples: list[Sample]) -> "Future[HookResult]":
        added = output.added_values(samples, self._plan.added)
        if self._plan.task == "embed":
            added = convert.parse_json(convert.to_json(added))
        return self._hook.submit(prepared.values.get(position, {}) | prepared.made.get(position, {}) | added)


def is_answered(samples: list[Sample]) -> bool:
    """Failed and skipped rows pass the hook by."""
    return not row_error(samples) and samples[0].finish_reason != SKIPPED
