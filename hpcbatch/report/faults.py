"""Finds the root cause of a failure in an attempt's heartbeats and logs."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from hpcbatch.errors import quoted
from hpcbatch.host import logs
from hpcbatch.report.history import Snapshot, latest_of_each_launch
from hpcbatch.report.rules import RULES, Rule
from hpcbatch.report.status import Diagnosis

_MOST_EVIDENCE, _MOST_DEATHS = 12, 6

_LOG_BYTES = 1 << 19  # Each worker of a replica adds a traceback after the first one's.
_EVIDENCE_CHARACTERS = 500
_SLURM_NAMES_A_NODE = re.compile(r"srun: error: ([\w.-]+): task")
_OTHER_LOG = re.compile(r"\(see (/.+\.log)\)|Log: (/.+)")


@dataclass(frozen=True)
class _Evidence:
    said: str
    node: str | None
    log: Path | None
    is_a_death: bool = False
    was_survived: bool = False
    offset: int = 0  # where the attempt's part of the log begins

    def describe(self, cause: str) -> str:
        return f"{cause} The run went on." if self.was_survived else cause


def relevant_attempts(shown: list[Snapshot], snapshots: list[Snapshot]) -> list[Snapshot]:
    """Add the attempts that were lost just before the shown ones, and the jobs that failed beside them."""
    found = list(shown)
    for each in shown:
        before = [old for old in snapshots if old.launch.origin == each.launch.origin and old.number < each.number]
        found += [old for old in before[-1:] if old.stop is None or old.stop.reason == "node_lost"]
    if queued := [datetime.fromisoformat(each.launch.record.time) for each in shown if each.launch.record.alongside]:
        failed = (each for each in latest_of_each_launch(snapshots) if each.stop and each.stop.reason == "failed")
        found += [each for each in failed if each.began_at + each.seconds >= min(queued).timestamp()]
    return list(dict.fromkeys(found))


def first_fault(snapshots: list[Snapshot], live: list[Snapshot], has_rows: bool) -> Diagnosis | None:
    evidence = [(each, item) for each in snapshots for item in (*_incidents(each), *_endings(each, each in live))]
    # Fatal faults come before those that the run survived.
    evidence = sorted(evidence, key=lambda entry: entry[1].was_survived)[:_MOST_EVIDENCE]
    fallback = None
    for snapshot, item in evidence:
        for rule, match, log in _matches(item, snapshot.launch.job.engine.name):
            found = _diagnose(snapshot, item, rule, match, log, has_rows)
            if not rule.follows_others:
                return found
            fallback = fallback or found
    first = next((item for _, item in evidence if item.is_a_death), None)
    if fallback or first is None:
        return fallback
    count = sum(beat.incident_count for snapshot in snapshots for beat in snapshot.beats.values())
    return Diagnosis(
        kind="crash",
        cause=first.describe("A process died." if count == 1 else f"Processes died {count:,} times."),
        evidence=first.said,
        node=first.node,
        log=str(first.log) if first.log else None,
        fix="The log has the details.",
    )


def is_known(diagnosis: Diagnosis) -> bool:
    return any(rule.kind == diagnosis.kind for rule in RULES)


def _incidents(snapshot: Snapshot) -> list[_Evidence]:
    """The ranks started together, so their own seconds tell which came first."""
    found = [(each.seconds, rank, each) for rank, beat in snapshot.beats.items() for each in beat.incidents]
    evidence = []
    is_fatal = snapshot.stop is not None and snapshot.stop.reason == "node_lost"
    is_fatal |= any(beat.failure for beat in snapshot.beats.values())
    for _, rank, each in sorted(found, key=lambda entry: entry[:2])[:_MOST_DEATHS]:
        log = snapshot.logs / each.log
        evidence.append(
            _Evidence(each.cause, snapshot.start.hosts[rank], log, is_a_death=True, was_survived=not is_fatal)
        )
    return evidence


def _endings(snapshot: Snapshot, is_live: bool) -> Iterator[_Evidence]:
    stop = snapshot.stop
    if stop and stop.reason == "storage":
        yield _Evidence(stop.message, None, None)
    failures = [(rank, beat.failure) for rank, beat in snapshot.beats.items() if beat.failure]
    yield from (_Evidence(failure, snapshot.start.hosts[rank], None) for rank, failure in failures[:1])
    # Only Slurm can tell of what killed a node's task itself.
    has_lost_a_task = stop.reason in ("node_lost", "failed") if stop else not is_live
    if has_lost_a_task or any(beat.unheard for beat in snapshot.beats.values()):
        yield _Evidence("", None, snapshot.launch.batch_log(), offset=snapshot.start.log_offset)
        yield from (_Evidence("", None, log) for log in snapshot.logs.glob("*-task.log"))


def _matches(item: _Evidence, engine: str) -> Iterator[tuple[Rule, re.Match[str], Path | None]]:
    """Yield the matches in log order. A replica across nodes may name another node's log."""
    named = [Path(found[1] or found[2]) for found in _OTHER_LOG.finditer(item.said)]
    for log in (*named, *filter(None, [item.log])):
        yield from ((rule, match, log) for rule, match in _matches_in_log(log, _size(log) - item.offset, engine))
    yield from ((rule, match, item.log) for rule, match in _matches_in(item.said, engine))


def _size(log: Path) -> int:
    try:
        return log.stat().st_size
    except OSError:
        return 0


@functools.lru_cache(2 * _MOST_EVIDENCE)
def _matches_in_log(log: Path, size: int, engine: str) -> list[tuple[Rule, re.Match[str]]]:
    """Search the last `size` bytes. The size also invalidates the cache when the log has grown."""
    return _matches_in(logs.tail(log, max(0, min(size, _LOG_BYTES))), engine)


def _matches_in(text: str, engine: str) -> list[tuple[Rule, re.Match[str]]]:
    lines, found = list(dict.fromkeys(text.splitlines())), []
    for rule in (rule for rule in RULES if rule.engine in (None, engine)):
        matches = enumerate(map(re.compile(rule.pattern).search, lines))
        if first := next(((at, match) for at, match in matches if match and not logs.is_harmless(match)), None):
            found.append((first[0], rule, first[1]))
    return [(rule, match) for _, rule, match in sorted(found, key=lambda entry: entry[0])]


def _diagnose(
    snapshot: Snapshot, item: _Evidence, rule: Rule, match: re.Match[str], log: Path | None, has_rows: bool
) -> Diagnosis:
    line = logs.error_in(match.string) or match.string
    if match[0] not in line[:_EVIDENCE_CHARACTERS]:
        line = match.string[max(0, match.end() - _EVIDENCE_CHARACTERS) :]
    named = _SLURM_NAMES_A_NODE.search(match.string)
    node = named[1] if named else (log and log != item.log and logs.host_of(log)) or item.node
    settings = "" if has_rows else rule.settings.format(**match.groupdict())
    return Diagnosis(
        kind=rule.kind,
        cause=item.describe(rule.cause),
        evidence=line.strip()[:_EVIDENCE_CHARACTERS],
        node=node,
        log=str(log) if log else None,
        fix=rule.fix,
        command=f"hpcbatch resume {quoted(snapshot.launch.folder.path)} {settings}" if settings else None,
    )
