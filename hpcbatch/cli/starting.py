"""The commands that start and stop work."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import hpcbatch
from hpcbatch.cli.display import say
from hpcbatch.cli.flags import JobFlags
from hpcbatch.cli.outcome import show_outcome
from hpcbatch.cli.progress import ProgressBar
from hpcbatch.errors import JobError, RunStoppedError, quoted

_NO_FLAGS = JobFlags()


def submit(
    *job: Path,
    dry_run: bool = False,
    wait: bool = False,
    restart: bool = False,
    reuse: bool = False,
    limit: int | None = None,
    jobs: int = 1,
    alongside: bool = False,
    flags: JobFlags = _NO_FLAGS,
) -> None:
    """Queue the job on Slurm. Repeating the command resumes it.

    Args:
        job: The job file; by default ./hpcbatch.yaml. With several, a job waits for those that make its input.
        dry_run: Check the job and print the sbatch script, but queue nothing.
        wait: Block until the run ends.
        restart: Move an existing run aside, and start again.
        reuse: Like --restart, but keep every answer whose request is unchanged.
        limit: A trial on this many random rows, into OUTPUT.trial.
        jobs: Queue this many independent jobs on the one run.
        alongside: Add a job to a run that is queued or running.
    """
    if dry_run:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is to hold the script alone.
            script = hpcbatch.sbatch_script(flags.jobs(job), restart=restart, reuse=reuse, limit=limit)
        say(script)
    else:
        given = flags.jobs(job)
        for queued in hpcbatch.submit(given, restart=restart, reuse=reuse, limit=limit, alongside=alongside, jobs=jobs):
            _follow(queued, wait)


def run(
    *job: Path,
    restart: bool = False,
    reuse: bool = False,
    limit: int | None = None,
    gpus: str | None = None,
    node_rank: int | None = None,
    num_nodes: int | None = None,
    no_requeue: bool = False,
    flags: JobFlags = _NO_FLAGS,
) -> None:
    """Run the job here: on this machine, or on the allocation this is called in.

    Args:
        job: The job file; by default ./hpcbatch.yaml. Several run in turn.
        restart: Move an existing run aside, and start again.
        reuse: Like --restart, but keep every answer whose request is unchanged.
        limit: A trial on this many random rows, into OUTPUT.trial.
        gpus: Use only these of this machine's GPUs, such as 2,3.
        node_rank: This machine's number, from 0, among several that share only the output folder.
        num_nodes: How many such machines there are.
        no_requeue: In a batch script, do not have Slurm start the script again when its time is up.
    """
    with ProgressBar() as bar:
        finished = hpcbatch.run(
            flags.jobs(job),
            restart=restart,
            reuse=reuse,
            limit=limit,
            gpus=None if gpus is None else gpus.split(","),
            node_rank=node_rank,
            num_nodes=num_nodes,
            requeue=not (no_requeue or os.isatty(0)),  # A terminal's batch job is a notebook or a tunnel.
            on_progress=bar.update,
        )
    for each in finished:
        show_outcome(each)


def resume(
    run: Path,
    /,
    *,
    reuse: bool = False,
    ignore_edits: bool = False,
    here: bool = False,
    queue: bool = False,
    wait: bool = False,
    jobs: int = 1,
    alongside: bool = False,
    flags: JobFlags = _NO_FLAGS,
) -> None:
    """Continue a stopped run. You may change its resources. To change its prompts, input or code, add --reuse.

    Args:
        run: The run folder.
        reuse: Start a new run with the input and hooks as they are now, and keep every unchanged answer.
        ignore_edits: Use the run's own copy of the code and prompt files that were edited.
        here: Run it on this machine.
        queue: Queue it on Slurm. This is the default, where there is Slurm.
        wait: Block until the run ends.
        jobs: Queue this many independent jobs.
        alongside: Add a job to a run that is queued or running.
    """
    overrides = _overrides_for_a_run(flags)
    with ProgressBar() as bar:
        resumed = hpcbatch.Run(run).resume(
            overrides,
            reuse=reuse,
            ignore_edits=ignore_edits,
            alongside=alongside,
            jobs=jobs,
            here=_is_here(here, queue),
            on_progress=bar.update,
        )
    _follow(resumed, wait)


def retry(
    run: Path,
    /,
    *,
    failed: bool = False,
    truncated: bool = False,
    ignore_edits: bool = False,
    here: bool = False,
    queue: bool = False,
    wait: bool = False,
    flags: JobFlags = _NO_FLAGS,
) -> None:
    """Redo some rows of a finished run. --max-tokens applies only to those rows.

    Args:
        run: The run folder.
        failed: The rows that have an error.
        truncated: The rows with an answer that reached max_tokens.
        ignore_edits: Use the run's own copy of the code and prompt files that were edited.
        here: Run them on this machine. This is the default if the run last ran here, outside Slurm.
        queue: Queue them on Slurm.
        wait: Block until the run ends.
    """
    overrides = _overrides_for_a_run(flags)
    max_tokens = overrides.pop("sampling.max_tokens", None)
    with ProgressBar() as bar:
        retried = hpcbatch.Run(run).retry(
            overrides,
            failed=failed,
            truncated=truncated,
            max_tokens=max_tokens,
            ignore_edits=ignore_edits,
            here=_is_here(here, queue),
            on_progress=bar.update,
        )
    _follow(retried, wait)


def _is_here(here: bool, queue: bool) -> bool | None:
    if here and queue:
        raise JobError("--here runs it on this machine, and --queue sends it to Slurm. Choose one.")
    return here if here or queue else None


def _overrides_for_a_run(flags: JobFlags) -> dict[str, Any]:
    overrides = flags.overrides()
    if "output" in overrides:
        raise JobError("This command takes no --output: it works in the run folder that you name.")
    return overrides


def cancel(run: Path, /) -> None:
    """Stop a run, and keep it from requeueing itself. Finished rows are kept.

    Args:
        run: The run folder.
    """
    if hpcbatch.Run(run).cancel():
        say(f"Cancelled. To continue later: hpcbatch resume {quoted(run)}")
    else:
        say("Nothing of this run is queued or running.")


def _follow(queued: "hpcbatch.Run", wait: bool) -> None:
    status_command = f"hpcbatch status {quoted(queued.path)}"
    if not wait and queued.status().state in ("queued", "running"):
        say(f"To follow it: {status_command} --watch")
        return
    try:
        with ProgressBar() as bar:
            queued.wait(on_progress=bar.update)
    except KeyboardInterrupt:
        raise RunStoppedError(f"No longer waiting. The job keeps running: {status_command}") from None
    show_outcome(queued)
