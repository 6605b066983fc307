"""Closes an attempt, continues the run by a requeue or a successor job, and gives idle nodes back."""

import contextlib
import random
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

import msgspec

from hpcbatch.agent.stop_conditions import over_budget
from hpcbatch.host.logs import say
from hpcbatch.slurm import chains, executor, liveness, pieces, requeueing
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm.request import shortest_minutes
from hpcbatch.store import verdict
from hpcbatch.store.attempts import NOT_NEEDED, TERMINATED, TIME_LIMIT, Attempt, Start, Stop
from hpcbatch.store.commit import clean_up_finished
from hpcbatch.store.launches import Launch, SlurmJob, add_launch, all_launches, timestamp

_MAX_EMPTY_ATTEMPTS = 3
_SECONDS_BETWEEN_TENDINGS = 120


def open_attempt(launch: Launch, attempt: Attempt) -> None:
    """Void the earlier attempts' claims, and check that the run may go on. The first rank calls it."""
    launch.folder.upgrade()  # An older hpcbatch may have queued this job.
    earlier = [each for each in launch.attempts() if each.number < attempt.number]
    for each in earlier:
        each.mark_over()
    with contextlib.suppress(slurm.SlurmError):  # Their claims then expire after timeouts.silence.
        pieces.mark_ended_launches(launch)
    if stop := _reason_not_to_go_on(launch, before=attempt) or _reason_to_leave(launch, attempt):
        attempt.request_stop(stop)
    elif launch.record.kind == "slurm" and launch.job.slurm.standby and not launch.record.piece:
        try:
            _queue_successor(launch)
        except slurm.SlurmError as error:
            say(f"No standby job is queued. {error}")


def _reason_to_leave(launch: Launch, attempt: Attempt) -> Stop | None:
    """A piece may have been queued before its node failed another, or before the work ran out."""
    if not (launch.record.piece and (start := attempt.start())):
        return None
    failure = next(filter(None, map(launch.failure_on, start.all_hosts)), None)
    return failure or (None if pieces.can_help(launch) else NOT_NEEDED)


@contextlib.contextmanager
def tending_pieces(launch: Launch) -> Iterator[None]:
    """Tend the run's pieces now and then, beside the work."""
    is_over = threading.Event()

    def keep_tending() -> None:
        pieces.tend_in_a_job(launch)
        while not is_over.wait(_SECONDS_BETWEEN_TENDINGS * random.uniform(0.5, 1.5)):
            pieces.tend_in_a_job(launch, checks_queue=True)

    thread = threading.Thread(target=keep_tending, name="pieces")
    if launch.record.piece:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        if thread.is_alive():
            thread.join()


def close_attempt(
    launch: Launch, attempt: Attempt, stop: Stop, terminated: Callable[[], bool], all_have_left: bool
) -> Stop:
    """Continue the run or release its jobs. One rank calls it, once the others have saved their results."""
    attempt.mark_over()
    goes_on = stop.continues or _goes_on_elsewhere(launch, attempt, stop)
    if goes_on and (reason := _reason_not_to_go_on(launch, before=None)):
        goes_on = False
        attempt.overrule_stop(stop := reason)
    if is_finished := launch.folder.is_finished():
        goes_on, failure = False, verdict.failure(launch.folder)
        attempt.overrule_stop(stop := Stop("failed", failure) if failure else Stop("done"))
        clean_up_finished(launch.folder)
        with contextlib.suppress(slurm.SlurmError):  # The batch script tries again.
            chains.start_waiting_runs(launch.folder)
    job = launch.slurm_job()
    if terminated() and goes_on:
        if attempt.has_timed_out():
            return stop
        goes_on = False
        attempt.overrule_stop(stop := TERMINATED)
    try:
        if goes_on:
            if job is None or requeue_or_resubmit(launch, job, terminated):
                return stop
        elif stop.reason != "terminated":
            _cancel_what_follows(launch, stop, is_finished)
    except slurm.SlurmError as error:
        if stop.continues:
            stop = stop.not_continued(error)
            attempt.overrule_stop(stop)
    if stop.reason == "planned" or (launch.record.piece and stop.reason != "terminated" and not is_finished):
        pieces.tend_in_a_job(launch)
    if job and not all_have_left and stop.reason != "terminated":
        # Slurm would wait for the lost nodes, or for ever if one of them ran the batch script.
        if command := executor.notice_command(launch.job, launch):
            subprocess.run([sys.executable, "-P", *command], check=False)
        with contextlib.suppress(slurm.SlurmError):
            slurm.cancel([job])
    return stop


def _goes_on_elsewhere(launch: Launch, attempt: Attempt, stop: Stop) -> bool:
    """A job leaves a faulty node out and goes on. So does the lane of a piece that had no other node."""
    if not (launch.record.piece and stop.scope == "nodes" and (start := attempt.start())):
        return False
    launch.note_failed_nodes(start.all_hosts, stop)
    with contextlib.suppress(slurm.SlurmError):
        pieces.withdraw([pieces.lane_of(launch)])  # Its successor does not yet exclude those nodes.
    return not pieces.pool_has_failed(launch)


def _cancel_what_follows(launch: Launch, stop: Stop, is_finished: bool) -> None:
    if is_finished or (launch.record.only_plans and stop.reason != "planned"):
        _cancel_queued(launch, all_launches(launch.folder))
    elif not launch.record.piece:
        _cancel_queued(launch, launch.lineage())
    elif stop.scope == "job":
        (lane := pieces.lane_of(launch)).close()
        _cancel_queued(launch, lane.launches)
    elif stop.scope == "run" and stop != NOT_NEEDED:
        launch.stop_all_pieces(stop)
        _cancel_queued(launch, launch.lineage())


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
    return requeueing.start_again(job, lambda: _queue_successor(launch), terminated, _prefers_successor(launch, job))


def continue_after_preemption(launch: Launch, job: SlurmJob) -> None:
    requeueing.start_again_after_preemption(job, lambda: _queue_successor(launch), _prefers_successor(launch, job))


def _prefers_successor(launch: Launch, job: SlurmJob) -> bool:
    """A requeued job keeps the size that a dead node has left it with, and the time that Slurm has cut it down to."""
    settings, attempts = launch.job.slurm, launch.attempts()
    if launch.record.piece or settings.standby or shortest_minutes(settings) != settings.minutes:
        return not launch.record.only_plans
    if any(beat.is_given_back for attempt in attempts for beat in attempt.heartbeats().values()):
        return False  # The work that is left needs no more.
    nodes = max([settings.node_range[0], *(len(start.all_hosts) for each in attempts[-1:] if (start := each.start()))])
    with contextlib.suppress(slurm.SlurmError, ValueError):
        return nodes > 1 and int(slurm.job_fields(job, ["NumNodes"])["NumNodes"]) < nodes
    return False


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
    if stop := launch.requested_stop():
        return stop
    return over_budget(folder, launch.job.max_gpu_hours, launch.record.without_engine) or _no_progress(launch, before)


def _no_progress(launch: Launch, before: Attempt | None) -> Stop | None:
    lane = (each for each in launch.lineage() if each.record.piece == launch.record.piece)
    attempts = [attempt for each in lane for attempt in each.attempts()]
    empty: list[Stop | None] = []
    for attempt in reversed(attempts):
        if before and attempt.path == before.path:
            continue
        if attempt.counters().has_progress:
            break
        if (stop := attempt.stop()) is None or stop.reason not in ("terminated", "not_needed"):  # nobody's fault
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
        scope="job",
    )


def _queue_successor(launch: Launch) -> None:
    """Queue a job that starts when this one has ended. A launch has at most one."""
    if launch.record.piece:
        pieces.continue_lane(launch)
        return
    if launch.record.only_plans or not launch.claim_successor():  # The job that waits for a planner can plan too.
        return
    record = msgspec.structs.replace(
        launch.record, time=timestamp(), launcher=liveness.this_process(), origin=launch.origin
    )
    try:
        job = executor.queue_launch(add_launch(launch.folder, record), after=[*filter(None, [launch.slurm_job()])])
    except slurm.SlurmError:
        launch.release_successor()
        raise
    if launch.is_cancelled():  # `cancel` may have looked for jobs just before this one was there.
        slurm.cancel([job])


def _cancel_queued(own: Launch, launches: list[Launch]) -> None:
    numbers = {launch.number for launch in launches} - {own.number}
    live = [each for each in liveness.live_launches(own.folder) if each.launch.number in numbers]
    slurm.cancel([each.job for each in live if each.job and each.state == "queued"])
