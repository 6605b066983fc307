"""Finds what would go wrong with a job's software, models and nodes, before it waits in the queue."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hpcbatch.engines.models.resolve import model_outline
from hpcbatch.engines.models.shape import Shape, read_shape
from hpcbatch.engines.registry import engine_packages, needs_files, require_features
from hpcbatch.errors import JobError, log
from hpcbatch.host import disk
from hpcbatch.host import gpus as node_gpus
from hpcbatch.launch.checks import host_memory, sizing
from hpcbatch.launch.checks.software import check_software
from hpcbatch.launch.pinning import earlier_model
from hpcbatch.launch.resolving import Resolved
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import executor, partitions
from hpcbatch.slurm.request import Request
from hpcbatch.slurm.steps import Allocation
from hpcbatch.spec.job import Job, job_variables
from hpcbatch.spec.layout import Layout, fit_job, requested_gpus
from hpcbatch.spec.models import MAIN, key_of, model_job, model_jobs, naming
from hpcbatch.store.launches import Launch, all_launches

_NOT_HERE = re.compile(r"Cannot run|configuration source", re.I)
_NOT_NOW = re.compile(r"node configuration is not available|Required node not available|not available now", re.I)


@dataclass(frozen=True)
class Checked:
    resolved: Resolved  # with `tp: auto` and `slurm.mem` settled
    here: Allocation | None  # None for a job that is to be queued
    layout: Layout
    shape: Shape | None  # for the job's own model
    notes: list[str]


def preflight(resolved: Resolved, here: Allocation | None = None, chosen_gpus: Sequence[str] = ()) -> Checked:
    """Raise one JobError with all the problems that it finds."""
    problems, notes = list[str](), list(resolved.input.notes)
    shapes: dict[str, Shape | None] = {}  # by model

    @contextlib.contextmanager
    def gathering(name: str = MAIN) -> Iterator[None]:
        try:
            with naming(name):
                yield
        except JobError as error:
            problems.append(str(error))

    for name, job in model_jobs(resolved.job).items():
        with gathering(name):
            packages = [] if resolved.without_engine else engine_packages(job)
            notes += [note for note in check_software(job, job.engine.name, packages) if note not in notes]
    with gathering():
        notes += _check_output(resolved, here)
    for name, job in {} if resolved.without_engine else model_jobs(resolved.job).items():
        with gathering(name):
            has_gpus = _gpus(resolved.job, here) > 0 and not job.engine.traits.is_server
            memory = _gpu_memory(resolved.job, here, chosen_gpus) if has_gpus and needs_files(job) else None
            shape = shapes[name] = _shape(resolved, name) if needs_files(job) else None
            if job.engine.tp == "auto":
                resolved = _with_chosen_tp(resolved, name, shape if has_gpus else None, memory)
            own = _check_model(model_job(resolved.job, name), shape, has_gpus, memory) if shape else []
            notes += [f"models.{name}: {note}" if name else note for note in own]
    with gathering():
        shape, engine = shapes.get(MAIN), resolved.job.engine
        if shape is None or shape.takes(
            engine.tp_count, engine.attention_dp
        ):  # Else advice on placing it would mislead.
            layout, own = _check_layout(resolved.job, here)
            notes += own
            if here is None:
                weight_bytes = {name: each.weight_bytes or 0 for name, each in shapes.items() if each}
                mem, note = host_memory.check_memory(resolved.job, layout, weight_bytes)
                resolved = resolved.settled("slurm.mem", mem) if mem else resolved
                notes += [note] if note else []
        if here is None:
            notes += _ask_slurm(resolved)
    if problems:
        raise JobError("\n\n".join(problems))
    return Checked(resolved, here, layout, shapes.get(MAIN), notes)


def sbatch_script(resolved: Resolved) -> str:
    folder = resolved.target.folder
    earlier = all_launches(folder) if resolved.target.resumes else []
    launch = Launch(folder, earlier[-1].number + 1 if earlier else 1)
    return executor.sbatch_script(resolved.job, launch, is_held=bool(resolved.input.waits_for))


def slurm_request(resolved: Resolved) -> Request:
    return Request.for_run(resolved.job, resolved.target.folder.path, resolved.target.folder.path)


def _gpus(job: Job, here: Allocation | None) -> int:
    return here.gpus if here else requested_gpus(job)


def _check_output(resolved: Resolved, here: Allocation | None) -> list[str]:
    path = resolved.target.folder.place
    if not disk.is_writable(path):
        raise JobError(
            f"You cannot write to {disk.nearest_folder(path)}, so the output cannot go to {path}. Choose another."
        )
    if (here and not here.needs_srun) or not disk.looks_local(path):
        return []
    return [
        f"The output is on {disk.file_system(path)}, which is usually one machine's own disk. Unless the nodes share "
        "it, choose another: a node that cannot see the run is left out."
    ]


def _gpu_memory(job: Job, here: Allocation | None, chosen_gpus: Sequence[str]) -> float | None:
    if here is None or not here.is_among_them or job.slurm.gpu_memory:
        return partitions.gpu_memory(job.slurm)
    measured = node_gpus.memory_of(list(chosen_gpus), os.environ | job_variables(job))
    return measured / sizing.GB if measured else None


def _shape(resolved: Resolved, name: str) -> Shape | None:
    job = model_job(resolved.job, name)
    folder, saved_bytes = model_outline(job, earlier_model(resolved, name))
    return read_shape(folder, job.engine.args, saved_bytes)


def _with_chosen_tp(resolved: Resolved, name: str, shape: Shape | None, memory: float | None) -> Resolved:
    engine, key = model_job(resolved.job, name).engine, key_of(name, "engine.tp")
    tp = sizing.choose_tp(shape, engine, memory) if shape and engine.traits.can_split else engine.attention_dp
    log.info("%s: %s, as chosen for this model and these GPUs.", key if name else "tp", tp)
    return resolved.settled(key, tp)


def _check_model(job: Job, shape: Shape, has_gpus: bool, memory: float | None) -> list[str]:
    sizing.check_split(shape, job.engine)
    notes = sizing.notes_on_split(shape, job.engine)
    if (variable := job.engine.traits.long_context_variable) and variable not in os.environ | job.env:
        sizing.check_context(shape)
    if memory and shape.weight_bytes:
        notes += sizing.check_memory(shape, job.engine, memory)
    elif has_gpus:
        unknown = "its weights' size is" if memory else "slurm.gpu_memory is"
        notes.append(f"Whether the model fits the GPUs was not checked, as {unknown} not known.")
    return notes


def _check_layout(job: Job, here: Allocation | None) -> tuple[Layout, list[str]]:
    gpus, notes = _gpus(job, here), []
    least, most = (here.nodes, here.nodes) if here else job.slurm.node_range
    if least < job.slurm.node_range[0]:
        notes.append(f"`run` uses the {least} node(s) that it is called on. Only `submit` reads slurm.nodes.")
    layout = fit_job(job, least, gpus)
    fit_job(job, most, gpus)
    group, spare = layout.nodes_per_rank, least % layout.nodes_per_rank
    if group > 1:
        require_features(job, {"nodes"})
    if job.engine.attention_dp > 1:
        require_features(job, {"attention_dp"})
        sizing.check_attention_groups(job.engine, group)
    if spare and least == most and here is None:
        raise JobError(
            f"A replica takes {group} nodes, so {spare} of {least} would be idle. "
            f"Ask for {least - spare} or {least - spare + group}."
        )
    if group > 1 and (spare or least != most):
        notes.append(f"A replica takes {group} nodes. Any that are left over will be idle.")
    if idle := gpus - len(layout.gpus_used(0)):
        notes.append(f"{idle} of each node's {gpus} GPUs will be idle.")
    return layout, notes


def _ask_slurm(resolved: Resolved) -> list[str]:
    script, request = sbatch_script(resolved), slurm_request(resolved)
    if not slurm.is_installed():
        return ["Slurm was not asked, as there is no sbatch here."]
    try:
        slurm.test_script(script, request.environment())
    except slurm.SlurmError as error:
        # A test also fails for nodes that are down just now, where a real job would wait.
        is_unanswered = isinstance(error, slurm.NoAnswerError) or _NOT_HERE.search(str(error))
        if is_unanswered or (_NOT_NOW.search(str(error)) and _fitting_nodes_are_down(resolved.job, request)):
            return [f"Slurm could not tell whether it will take the job. {error}"]
        kinds = partitions.node_kinds(resolved.job.slurm) if "partition" in str(error) else []
        names = ", ".join(dict.fromkeys(kind.partition for kind in kinds))
        hint = f" The partitions: {names}." if names else ""
        if resolved.without_engine:
            hint += " Nothing is left to generate, so it asks for no GPU. Choose a --partition for CPU jobs, "
            hint += "or use `hpcbatch run --reuse`."
        raise JobError(slurm.explain_refusal(str(error)) + hint) from None
    return []


def _fitting_nodes_are_down(job: Job, request: Request) -> bool:
    fitting = [kind for kind in partitions.fitting_kinds(job.slurm, request.gpus) if kind.cpus >= request.cpus]
    up, known = sum(kind.nodes for kind in fitting if kind.is_up), sum(kind.nodes for kind in fitting)
    return up < job.slurm.node_range[0] <= known
