"""Whether an old answer to the same prompt and settings still holds, now that its limits may differ."""

from dataclasses import dataclass

from hpcbatch.spec.results import STEP, Sample
from hpcbatch.spec.work import context_key
from hpcbatch.store.launches import Launch

UNASKED = "the new job does not make their requests"
_TOO_LONG = "they are longer than the new max_tokens"
_CUT = "max_tokens or the context cut them, and the engine cannot continue them"
_SHORTENED = "their prompts were truncated, and would now be truncated elsewhere"
_OVER_THE_MODELS_LIMIT = "their texts are longer than the model's own files allow"
_FAILED = "they are errors, which the new settings may fix"


@dataclass(frozen=True)
class Rules:
    would_fail_alike: bool
    has_same_context: bool
    truncates: bool
    has_same_program: bool
    longest: int | None  # that the model's own files allow a text to be. Before format 3, not all were read.

    @classmethod
    def between(cls, old: Launch, new: Launch) -> "Rules":
        jobs, manifests = (old.job, new.job), (old.folder.manifest, new.folder.manifest)

        def are_same(values: list[object]) -> bool:
            return values[0] == values[1]

        return cls(
            would_fail_alike=are_same(
                [(job.engine.name, job.engine.url, job.engine.args, job.on_overflow) for job in jobs]
            ),
            has_same_context=are_same([job.engine.args.get(context_key(job)) for job in jobs]),
            truncates=new.job.on_overflow == "truncate",
            has_same_program=are_same([(each.work.get("program"), each.watched_files) for each in manifests]),
            longest=new.record.model.within(None),
        )

    def keeps_call(self, call: Sample) -> bool:
        """A step's result depends on the user's code."""
        return self.has_same_program or call.finish_reason != STEP

    def judge(self, sample: Sample, limit: int | None) -> Sample | str:
        """Return the sample, its start if it is to go on, or why it is not kept. `limit` is the new max_tokens."""
        before, length = sample.max_tokens, sample.generated_tokens
        is_shortened = bool(sample.details and sample.details.prompt_truncated)
        if is_shortened and not (self.truncates and self.has_same_context and limit == before):
            return _SHORTENED
        if self.longest and (sample.input_tokens or 0) > self.longest:
            return _OVER_THE_MODELS_LIMIT
        if sample.is_unfinished:
            return sample
        if sample.finish_reason is None:
            return sample if self.would_fail_alike and limit == before else _FAILED
        # An answer that a retry made longer than max_tokens stays, unless max_tokens was lowered.
        is_lowered = limit is not None and (before is None or limit < before)
        if sample.finish_reason != "length":
            return _TOO_LONG if is_lowered and (length is None or length > (limit or 0)) else sample
        has_reached_limit = length is not None and limit is not None and length >= limit
        if length == limit is not None or (has_reached_limit and not is_lowered):
            return sample
        if limit == before and self.has_same_context:
            return sample
        if sample.token_ids and not is_shortened:
            return sample.unfinished()
        return _TOO_LONG if has_reached_limit else _CUT
