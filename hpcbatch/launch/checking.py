"""Checks jobs without starting them. A later job is checked against what the earlier ones will make."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from hpcbatch.errors import log
from hpcbatch.inputs.planning.grouping import choose_grouping, describe_grouping
from hpcbatch.launch.chain import Chain, open_chain
from hpcbatch.launch.checks.preflight import Check, Preflight
from hpcbatch.launch.output_folder import output_folder, refuse_if_live
from hpcbatch.launch.run_builder import Draft, RunBuilder
from hpcbatch.launch.several import Stage
from hpcbatch.launch.start import allocation_here, continues_here, open_for_slurm
from hpcbatch.slurm.steps import Allocation
from hpcbatch.spec.job import Job
from hpcbatch.spec.mode import Mode
from hpcbatch.spec.site import with_site

T = TypeVar("T")


def check_stages(stages: list[Stage], mode: Mode, here: bool, fetch: bool) -> list[dict[str, Check]]:
    """Return each run's check, by its label."""

    def check(job: Job, chain: Chain) -> Check:
        builder, allocation = _open(job, mode, chain, here)
        return _check_job(builder, allocation, chain, fetch, may_defer=False)[0]

    return _for_each_run(stages, check)


def sbatch_scripts(stages: list[Stage], mode: Mode) -> list[str]:
    def script(job: Job, chain: Chain) -> str:
        return _check_job(open_for_slurm(job, mode, chain), None, chain, fetch=False, may_defer=True)[1].script()

    return [each for stage in _for_each_run(stages, script) for each in stage.values()]


def _open(
    job: Job, mode: Mode, chain: Chain, here: bool, gpus: Sequence[int | str] | None = None
) -> tuple[RunBuilder, Allocation | None]:
    if not here:
        return open_for_slurm(job, mode, chain), None
    allocation, continues = allocation_here(with_site(job), gpus)[0], continues_here(output_folder(job, mode.limit))
    builder = RunBuilder(job, mode, has_gpus=allocation.gpus > 0, continues=continues, open_run=chain.opener(job))
    return builder, allocation


def _for_each_run(stages: list[Stage], check: Callable[[Job, Chain], T]) -> list[dict[str, T]]:
    found: list[dict[str, T]] = [{} for _ in stages]
    with open_chain() as chain:
        for stage, checks in zip(stages, found, strict=True):
            for label, job in stage.jobs.items():
                with stage.naming(label, is_alone=len(stages) == 1):
                    checks[label] = check(job, chain)
    return found


def _check_job(
    builder: RunBuilder, here: Allocation | None, chain: Chain, fetch: bool, may_defer: bool
) -> tuple[Check, Preflight]:
    with builder.matched(may_defer, is_dry=True):
        preflight = Preflight(builder, here)
        with builder.dry_run(may_defer) as draft:
            found = preflight.check_input(draft, runs_hook=not may_defer)  # Like `submit`, its dry run runs no hook.
            may_group = not (builder.resumes or builder.waits_for)
            if grouping := draft.reader.plan.grouping or (may_group and choose_grouping(builder.job, draft.reader)):
                found.notes.append(f"{describe_grouping(grouping)} The run folder holds a copy of the input for that.")
            _expect(chain, builder, draft)
    if fetch:
        builder.fetch_model(draft.reader.plan)
    return found, preflight


def check_ahead(stages: list[Stage], mode: Mode, here: bool, gpus: Sequence[int | str] | None = None) -> None:
    """Check several runs at once, so that none starts if a later one is wrong."""

    def check(job: Job, chain: Chain) -> None:
        builder, allocation = _open(job, mode, chain, here, gpus)
        if builder.replaces_a_run:
            refuse_if_live(builder.folder)
        # --reuse may turn out to need no GPU.
        preflight = None if builder.is_finished() or (here and mode.reuse) else Preflight(builder, allocation)
        with builder.dry_run(may_defer=True) as draft:
            if preflight:
                preflight.check_input(draft)
            _expect(chain, builder, draft)

    if len(stages) > 1 or stages[0].sweep:
        with _quietly():
            _for_each_run(stages, check)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Each job says its notes when it starts."""

    def is_a_warning(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    log.addFilter(is_a_warning)
    try:
        yield
    finally:
        log.removeFilter(is_a_warning)


def _expect(chain: Chain, builder: RunBuilder, draft: Draft) -> None:
    if not builder.is_finished():
        chain.expect(builder.folder, draft.reader, [hook.source for hook in builder.hooks.values()])
