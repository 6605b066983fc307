"""What `status` says of a run that waits for its input."""

from hpcbatch.errors import quoted
from hpcbatch.report.status import Diagnosis, Status
from hpcbatch.report.wording import percent, resume_command
from hpcbatch.slurm import chains
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder

INPUT_STOPPED = "input_stopped"  # the kind of a diagnosis: the run will not start by itself


def describe_wait(inputs: list[Status]) -> str:
    states = (f"{run.path} ({run.state}, {percent(run.rows_done / max(1, run.rows_total))} done)" for run in inputs)
    return f"It holds no nodes, and waits for {' and '.join(states)}."


def diagnose_wait(own: str, inputs: list[Status], gone: list[str]) -> list[Diagnosis]:
    """`gone` are the paths that no longer hold a run."""
    found = [each for run in inputs for each in run.diagnoses if each.kind == INPUT_STOPPED]
    for run in (run for run in inputs if run.state in ("failed", "stopped")):
        has_rows_left = run.shards_done < run.shards_total or not run.shards_total
        found.append(
            Diagnosis(
                kind=INPUT_STOPPED,
                cause=f"The input run {run.path} has {run.state}, so this one cannot start.",
                evidence=run.message,
                fix=f"{'Resume that run' if has_rows_left else 'Fix or accept its failed rows'}. This one starts when "
                "that is done.",
                command=resume_command(run) if has_rows_left else f"hpcbatch status {quoted(run.path)}",
            )
        )
    for run in inputs:
        if run.state in ("queued", "running") and not files.is_listed(chains.note_in(run.path, RunFolder(own))):
            cause = f"The input run {run.path} was deleted and created again, so it will not start this one."
            fix, command = "Resume this run to link the two again.", f"hpcbatch resume {quoted(own)}"
            found.append(Diagnosis(kind=INPUT_STOPPED, cause=cause, fix=fix, command=command))
    for path in gone:
        cause, fix = f"The input run {path} is gone.", "Cancel this run, and submit both jobs again."
        found.append(Diagnosis(kind=INPUT_STOPPED, cause=cause, fix=fix, command=f"hpcbatch cancel {quoted(own)}"))
    return found


def diagnose_missed_start(own: str) -> Diagnosis:
    return Diagnosis(
        kind="not_released",
        cause="Its input is done, and its Slurm job is still held.",
        fix="If that lasts for more than a minute, resume the run, which releases the job.",
        command=f"hpcbatch resume {quoted(own)}",
    )
