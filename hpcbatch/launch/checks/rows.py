"""Checks a sample of the rows. Findings are appended to `notes`."""

import asyncio
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hpcbatch.engines.models.preview import Preview, preview
from hpcbatch.errors import HpcbatchError
from hpcbatch.inputs.planning.column_notes import table_notes, unused_column_notes
from hpcbatch.inputs.planning.sample import RowSample, sample_rows
from hpcbatch.launch.run_builder import Draft
from hpcbatch.spec.job import Job
from hpcbatch.spec.models import model_job
from hpcbatch.spec.plan import Inputs
from hpcbatch.spec.prompt import Prompt, parts_of
from hpcbatch.spec.results import Problem
from hpcbatch.spec.site import uses_other_python
from hpcbatch.worker.hooks import Hook, HookLoadError, HookPool, preprocessed
from hpcbatch.worker.programs.preview import first_request
from hpcbatch.worker.programs.protocol import Setup


def preview_rows(job: Job, draft: Draft, has_tokenizer: bool, notes: list[str], runs_hook: bool) -> Preview:
    if job.program:
        return _preview_program(job, draft, notes)
    if not draft.reader.plan.shards:
        return Preview(None, [])
    sample = _sample_with_hook(job, draft, notes, runs_hook) if job.preprocess else sample_rows(job, draft.reader)
    prompts = [each for each in sample.prompts if isinstance(each, Prompt)]
    problems = [each for each in sample.prompts if isinstance(each, Problem)]
    notes += table_notes(job, draft.reader.paths[0], draft.reader.plan.columns, sample.values)
    notes += [] if job.preprocess else unused_column_notes(job, draft.reader.plan, sample.values)
    if job.prompt and (empty := sum(not all(map(str.strip, each.row_texts)) for each in prompts)):
        notes.append(
            f"In {empty} of {len(sample.prompts)} sampled rows, the template prints an empty value. To word those "
            "prompts differently, test the column: {% if name %}...{% endif %}."
        )
    if answered := sum(map(_ends_with_an_answer, prompts)):
        notes.append(
            f"{answered} of {len(sample.prompts)} sampled rows end with the assistant's message, so the model will "
            "write a second one after it. To continue that message, set chat_template_kwargs: "
            "{continue_final_message: true}. To replace it, drop it in a preprocess hook."
        )
    if has_tokenizer and prompts and draft.reader.plan.task != "transcribe":
        try:
            seen = preview(job, draft.model.location, prompts)
            if any(each.attachments for each in prompts):
                notes.append("The token counts leave out those of the images and the audio.")
            if seen.doubled_bos:
                fix = "Remove it from the text" if draft.reader.plan.task == "chat" else "Set add_special_tokens: false"
                notes.append(
                    f"{seen.doubled_bos} of {len(sample.prompts)} sampled prompts start with two BOS tokens, since "
                    f"the text already has one. {fix}."
                )
            return Preview(seen.first, [*seen.lengths, *problems])
        except HpcbatchError as error:
            notes.append(f"Tokens were not counted, as the tokenizer does not load here: {error}")
    return Preview(_spelled_out(prompts[0]) if prompts else None, [*[None] * len(prompts), *problems])


def _sample_with_hook(job: Job, draft: Draft, notes: list[str], runs_hook: bool) -> RowSample:
    if uses_other_python(job) or not runs_hook:
        fix = "Try --limit 10" if uses_other_python(job) else "`hpcbatch check` runs it on a sample"
        notes.append(f"The prompts were not checked, as the preprocess hook makes them. {fix}.")
        return RowSample()
    reader, file = draft.reader, draft.hooks["preprocess"]
    with tempfile.NamedTemporaryFile(suffix=".py") as copy:
        Path(copy.name).write_bytes(file.source)
        pool = HookPool(Hook(job, "preprocess", Path(copy.name), str(file.path), is_in_job=False), 1, lambda: None)
        try:
            pool.check()
        except HookLoadError as error:  # It may need what only the nodes have.
            notes.append(f"The prompts were not checked. On this machine, {error.cause}.")
            return RowSample()
        else:
            return sample_rows(job, reader, lambda row: preprocessed(row, pool.map([row])[0], job, reader.plan))
        finally:
            pool.close()


def _preview_program(job: Job, draft: Draft, notes: list[str]) -> Preview:
    """Import the program, and run it on the first row up to its first call."""
    if uses_other_python(job):
        notes.append("The program was not imported, as the nodes use another Python. Try --limit 10.")
        return Preview(None, [])
    reader, program = draft.reader, draft.hooks["program"]
    rows = reader.read_shard(0, [0])[0] if reader.plan.shards and not job.preprocess else []
    # On a thread, since a notebook's own event loop is running.
    with tempfile.NamedTemporaryFile(suffix=".py") as copy, ThreadPoolExecutor(1) as thread:
        Path(copy.name).write_bytes(program.source)
        paths = copy.name, str(program.path)
        setup = Setup(job, reader.plan, draft.model, Inputs([], [], []), *paths, most_steps=1, is_preview=True)
        found = thread.submit(asyncio.run, first_request(setup, rows[0].values if rows else None)).result()
    if isinstance(found, Problem):
        notes.append(f"The program fails on the first row: {found.message}")
        return Preview(None, [])
    if found is None or found.prompt is None:
        notes.append("The program's first request is not shown, as other work comes before it. Try --limit 10.")
        return Preview(None, [])
    if (model := draft.model.named(found.model)).has_files:
        try:
            return preview(model_job(job, found.model), model.location, [found.prompt])
        except HpcbatchError as error:
            notes.append(f"Tokens were not counted, as the tokenizer does not load here: {error}")
    return Preview(_spelled_out(found.prompt), [None])


def _ends_with_an_answer(prompt: Prompt) -> bool:
    is_decided = prompt.template_kwargs.keys() & {"continue_final_message", "add_generation_prompt"}
    return not is_decided and prompt.messages is not None and prompt.messages[-1]["role"] == "assistant"


def judge_rows(job: Job, seen: Preview, overflowing: int, context: int | None, notes: list[str]) -> None:
    total = len(seen.lengths)
    problems = [each for each in seen.lengths if isinstance(each, Problem)]
    if problems:
        [(kind, _)] = Counter(each.kind for each in problems).most_common(1)
        example = next(each.message for each in problems if each.kind == kind)
        notes.append(f"{len(problems)} of {total} sampled rows will be error rows, as in: {example}")
    if job.program:  # It may catch the error.
        return
    if overflowing and job.on_overflow == "error":
        notes.append(
            f"{overflowing} of {total} sampled prompts are too long for the context of {context:,} tokens, and "
            "will be error rows. Choose a larger context, or set on_overflow: truncate."
        )
    if len(problems) + (overflowing if job.on_overflow == "error" else 0) > job.max_error_rate * total:
        notes.append(f"That is more than max_error_rate ({job.max_error_rate:g}), at which the run stops.")


def _spelled_out(prompt: Prompt) -> str:
    def text(message: dict[str, Any]) -> str:
        return " ".join(part.get("text", f"[{part['type']}]") for part in parts_of(message))

    lines = [f"{message['role']}: {text(message)}" for message in prompt.messages or ()]
    alone = [] if lines else [f"[{each.kind}]" for each in prompt.attachments]
    return "\n".join(filter(None, [prompt.text, prompt.document, *lines, *alone]))
