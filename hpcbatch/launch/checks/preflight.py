"""Finds what would go wrong with a job, before it waits in the queue."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from hpcbatch.engines.models.preview import Preview
from hpcbatch.engines.models.resolve import model_outline
from hpcbatch.engines.models.shape import Shape, read_shape
from hpcbatch.engines.registry import engine_packages
from hpcbatch.errors import JobError, log, some_of
from hpcbatch.host import disk
from hpcbatch.host import gpus as node_gpus
from hpcbatch.inputs.planning.sharder import shard_sizes
from hpcbatch.launch.checks import host_memory, sizing
from hpcbatch.launch.checks.rows import check_room_to_think, judge_rows, preview_rows
from hpcbatch.launch.checks.software import check_software
from hpcbatch.launch.run_builder import Draft, RunBuilder, needs_files
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import executor, partitions
from hpcbatch.slurm.request import Request
from hpcbatch.slurm.steps import Allocation
from hpcbatch.spec.job import GENERATING, POOLING, Job, job_variables, named_parser
from hpcbatch.spec.layout import Layout, fit_job, requested_gpus
from hpcbatch.spec.models import MAIN, key_of, model_job, model_jobs, naming
from hpcbatch.spec.plan import Reuse
from hpcbatch.spec.work import Model, effective_sampling
from hpcbatch.store.launches import Launch, all_launches

_PERCENTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_NOT_HERE = re.compile(r"Cannot run|configuration source", re.I)
_NOT_NOW = re.compile(r"node configuration is not available|Required node not available|not available now", re.I)


@dataclass(frozen=True)
class Check:
    """The fields of `hpcbatch check --json`."""

    rows: int
    shards: int
    model: str
    revision: str | None
    engine: str
    sampling: dict[str, Any]
    first_prompt: str | None
    rows_sampled: int
    prompt_tokens: dict[str, int]  # min, p50, p90, p99 and max; empty without a tokenizer
    context: int | None
    overflow_share: float | None
    nodes: int
    replicas: int
    tp: int
    pp: int
    nodes_per_replica: int
    shards_per_rank: int
    request: str  # empty for a job that is to run here
    notes: list[str]
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # model, engine, replicas, tp, pp, gpus
    rows_are_estimated: bool = False  # and so are the shards, as only the start of a large input was read
    samples_reused: int | None = None  # these two with --reuse
    samples_to_generate: int | None = None
    sweep: "dict[str, Check]" = field(default_factory=dict)  # for a sweep: by run. The rest is then the first run's.
    reasoning_parser: str | None = None  # these two: the name that the job gives, or the format that `auto` chose
    tool_parser: str | None = None


class Preflight:
    """`here` is None for a job that is to be queued. Settles `tp: auto` and `slurm.mem` in the builder's job."""

    def __init__(
        self, builder: RunBuilder, here: Allocation | None = None, chosen_gpus: list[str] | None = None
    ) -> None:
        self._builder, self._allocation, self._chosen_gpus = builder, here, chosen_gpus or []
        self._problems: list[str] = []
        self._shapes: dict[str, Shape | None] = {}  # by model
        self.notes = list(builder.notes)
        for name, job in model_jobs(builder.job).items():
            with self._gathering(), naming(name):
                found = check_software(job, job.engine.name, [] if builder.without_engine else engine_packages(job))
                self.notes += [note for note in found if note not in self.notes]
        with self._gathering():
            self._check_output()
        for name in () if builder.without_engine else model_jobs(builder.job):
            with self._gathering(), naming(name):
                self._check_model(name)
        self._shape = self._shapes.get(MAIN)
        with self._gathering():
            # Advice on placing a tp that the model cannot take would mislead.
            if self._shape is None or self._shape.takes(builder.job.engine.tp_count, builder.job.engine.attention_dp):
                self._check_layout()
                if here is None:
                    self._check_host_memory()
            if here is None:
                self._ask_slurm()
        if self._problems:
            raise JobError("\n\n".join(self._problems))

    @contextlib.contextmanager
    def _gathering(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            self._problems.append(str(error))

    @property
    def _gpus(self) -> int:
        return self._allocation.gpus if self._allocation else requested_gpus(self._builder.job)

    def _check_output(self) -> None:
        path = self._builder.folder.place
        if not disk.is_writable(path):
            raise JobError(
                f"You cannot write to {disk.nearest_folder(path)}, so the output cannot go to {path}. Choose another."
            )
        if (self._allocation is None or self._allocation.needs_srun) and disk.looks_local(path):
            self.notes.append(
                f"The output is on {disk.file_system(path)}, which is usually one machine's own disk. Unless the "
                "nodes share it, choose another: a node that cannot see the run is left out."
            )

    def _check_model(self, name: str) -> None:
        builder, job, shape, notes = self._builder, model_job(self._builder.job, name), None, []
        has_gpus = self._gpus > 0 and job.engine.name != "openai"
        memory = self._gpu_memory() if has_gpus and needs_files(job) else None
        if needs_files(job):
            folder, saved_bytes = model_outline(job, builder.pinned_model(name))
            shape = self._shapes[name] = read_shape(folder, job.engine.args, saved_bytes)
        if job.engine.tp == "auto":
            splits = has_gpus and job.engine.name != "transformers"
            tp = sizing.choose_tp(shape, job.engine, memory) if shape and splits else job.engine.attention_dp
            builder.settle(key_of(name, "engine.tp"), tp)
            log.info(
                "%s: %s, as chosen for this model and these GPUs.", key_of(name, "engine.tp") if name else "tp", tp
            )
        engine = model_job(builder.job, name).engine
        if shape:
            sizing.check_split(shape, engine)
            notes += sizing.notes_on_split(shape, engine)
            if engine.name == "vllm" and "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in os.environ | job.env:
                sizing.check_context(shape)
            if memory and shape.weight_bytes:
                notes += sizing.check_memory(shape, engine, memory)
            elif has_gpus:
                unknown = "its weights' size is" if memory else "slurm.gpu_memory is"
                notes.append(f"Whether the model fits the GPUs was not checked, as {unknown} not known.")
        self.notes += [f"models.{name}: {note}" if name else note for note in notes]

    def _gpu_memory(self) -> float | None:
        job = self._builder.job
        if self._allocation is None or not self._allocation.is_among_them or job.slurm.gpu_memory:
            return partitions.gpu_memory(job.slurm)
        measured = node_gpus.memory_of(self._chosen_gpus, os.environ | job_variables(job))
        return measured / sizing.GB if measured else None

    def _check_layout(self) -> None:
        job = self._builder.job
        least, most = (self._allocation.nodes,) * 2 if self._allocation else job.slurm.node_range
        if least < job.slurm.node_range[0]:
            self.notes.append(f"`run` uses the {least} node(s) that it is called on. Only `submit` reads slurm.nodes.")
        self.layout: Layout = fit_job(job, least, self._gpus)
        fit_job(job, most, self._gpus)
        group, spare = self.layout.nodes_per_rank, least % self.layout.nodes_per_rank
        if group > 1:
            self._builder.require({"nodes"})
        if job.engine.attention_dp > 1:
            self._builder.require({"attention_dp"})
            sizing.check_attention_groups(job.engine, group)
        if spare and least == most and self._allocation is None:
            raise JobError(
                f"A replica takes {group} nodes, so {spare} of {least} would be idle. "
                f"Ask for {least - spare} or {least - spare + group}."
            )
        if group > 1 and (spare or least != most):
            self.notes.append(f"A replica takes {group} nodes. Any that are left over will be idle.")
        if idle := self._gpus - len(self.layout.gpus_used(0)):
            self.notes.append(f"{idle} of each node's {self._gpus} GPUs will be idle.")

    def _check_host_memory(self) -> None:
        weight_bytes = {name: shape.weight_bytes or 0 for name, shape in self._shapes.items() if shape}
        mem, note = host_memory.check_memory(self._builder.job, self.layout, weight_bytes)
        if mem:
            self._builder.settle("slurm.mem", mem)
        if note:
            self.notes.append(note)

    def script(self) -> str:
        builder = self._builder
        earlier = all_launches(builder.folder) if builder.resumes else []
        launch = Launch(builder.folder, earlier[-1].number + 1 if earlier else 1)
        return executor.sbatch_script(builder.job, launch, is_held=bool(builder.waits_for))

    def _request(self) -> Request:
        return Request.for_run(self._builder.job, self._builder.folder.path, self._builder.folder.path)

    def _ask_slurm(self) -> None:
        script = self.script()
        if not slurm.is_installed():
            self.notes.append("Slurm was not asked, as there is no sbatch here.")
            return
        try:
            slurm.test_script(script, self._request().environment())
        except slurm.SlurmError as error:
            # A test also fails for nodes that are down just now, where a real job would wait.
            is_unanswered = isinstance(error, slurm.NoAnswerError) or _NOT_HERE.search(str(error))
            if is_unanswered or (_NOT_NOW.search(str(error)) and self._fitting_nodes_are_down()):
                self.notes.append(f"Slurm could not tell whether it will take the job. {error}")
            else:
                kinds = partitions.node_kinds(self._builder.job.slurm) if "partition" in str(error) else []
                names = ", ".join(dict.fromkeys(kind.partition for kind in kinds))
                hint = f" The partitions: {names}." if names else ""
                if self._builder.without_engine:
                    hint += " Nothing is left to generate, so it asks for no GPU. Choose a --partition for CPU jobs, "
                    hint += "or use `hpcbatch run --reuse`."
                raise JobError(slurm.explain_refusal(str(error)) + hint) from None

    def _fitting_nodes_are_down(self) -> bool:
        request, settings = self._request(), self._builder.job.slurm
        fitting = [kind for kind in partitions.fitting_kinds(settings, request.gpus) if kind.cpus >= request.cpus]
        up, known = sum(kind.nodes for kind in fitting if kind.is_up), sum(kind.nodes for kind in fitting)
        return up < settings.node_range[0] <= known

    def _context(self, draft: Draft) -> int | None:
        return draft.model.within(self._shape.context if self._shape else None)

    def check_room_to_think(self, draft: Draft, seen: Preview | None = None) -> None:
        if not (self._builder.resumes or self._builder.without_engine):
            check_room_to_think(self._builder.job, draft.model, seen or Preview(None, []), self._context(draft))

    def check_input(self, draft: Draft, runs_hook: bool = False) -> Check:
        job, plan, layout = self._builder.job, draft.reader.plan, self.layout
        if waits_for := self._builder.waits_for:
            plan = structs.replace(plan, shards=[])  # Its rows are placeholders.
            draft = replace(draft, reader=replace(draft.reader, plan=plan))
            self.notes.append(f"The job will wait for {some_of([*map(str, waits_for)])}, and hold no nodes meanwhile.")
        rows, shards = plan.rows, len(plan.shards)
        if plan.estimated_rows and not waits_for:
            self.notes.append(
                f"Only the first rows of the input's files were read here. There are about {plan.estimated_rows:,} "
                "rows in all. To read all of them first, set plan_in_job: false."
            )
            if plan.is_draft:
                rows = plan.estimated_rows
                shards = math.ceil(rows / shard_sizes(job, rows).rows)
        seen = preview_rows(job, draft, not self._builder.resumes, self.notes, runs_hook)
        reuse = None if self._builder.resumes else plan.reuse
        self.notes += notes_on_reuse(reuse) if reuse else []
        lengths = sorted(each for each in seen.lengths if isinstance(each, int))
        context = self._context(draft)
        overflowing = sum(length >= context + (plan.task in POOLING) for length in lengths) if context else 0
        refusal = judge_rows(job, plan, seen, overflowing, context, self.notes)
        if refusal and not self._builder.resumes:
            raise JobError(refusal)
        self.check_room_to_think(draft, seen)
        if len(plan.shards) < layout.replicas and not plan.is_draft:
            self.notes.append(f"Only {len(plan.shards)} of the {layout.replicas} replicas will get any rows.")
        return Check(
            rows=rows,
            rows_are_estimated=plan.is_draft and not waits_for,
            shards=shards,
            model=job.model,
            revision=draft.model.revision,
            engine=job.engine.name,
            **_describe_parsers(job, draft.model),
            sampling=effective_sampling(job, draft.model) if plan.task in GENERATING else {},
            first_prompt=seen.first,
            rows_sampled=len(seen.lengths),
            prompt_tokens={
                name: lengths[round(at * (len(lengths) - 1))] for name, at in _PERCENTILES.items() if lengths
            },
            context=context,
            overflow_share=overflowing / len(seen.lengths) if context and lengths else None,
            nodes=layout.nodes,
            replicas=layout.replicas,
            tp=job.engine.tp_count,
            pp=job.engine.pp,
            nodes_per_replica=layout.nodes_per_rank,
            shards_per_rank=math.ceil(shards / layout.ranks),
            request="" if self._allocation else self._request().describe(),
            notes=self.notes,
            models={name: _describe_model(model_job(job, name), own) for name, own in layout.others.items()},
            samples_reused=reuse.samples_reused if reuse else None,
            samples_to_generate=reuse.samples_to_generate if reuse else None,
        )


def notes_on_reuse(reuse: Reuse) -> list[str]:
    notes = [f"{count:,} old answers are not kept: {reason}." for reason, count in reuse.not_kept.items()]
    if reuse.samples_continued:
        notes.append(
            f"{reuse.samples_continued:,} of the samples to generate continue from what the old run has saved."
        )
    if reuse.steps_reused:
        notes.append(
            f"{reuse.steps_reused:,} steps keep their old results, as the program is unchanged. If a file or a service "
            "that they read has changed, edit the program's file in any way, and use --reuse again."
        )
    if not reuse.samples_to_generate:
        notes.append("Nothing is left to generate, so the job takes no GPU and loads no model.")
    return notes


def _describe_parsers(job: Job, model: Model) -> dict[str, Any]:
    return {
        "reasoning_parser": named_parser(job.reasoning_parser) or model.reasoning_format,
        "tool_parser": named_parser(job.tool_parser) or model.tool_format,
    }


def _describe_model(job: Job, layout: Layout) -> dict[str, Any]:
    """`gpus` are positions on the first node."""
    gpus = range(layout.first_gpu, layout.first_gpu + layout.replicas_on(0) * layout.gpus_per_replica)
    split = {"replicas": layout.replicas, "tp": job.engine.tp_count, "pp": job.engine.pp, "gpus": list(gpus)}
    return {"model": job.model, "engine": job.engine.name, **split}
