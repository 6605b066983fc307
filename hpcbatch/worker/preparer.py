"""From a shard's number to its prompts. It has no side effects, so Ray may replay it."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpcbatch.engines.models.tokenizer import Encoder, make_encoder
from hpcbatch.engines.registry import engine_class, unserved
from hpcbatch.inputs.edits import Edit, edit_json, edit_table
from hpcbatch.inputs.prompts.builder import Prompter
from hpcbatch.inputs.prompts.images import ImageLoader, without_image_bytes
from hpcbatch.inputs.prompts.messages import CONVERSATION_COLUMNS
from hpcbatch.inputs.prompts.templates import plain_name
from hpcbatch.inputs.reader import ShardRows, read_shard
from hpcbatch.inputs.rows import pack_table
from hpcbatch.spec.features import optional_columns
from hpcbatch.spec.job import locate
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem, ProblemError
from hpcbatch.store import epochs, files
from hpcbatch.store.launches import Launch
from hpcbatch.worker.hooks import HookPool

# A shard's images past this much are loaded by the replica, as their rows enter its window.
_IMAGE_BYTES_AHEAD = 128 << 20
_IMAGE_THREADS = 4

Row = dict[str, Any]
Prompts = list[Prompt] | Problem  # one for each sample, and none for a row that is skipped


@dataclass
class Prepared:
    shard: int
    rows: list[int]
    prompts: list[Prompts]
    places: list[str]
    carried: list[bytes] | bytes  # JSON rows, or a packed table
    made: dict[int, Row]  # by position: the columns that the preprocess hook added
    values: dict[int, Row]  # by position: what the postprocess hook is to see of the input
    base: epochs.Base | None  # in a retry


class Preparer:
    def __init__(self, launch: Launch, hook_processes: int = 1, on_progress: Callable[[], None] = lambda: None) -> None:
        self._launch, self._job, self._plan = launch, launch.job, launch.folder.plan
        job, media = self._job, launch.record.media
        self._prompter = Prompter(job, self._plan)
        self._paths = [Path(path) for path in launch.record.inputs]
        self._hook = HookPool(launch, "preprocess", hook_processes, on_progress) if job.preprocess else None
        self._on_progress = on_progress
        self._kept = None if job.keep_columns is None else {plain_name(name) for name in job.keep_columns}
        self._image_holders = {
            plain_name(name) for name in (*self._plan.image_columns, *CONVERSATION_COLUMNS, "prompt", "body")
        }
        self._refusals: dict[tuple[frozenset[str], bool], Problem | None] = {}
        self.images = ImageLoader(
            [*media.roots, *(locate(job, root) for root in job.media_roots)], job.allow_media_urls
        )

    def load_tokenizer(self) -> None:
        """Load it now, and not with the first shard. A failure is reported when a shard needs it."""
        with contextlib.suppress(Exception):
            _ = self._encoder

    @functools.cached_property
    def _encoder(self) -> Encoder | None:
        job = self._job
        if not engine_class(job.engine.name, job.workdir).takes_token_ids:
            return None
        return make_encoder(job, self._launch.record.model.location)

    def prepare(self, shard: int) -> Prepared:
        folder = self._launch.folder
        base = epochs.read_base(folder, shard)
        positions = base.positions if base else None
        rows = files.retrying(read_shard)(self._plan, shard, self._paths, folder.spool(), positions)
        given = {position: row for position, row in enumerate(rows.values) if isinstance(row, dict)}
        made = self._preprocess(rows, given)
        prompts = [self._prompts(row) for row in rows.values]
        if raised := epochs.history(folder).max_tokens:
            for row, own in zip(rows.indexes, prompts, strict=True):
                for prompt in own if row in raised and isinstance(own, list) else ():
                    prompt.sampling = prompt.sampling | {"max_tokens": raised[row]}
        self._load_images(prompts, rows.files, given)
        lighter = self._without_images(given)
        values = (
            {n: self._for_postprocess(row, lighter.get(n)) for n, row in given.items()} if self._job.postprocess else {}
        )
        return Prepared(
            shard, rows.indexes, self._encode(prompts), rows.places, _carry(rows, lighter), made, values, base
        )

    def harmless_prompt(self) -> Prompt | None:
        text = "Count from one to twenty, in words."
        prompt = (
            Prompt(messages=[{"role": "user", "content": text}]) if self._plan.task == "chat" else Prompt(text=text)
        )
        [encoded] = self._encode([[prompt]])
        return None if isinstance(encoded, Problem) else encoded[0]

    def _preprocess(self, rows: ShardRows, given: dict[int, Row]) -> dict[int, Row]:
        """Puts the hook's rows in place of the input's, and returns the columns that it added."""
        made = {}
        edits = self._hook.map(list(given.values())) if self._hook else []
        for (position, row), edit in zip(given.items(), edits, strict=False):
            if not isinstance(edit, Edit):
                rows.values[position] = edit
                continue
            new = {key: value for key, value in edit.changed.items() if key not in row}
            if clashes := sorted(new.keys() & set(self._plan.added.names)):
                rows.values[position] = Problem("preprocess_failed", f"'{clashes[0]}' is an output column; rename it")
                continue
            # The row's messages would win over the prompt that the hook made of them.
            dropped = [*edit.dropped, *["messages"] * ("prompt" in edit.changed and not self._job.prompt)]
            rows.values[position] = {key: row[key] for key in row if key not in dropped} | edit.changed
            if self._kept is None:
                made[position] = without_image_bytes({k: v for k, v in new.items() if not isinstance(v, bytes)})
            else:
                made[position] = {key: value for key, value in new.items() if plain_name(key) in self._kept}
        return made

    def _prompts(self, row: Row | Problem | None) -> Prompts:
        if not isinstance(row, dict):
            return row or []
        try:
            prompts = self._prompter.prompts(row)
        except ProblemError as error:
            return error.problem
        asked = frozenset(prompts[0].features()), len(prompts) > 1
        if asked not in self._refusals:
            self._refusals[asked] = self._refusal(*asked)
        return self._refusals[asked] or prompts

    def _refusal(self, features: frozenset[str], has_samples: bool) -> Problem | None:
        """For what planning could not see, such as a hook's doing."""
        if reason := unserved(self._job, features, self._launch.record.model):
            return Problem("refused", reason)
        for column in set(optional_columns(features, has_samples)).difference(self._plan.added.optional):
            return Problem("refused", f"the row's settings need the column '{column}'; ask for the same in the job")
        return None

    def _load_images(self, prompts: list[Prompts], sources: list[int], given: dict[int, Row]) -> None:
        waiting = [(n, own[0]) for n, own in enumerate(prompts) if isinstance(own, list) and own and own[0].images]
        room = _IMAGE_BYTES_AHEAD

        def load(position: int, prompt: Prompt) -> None:
            nonlocal room
            file = sources[position]
            # The rows of a folder of images are our own listing, which may follow links to anywhere.
            listed = given[position].get("image") if self._paths[file].is_dir() else None
            base = self._launch.record.media.bases[file]
            prompt.images = [replace(each, base=base, trusted=each.source == listed) for each in prompt.images]
            try:
                for index, image in enumerate(prompt.images):
                    if room > 0:
                        prompt.images[index] = loaded = files.retrying(self.images.load)(image)
                        room -= len(loaded.data)
            except ProblemError as error:
                prompts[position] = error.problem
            self._on_progress()

        if waiting:
            with ThreadPoolExecutor(_IMAGE_THREADS, "images") as threads:
                list(threads.map(load, *zip(*waiting, strict=True)))

    def _without_images(self, given: dict[int, Row]) -> dict[int, Edit]:
        if "images" not in self._plan.features or self._kept is not None:
            return {}
        edits = {}
        for position, row in given.items():
            holders = (key for key in row if plain_name(key) in self._image_holders and key not in self._plan.left_out)
            if changed := {key: light for key in holders if (light := without_image_bytes(row[key])) != row[key]}:
                edits[position] = Edit(changed)
        return edits

    def _for_postprocess(self, row: Row, lighter: Edit | None) -> Row:
        heavy = set(self._plan.image_columns).intersection(self._plan.left_out)
        row = {key: without_image_bytes(value) if key in heavy else value for key, value in row.items()}
        return row | lighter.changed if lighter else row

    def _encode(self, prompts: list[Prompts]) -> list[Prompts]:
        if self._encoder is None:
            return prompts
        distinct = {id(prompt): prompt for own in prompts if isinstance(own, list) for prompt in own}
        encoded = dict(zip(distinct, self._encoder.encode(list(distinct.values())), strict=True))

        def of_row(own: list[Prompt]) -> Prompts:
            results = [encoded[id(prompt)] for prompt in own]
            problem = next((each for each in results if isinstance(each, Problem)), None)
            return problem or [each for each in results if isinstance(each, Prompt)]

        return [own if isinstance(own, Problem) else of_row(own) for own in prompts]


def _carry(rows: ShardRows, edits: dict[int, Edit]) -> list[bytes] | bytes:
    if isinstance(rows.carried, list):
        return [edit_json(row, edits[n]) if n in edits else row for n, row in enumerate(rows.carried)]
    return pack_table(edit_table(rows.carried, edits)[0])
