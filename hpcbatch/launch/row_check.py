"""What a sample of the rows says about a job. What is worth telling is added to `notes`."""

from collections import Counter
from typing import Any

from hpcbatch.engines.preview import Preview, preview
from hpcbatch.errors import HpcbatchError
from hpcbatch.inputs.sample import sample_prompts
from hpcbatch.launch.opening import Draft
from hpcbatch.spec.job import Job
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem


def preview_rows(job: Job, draft: Draft, has_tokenizer: bool, notes: list[str]) -> Preview:
    if job.preprocess:
        notes.append("The prompts were not looked at, as the preprocess hook makes them. Try --limit 10.")
        return Preview(None, [])
    sampled = sample_prompts(job, draft.plan, draft.paths, draft.spool)
    prompts = [each for each in sampled if isinstance(each, Prompt)]
    problems = [each for each in sampled if isinstance(each, Problem)]
    if has_tokenizer and prompts:
        try:
            seen = preview(job, draft.model.location, prompts)
            notes += ["The token counts leave out the images' own."] * any(each.images for each in prompts)
            return Preview(seen.first, [*seen.lengths, *problems])
        except HpcbatchError as error:
            notes.append(f"Tokens were not counted, as the tokenizer does not load here: {error}")
    return Preview(_spelled_out(prompts[0]) if prompts else None, [*[None] * len(prompts), *problems])


def judge_rows(job: Job, seen: Preview, overflowing: int, context: int | None, notes: list[str]) -> None:
    total = len(seen.lengths)
    problems = [each for each in seen.lengths if isinstance(each, Problem)]
    if problems:
        [(kind, _)] = Counter(each.kind for each in problems).most_common(1)
        example = next(each.message for each in problems if each.kind == kind)
        notes.append(f"{len(problems)} of {total} sampled rows will be error rows, as in: {example}")
    if overflowing and job.on_overflow == "error":
        notes.append(
            f"{overflowing} of {total} sampled prompts are too long for the context of {context:,} tokens, and "
            "will be error rows. Choose a larger context, or set on_overflow: truncate."
        )
    if len(problems) + overflowing * (job.on_overflow == "error") > job.max_error_rate * total:
        notes.append(f"That is more than max_error_rate ({job.max_error_rate:g}), at which the run stops.")


def _spelled_out(prompt: Prompt) -> str:
    """For an engine that applies its own chat template."""

    def text(content: Any) -> str:
        return content if isinstance(content, str) else " ".join(part.get("text", "[image]") for part in content or ())

    lines = (f"{message['role']}: {text(message.get('content'))}" for message in prompt.messages or ())
    return prompt.text or "\n".join(lines)
