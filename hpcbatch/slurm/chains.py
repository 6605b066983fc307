"""A job whose input run is not finished waits as a held Slurm job. Whoever finishes that run releases it.

A Slurm dependency would not do, since it names one job, and a run may take several.
"""

import os
from pathlib import Path

from hpcbatch.errors import JobError
from hpcbatch.host.logs import say
from hpcbatch.slurm import commands as slurm
from hpcbatch.spec.plan import checksum
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, all_launches
from hpcbatch.store.verdict import is_done


def unfinished_inputs(launch: Launch) -> list[RunFolder]:
    if not (launch.record.waits_for and launch.folder.plan.is_draft):
        return []
    return [folder for folder in map(RunFolder, launch.record.waits_for) if not is_done(folder)]


def note_in(input_run: Path | str, waiting: RunFolder) -> Path:
    return RunFolder(input_run).waiting / checksum(os.fsencode(waiting.path))


def register(folder: RunFolder, inputs: list[Path]) -> None:
    """Leave a note in each input run. Call `release` after queueing, since they may finish meanwhile."""
    for path in inputs:
        try:
            files.make_folder(RunFolder(path).waiting)
            files.replace(note_in(path, folder), os.fsencode(folder.path))
        except OSError as error:
            raise JobError(
                f"To wait for the run {path}, hpcbatch must write to it: {error.strerror}. "
                "Submit this job when that run is done."
            ) from None


def release(folder: RunFolder) -> list[str]:
    """Release the run's waiting jobs if all its inputs are done. Return their ids."""
    if not (folder.holds_a_run() and folder.plan.is_draft):
        return []
    waiting = (each for each in all_launches(folder) if each.record.waits_for and not unfinished_inputs(each))
    jobs = [job for each in waiting if not (each.has_ended() or each.is_a_copy()) and (job := each.slurm_job())]
    held = [job for job, entry in slurm.queue(jobs).items() if slurm.is_held_by_user(entry.reason)] if jobs else []
    return [job.id for job in held if slurm.control("release", job)]


def start_waiting_runs(finished: RunFolder) -> None:
    """It may be repeated, and should be after a SlurmError."""
    if not slurm.is_installed("scontrol"):
        return
    for name in files.names_in(finished.waiting):
        if (path := files.read(finished.waiting / name)) and (ids := release(RunFolder(os.fsdecode(path)))):
            say(f"Released Slurm job {', '.join(ids)}, of the run {os.fsdecode(path)}, which waited for this one.")


def hand_over_notes(old: RunFolder, new: RunFolder) -> None:
    """The runs that waited for a run which was moved aside now wait for the one in its place."""
    for name in files.names_in(old.waiting):
        files.make_folder(new.waiting)
        files.rename(old.waiting / name, new.waiting / name)
