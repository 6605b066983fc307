"""Keeps secrets out of a report, which is made to be passed on."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "[hidden]"
_SHORTEST_SECRET = 8  # A shorter value, such as 1 or true, stands everywhere by chance.
# Not max_tokens, tokenizer or a column named key.
_SECRET = (
    r"secret|passw(?:or)?d|_pass(?![a-z])|credential|authorization|cookie|[_-]key(?![a-z])|apikey|token(?![a-z]|_id)"
)
_SECRET_NAME = re.compile(f"(?i){_SECRET}")
_ASSIGNMENT = re.compile(r"""([\w-]+)=("[^"]*"|'[^']*'|[^\s"']+)""")
# Each hides what follows its first group.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"()\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abpr]-)[\w-]{16,}",
        r"()\bAKIA[0-9A-Z]{16}\b",
        r"(\bBearer )[\w.~+/=-]{12,}",
        r"(--export[= ])\S+",
        r"(://)[^\s/@:]*:[^\s/@]+(?=@)",
        rf"""(?i)((?:{_SECRET}|signature|[?&](?:sig|key))[\w-]{{0,40}}=)(?:"[^"]*"|'[^']*'|[^\s"'&]+)""",
        rf"(?i)(--[\w-]{{0,40}}(?:{_SECRET}) )\S+",
    )
]
_SHELL_LINES = (("node", "setup"), ("container", "args"))


class Scrubber:
    def __init__(self, jobs: list[dict[str, Any]]) -> None:
        names = {job["engine"]["api_key_env"] for job in jobs}
        values = {*_secrets_in(os.environ), *(os.environ.get(name, "") for name in names)}
        values |= {value for job in jobs for value in _secrets_in(job)}
        self._values = sorted((each for each in values if len(each) >= _SHORTEST_SECRET), key=len, reverse=True)

    def text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        for shape in _SHAPES:
            text = shape.sub(rf"\1{HIDDEN}", text)
        return text

    def settings(self, job: dict[str, Any]) -> dict[str, Any]:
        """A variable may be a secret whatever its name, so none of their values is shown."""
        job = job | {"env": dict.fromkeys(job.get("env", {}), HIDDEN)}
        for section, key in _SHELL_LINES:
            job[section] = job[section] | {key: [_ASSIGNMENT.sub(rf"\1={HIDDEN}", line) for line in job[section][key]]}
        return dict(self._value(job))

    def _value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: HIDDEN if _is_secret(key, each) else self._value(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(self._value, value)]
        return self.text(value) if isinstance(value, str) else value


def _is_secret(name: str, value: Any) -> bool:
    return isinstance(value, str) and name != "api_key_env" and bool(_SECRET_NAME.search(name))


def _secrets_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from [each] if _is_secret(name, each) else _secrets_in(each)
    elif isinstance(value, list):
        yield from (secret for each in value for secret in _secrets_in(each))
    elif isinstance(value, str):
        yield from (found.strip("'\"") for name, found in _ASSIGNMENT.findall(value) if _is_secret(name, found))
