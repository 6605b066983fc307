"""Keeps secrets and control characters out of messages, and secrets out of the files that others can read."""

import functools
import hashlib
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
_CREDENTIAL = re.compile(r"(?i)secret|passw|(api|access|private)_?key|(hf|hub|api|auth|access)_token")
_SHORTEST_RANDOM_KEY = 20
_ASSIGNMENT = re.compile(r"""([\w-]+)=("[^"]*"|'[^']*'|[^\s"'&]+)""")
# Each hides what follows its first group.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"()\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abpr]-)[\w-]{16,}",
        r"()\bAKIA[0-9A-Z]{16}\b",
        r"(\bBearer )[\w.~+/=-]{12,}",
        r"""(--export[= ])(?:"[^"]*"|'[^']*'|[^\s"'])+""",
        r"(://)[^\s/@:]*:[^\s/@]+(?=@)",
        rf"""(?i)((?:{_SECRET}|signature|[?&](?:sig|key))[\w-]{{0,40}}=)(?:"[^"]*"|'[^']*'|[^\s"'&]+)""",
        rf"""(?i)(--[\w-]{{0,40}}(?:{_SECRET}) )(?:"[^"]*"|'[^']*'|[^\s"'])+""",
    )
]
_SHELL_LINES = (("node", "setup"), ("container", "args"))
_SHELL_ASSIGNMENT = re.compile(r"""([\w-]+=)(?:"[^"]*"|'[^']*'|[^\s"'])+""")
# Also those that turn the direction of text, with which a row could pass for something else.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_secrets_of_jobs: set[str] = set()


def harmless(text: str) -> str:
    """For a terminal. Messages quote rows and logs."""
    return _CONTROL.sub("?", without_secrets(text))


def remember_secrets(settings: Mapping[str, Any]) -> None:
    """Have `without_secrets` hide the secrets in a job's settings too."""
    for part in (settings, *settings.get("models", {}).values()):
        engine = part.get("engine", {})
        found = {os.environ.get(engine.get("api_key_env", ""), "")}
        found |= set(_secrets_in([engine, *(part.get(key) for key in ("env", "node", "container", "slurm"))]))
        _secrets_of_jobs.update(each for each in found if len(each) >= _SHORTEST_SECRET and "$" not in each[:1])


def secret_variables() -> dict[str, str]:
    found = ((name, os.environ.get(name, "")) for name in os.environ if _is_a_secrets_name(name))
    return {name: value for name, value in found if len(value) >= _SHORTEST_SECRET and is_secret(name, value)}


def without_secrets(text: str) -> str:
    """Hide the values that are known to be secrets."""
    for value in sorted({*secret_variables().values(), *_secrets_of_jobs}, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return text


def without_likely_secrets(text: str) -> str:
    """Also hide what only looks like one."""
    text = without_secrets(text)
    for shape in _SHAPES:
        text = shape.sub(rf"\1{HIDDEN}", text)
    return text


def public_line(line: str) -> str:
    """For a line of bash. A variable may be a secret whatever its name, so none of their values is shown."""
    return without_likely_secrets(_SHELL_ASSIGNMENT.sub(rf"\1{HIDDEN}", line))


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a job's settings as others may see them. They still make a valid job."""
    public = dict(settings) | {key: _masked(settings[key]) for key in ("engine", "slurm") if key in settings}
    if env := settings.get("env"):
        public["env"] = {name: value if re.fullmatch(r"\$\w+", value) else HIDDEN for name, value in env.items()}
    for section, key in _SHELL_LINES:
        if lines := settings.get(section, {}).get(key):
            public[section] = settings[section] | {key: list(map(public_line, lines))}
    if settings.get("notify", {}).get("command"):  # A webhook's address is its password.
        public["notify"] = settings["notify"] | {"command": HIDDEN}
    if models := settings.get("models"):
        public["models"] = {name: public_settings(each) for name, each in models.items()}
    return public


def with_digests(name: str, value: Any) -> Any:
    """Replace each secret in a named value by its digest, by which a change of it is still noticed."""
    if isinstance(value, Mapping):
        return {key: with_digests(key, each) for key, each in value.items()}
    if is_secret(name, value):
        return f"{HIDDEN} {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:12]}"
    return value


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: HIDDEN if is_secret(key, each) else _masked(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    return without_likely_secrets(value) if isinstance(value, str) else value


@functools.lru_cache(4096)
def _is_a_secrets_name(name: str) -> bool:
    return name != "api_key_env" and bool(re.search(_SECRET, name, re.IGNORECASE))


def is_secret(name: str, value: Any) -> bool:
    """A special token such as <|im_end|> is none, and neither is the path of a key's file."""
    if not (isinstance(value, str) and _is_a_secrets_name(name)):
        return False
    return not (value.startswith(("<", "[")) or (value.startswith("/") and os.path.exists(value)))


def is_a_credential(name: str, value: str) -> bool:
    """Whether it is surely a key, whose replacement changes no result. LABEL_KEY=column_a is hidden, and is none."""
    looks_random = len(value) >= _SHORTEST_RANDOM_KEY and bool(re.search(r"\d", value))
    return is_secret(name, value) and (looks_random or bool(_CREDENTIAL.search(name)))


def _secrets_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from [each] if is_secret(name, each) else _secrets_in(each)
    elif isinstance(value, list):
        yield from (secret for each in value for secret in _secrets_in(each))
    elif isinstance(value, str):
        yield from (found.strip("'\"") for name, found in _ASSIGNMENT.findall(value) if is_secret(name, found))
