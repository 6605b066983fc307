"""Closes an attempt, continues the run by a requeue or a successor job, and gives idle nodes back."""

import contextlib
from collections.abc import Callable

import msgspec

from hpcbatch.agent.stop_conditions import over_budget
from hpcbatch.host.logs import say
from hpcbatch.slurm import chains, executor, liveness, requeueing
from hpcbatch.slurm import commands as slurm
from hpcbatch.store import verdict
from hpcbatch.store.attempts import TERMINATED, TIME_LIMIT, Attempt, Start, Stop
from hpcbatch.store.commit import clean_up_finished
from hpcbatch.store.launches import Launch, SlurmJob, add_launch, all_launches, timestamp

_MAX_EMPTY_ATTEMPTS = 3


def open_attempt(launch: Launch, attempt: Attempt) -> None:
    """Void the earlier attempts' claims, and check that the run may go on. The first rank calls it."""
    launch.folder.upgrade()  # An older hpcbatch may have queued this job.
    earlier = [each for each in launch.attempts() if each.number < attempt.number]
    for each in earlier:
        each.mark_over()
    with contextlib.suppress(slurm.SlurmError):  # Their claims then expire after timeouts.silence.
        liveness.mark_ended_launches(launch)
    if stop := _reason_not_to_go_on(launch, before=attempt):
        attempt.request_stop(stop)
    elif launch.record.kind == "slurm" and launch.job.slurm.standby:
        try:
            _queue_successor(launch)
        except slurm.SlurmError as error:
            say(f"No standby job is queued. {error}")


def close_attempt(
    launch: Launch, attempt: Attempt, stop: Stop, terminated: Callable[[], bool], all_have_left: bool
) -> Stop:
    """Continue the run or release its jobs. One rank calls it, once the others have saved their results."""
    attempt.mark_over()
    if stop.continues and (reason := _reason_not_to_go_on(launch, before=None)):
        attempt.overrule_stop(stop := reason)
    if is_finished := launch.folder.is_finished():
        failure = verdict.failure(launch.folder)
        attempt.overrule_stop(stop := Stop("failed", failure) if failure else Stop("done"))
        clean_up_finished(launch.folder)
        with contextlib.suppress(slurm.SlurmError):  # The batch script tries again.
            chains.start_waiting_runs(launch.folder)
    job = launch.slurm_job()
    if terminated() and stop.continues:
        if attempt.has_timed_out():
            return stop
        attempt.overrule_stop(stop := TERMINATED)
    try:
        if stop.continues:
            if job is None or requeue_or_resubmit(launch, job, terminated):
                return stop
        elif stop.reason != "terminated":
            _cancel_queued(launch, all_launches(launch.folder) if is_finished else launch.lineage())
    except slurm.SlurmError as error:
        if stop.continues:
            stop = stop.not_continued(error)
            attempt.overrule_stop(stop)
    if job and not all_have_left and stop.reason != "terminated":
        # Slurm would wait for the lost nodes, or for ever if one of them ran the batch script.
        with contextlib.suppress(slurm.SlurmError):
            slurm.cancel([job])
    return stop


def give_back(launch: Launch, attempt: Attempt, start: Start, rank: int) -> None:
    """Take an idle rank's nodes out of the job. If that works, Slurm may kill this process at once."""
    hosts = [start.hosts[rank], *start.followers_of(rank)]
    say(f"No work is left for {', '.join(hosts)}, which the job gives back to Slurm.")
    try:
        if job := launch.slurm_job():
            slurm.give_back(job, hosts)
    except slurm.SlurmError as error:
        say(f"The job has to keep {', '.join(hosts)}. {error}")
        if beat := attempt.heartbeat(rank):
            attempt.beat(rank, msgspec.structs.replace(beat, is_given_back=False))


def requeue_or_resubmit(launch: Launch, job: SlurmJob, terminated: Callable[[], bool]) -> bool:
    """Return True if no successor was queued."""
    return requeueing.start_again(job, lambda: _queue_successor(launch), terminated, not launch.job.slurm.standby)


def continue_after_preemption(launch: Launch, job: SlurmJob) -> None:
    requeueing.start_again_after_preemption(job, lambda: _queue_successor(launch), not launch.job.slurm.standby)


def continue_after_timeout(launch: Launch, attempt: Attempt, job: SlurmJob) -> None:
    """Continue a job that Slurm is killing at its limit, as after a missed warning or a controller outage."""
    if (stop := attempt.stop()) and not stop.continues and stop.reason != "terminated":
        return
    if not attempt.mark_timed_out():
        return
    reason = _reason_not_to_go_on(launch, before=None)
    attempt.overrule_stop(reason or TIME_LIMIT)
    if reason is None:
        requeue_or_resubmit(launch, job, terminated=lambda: False)


def _reason_not_to_go_on(launch: Launch, before: Attempt | None) -> Stop | None:
    folder = launch.folder
    if folder.is_finished():
        return Stop("done")
    if launch.is_cancelled():
        return Stop("cancelled")
    return over_budget(folder, launch.job.max_gpu_hours, launch.record.without_engine) or _no_progress(launch, before)


def _no_progress(launch: Launch, before: Attempt | None) -> Stop | None:
    attempts = [attempt for each in launch.lineage() for attempt in each.attempts()]
    empty: list[Stop | None] = []
    for attempt in reversed(attempts):
        if before and attempt.path == before.path:
            continue
        if attempt.counters().has_progress:
            break
        if (stop := attempt.stop()) is None or stop.reason != "terminated":  # A preemption is nobody's fault.
            empty.append(stop)
    if len(empty) < _MAX_EMPTY_ATTEMPTS:
        return None
    last = empty[0]
    cause = last.message if last else "It was killed without warning."
    fix = "Give it more time than the model needs to load" if last and last.reason == "time_limit" else "Fix that"
    return Stop(
        "failed",
        f"{len(empty)} attempts in a row finished no row, and saved no token. The last: {cause} {fix}, then resume. "
        f"Logs: {launch.folder.logs}",
    )


def _queue_successor(launch: Launch) -> None:
    """Queue a job that starts when this one has ended. A launch has at most one."""
    if not launch.claim_successor():
        return
    record = msgspec.structs.replace(
        launch.record, time=timestamp(), launcher=liveness.this_process(), origin=launch.origin
    )
    try:
        job = executor.queue_launch(add_launch(launch.folder, record), after=launch.slurm_job())
    except slurm.SlurmError:
        launch.release_successor()
        raise
    if launch.is_cancelled():  # `cancel` may have looked for jobs just before this one was there.
        slurm.cancel([job])


def _cancel_queued(own: Launch, launches: list[Launch]) -> None:
    numbers = {launch.number for launch in launches} - {own.number}
    live = [each for each in liveness.live_launches(own.folder) if each.launch.number in numbers]
    slurm.cancel([each.job for each in live if each.job and each.state == "queued"])
