"""Finds the first real cause among all that an attempt's nodes and logs say."""

import functools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hpcbatch.cluster import logs
from hpcbatch.report.history import Snapshot
from hpcbatch.report.rules import RULES, Rule
from hpcbatch.report.status import Diagnosis

_MOST_CLUES = 8
_LOG_BYTES = 1 << 19  # Each worker of a replica adds a traceback after the first one's.
_EVIDENCE_CHARACTERS = 500
_SLURM_NAMES_A_NODE = re.compile(r"srun: error: ([\w.-]+): task")
_OTHER_LOG = re.compile(r"\(see (/.+\.log)\)|Log: (/.+)")


@dataclass(frozen=True)
class _Clue:
    said: str
    node: str | None
    log: Path | None
    is_a_death: bool = False


def first_fault(snapshots: list[Snapshot], has_ended_badly: bool) -> Diagnosis | None:
    """Of attempts that run side by side, or of the last."""
    clues = [(snapshot, clue) for snapshot in snapshots for clue in _incidents(snapshot)][:_MOST_CLUES]
    if has_ended_badly:
        clues += [(snapshot, clue) for snapshot in snapshots for clue in _endings(snapshot)]
    fallback = None
    for snapshot, clue in clues:
        for rule, match, log in _matches(clue, snapshot.launch.job.engine.name):
            if not rule.follows_others:
                return _diagnose(snapshot, clue, rule, match, log)
            fallback = fallback or _diagnose(snapshot, clue, rule, match, log)
    first = next((clue for _, clue in clues if clue.is_a_death), None)
    if fallback or first is None:
        return fallback
    count = sum(beat.incident_count for snapshot in snapshots for beat in snapshot.beats.values())
    return Diagnosis(
        kind="crash",
        cause="A process died." if count == 1 else f"Processes died {count:,} times.",
        evidence=first.said,
        node=first.node,
        log=str(first.log) if first.log else None,
        fix="The log has the details." if has_ended_badly else "The run went on. If it happens often, read the log.",
    )


def is_known(diagnosis: Diagnosis) -> bool:
    """A rule has recognised it."""
    return any(rule.kind == diagnosis.kind for rule in RULES)


def _incidents(snapshot: Snapshot) -> list[_Clue]:
    """The ranks started together, so their own seconds tell which came first."""
    found = [(each.seconds, rank, each) for rank, beat in snapshot.beats.items() for each in beat.incidents]
    return [
        _Clue(each.cause, snapshot.start.hosts[rank], snapshot.logs / each.log if each.log else None, True)
        for _, rank, each in sorted(found, key=lambda entry: entry[:2])
    ]


def _endings(snapshot: Snapshot) -> Iterator[_Clue]:
    failures = [(rank, beat.failure) for rank, beat in snapshot.beats.items() if beat.failure]
    yield from (_Clue(failure, snapshot.start.hosts[rank], None) for rank, failure in failures[:_MOST_CLUES])
    stop = snapshot.stop
    if stop and stop.reason == "storage":
        yield _Clue(stop.message, None, None)
    # Only Slurm can tell of what killed the node's task itself.
    if stop is None or stop.reason in ("node_lost", "failed"):
        for log in (*snapshot.launch.path.glob("*_0_log.out"), *snapshot.logs.glob("*-task.log")):
            yield _Clue("", None, log)


def _matches(clue: _Clue, engine: str) -> Iterator[tuple[Rule, re.Match[str], Path | None]]:
    """In the order in which they were written. A replica across nodes may name another node's log."""
    named = [Path(found[1] or found[2]) for found in _OTHER_LOG.finditer(clue.said)]
    for log in (*named, *filter(None, [clue.log])):
        yield from ((rule, match, log) for rule, match in _matches_in_log(log, _size(log), engine))
    yield from ((rule, match, clue.log) for rule, match in _matches_in(clue.said, engine))


def _size(log: Path) -> int:
    try:
        return log.stat().st_size
    except OSError:
        return 0


@functools.lru_cache(2 * _MOST_CLUES)
def _matches_in_log(log: Path, size: int, engine: str) -> list[tuple[Rule, re.Match[str]]]:
    """`size` tells the cache when the log has grown."""
    return _matches_in(logs.tail(log, _LOG_BYTES), engine)


def _matches_in(text: str, engine: str) -> list[tuple[Rule, re.Match[str]]]:
    """Each rule's first line that is more than a warning."""
    lines, found = list(dict.fromkeys(text.splitlines())), []
    for rule in (rule for rule in RULES if rule.engine in (None, engine)):
        matches = enumerate(map(re.compile(rule.pattern).search, lines))
        if first := next(((at, match) for at, match in matches if match and not logs.is_harmless(match)), None):
            found.append((first[0], rule, first[1]))
    return [(rule, match) for _, rule, match in sorted(found, key=lambda entry: entry[0])]


def _diagnose(snapshot: Snapshot, clue: _Clue, rule: Rule, match: re.Match[str], log: Path | None) -> Diagnosis:
    line = logs.error_in(match.string) or match.string
    if match[0] not in line[:_EVIDENCE_CHARACTERS]:
        line = match.string[max(0, match.end() - _EVIDENCE_CHARACTERS) :]
    named = _SLURM_NAMES_A_NODE.search(match.string)
    node = named[1] if named else (log and log != clue.log and logs.host_of(log)) or clue.node
    settings = rule.settings.format(**match.groupdict())
    return Diagnosis(
        kind=rule.kind,
        cause=rule.cause,
        evidence=line.strip()[:_EVIDENCE_CHARACTERS],
        node=node,
        log=str(log) if log else None,
        fix=rule.fix,
        command=f"hpcbatch resume {shlex.quote(str(snapshot.launch.folder.path))} {settings}" if settings else None,
    )
