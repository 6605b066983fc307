"""Commands that start several runs: a chain of job files, a sweep, or both. All are checked before any starts."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import structs

from hpcbatch.errors import JobError, log, some_of
from hpcbatch.launch import output_folder as output
from hpcbatch.launch.start import continues_here
from hpcbatch.spec.job import Job, locate
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.mode import Mode
from hpcbatch.spec.sweep import combinations, job_for, label_for
from hpcbatch.store import recent
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.sweeps import Member, Sweep, read_sweep, replacing_runs


@dataclass(frozen=True)
class Stage:
    """One job file's runs."""

    folder: RunFolder
    jobs: dict[str, Job]  # by label, which is empty without a sweep
    sweep: Sweep | None = None

    @contextlib.contextmanager
    def saved(self, mode: Mode) -> Iterator[None]:
        """Start the runs within it."""
        if self.sweep is None:
            yield
            return
        flag = " --reuse" if mode.reuse else " --restart" if mode.restart else ""
        # A batch script that starts again goes on with the runs that it has begun.
        fresh = [label for label, job in self.jobs.items() if not continues_here(output.output_folder(job, mode.limit))]
        with contextlib.ExitStack() as stack:
            with output.explaining(self.folder):
                if self.sweep.is_trial and self.folder.holds_a_run():
                    output.remove_trial(self.folder)
                sweep = structs.replace(self.sweep, command=f"submit or run{flag}")
                stack.enter_context(replacing_runs(self.folder, sweep, fresh if mode.starts_afresh else []))
            recent.remember(self.folder)
            if others := [each.label for each, _ in sweep.runs(self.folder, all_members=True) if not each.is_current]:
                log.info("Note: the sweep no longer includes %s. Those folders stay as they are.", some_of(others))
            yield

    @contextlib.contextmanager
    def naming(self, label: str, is_alone: bool) -> Iterator[None]:
        """Let an error say which run it is about."""
        try:
            yield
        except JobError as error:
            if is_alone and not label:
                raise
            raise JobError(f"In the job for {self.folder.path / label}: {error}") from None


def stages_of(jobs: Sequence[Job], limit: int | None) -> list[Stage]:
    if not jobs:
        raise JobError("Name at least one job.")
    stages: list[Stage] = []
    for job in jobs:
        if limit is not None:  # A trial of a chain takes the trials before it as its input.
            trials = {str(each.folder.path).removesuffix(".trial"): str(each.folder.path) for each in stages}
            inputs = [trials.get(os.path.abspath(locate(job, each)), each) for each in job.input]
            job = change_job(job, {"input": inputs})
        folder = output.output_folder(job, limit)
        if folder.path in (each.folder.path for each in stages):
            raise JobError(f"Two of the jobs have the output {folder.path}. Give each its own.")
        for each in (each for each in stages if each.sweep):
            if each.folder.path in (RunFolder(locate(job, name)).path for name in job.input):
                raise JobError(
                    f"The input {each.folder.path} is a sweep. Name one of its runs, or sweep `input` over them: "
                    f"{some_of([str(each.folder.path / label) for label in each.jobs])}."
                )
        stages.append(_sweep_stage(job, folder, limit is not None) if job.sweep else Stage(folder, {"": job}))
    return stages


def _sweep_stage(job: Job, folder: RunFolder, is_trial: bool) -> Stage:
    """A combination keeps its label, so repeating the command with more values starts only the new ones."""
    if is_trial:
        output.refuse_unless_trial(folder)
    if (before := read_sweep(folder)) is None:
        output.refuse_foreign_files(folder)
        if folder.holds_a_run() and not is_trial:
            raise JobError(f"The output folder {folder.path} holds a single run. Choose another output for the sweep.")
    known, members = before.members if before else [], list[Member]()
    for values in combinations(job):
        taken = [member.label for member in (*known, *members)]
        label = next((each.label for each in known if each.values == values), None)
        members.append(Member(label or label_for(job, values, taken), values))
    jobs = {member.label: job_for(job, member.values, folder.path / member.label) for member in members}
    dropped = [Member(each.label, each.values, is_current=False) for each in known if each.label not in jobs]
    return Stage(folder, jobs, Sweep(members + dropped, is_trial))
