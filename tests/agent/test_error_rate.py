"""When a run fails for its error rows."""

import types

import pytest
from support import questions

from hpcbatch.agent.error_rate import ErrorRate
from hpcbatch.spec.results import Problem
from hpcbatch.store.heartbeats import Counters

ROWS, SHARD = 20_000, 50


def rows_until_it_fails(is_bad, ranks=1, pending=range(ROWS // SHARD), failed_before=0):
    plan = types.SimpleNamespace(rows=ROWS, whole=None, shards=[types.SimpleNamespace(rows=SHARD)] * (ROWS // SHARD))
    check, counters = ErrorRate(types.SimpleNamespace(plan=plan, path="out"), list(pending), 0.1), Counters()
    shares = [check.samples_first(list(pending[rank::ranks]), rank) for rank in range(ranks)]
    assert sorted(shard for share in shares for shard in share) == list(pending)
    for shard in (shard for turn in zip(*shares, strict=True) for shard in turn):
        for row in range(shard * SHARD, (shard + 1) * SHARD):
            counters.count_start(check.section_of(shard))
            if is_bad(row):
                counters.count_failure(Problem("refused", "why"), check.section_of(shard))
        if check.check(Counters() + counters, failed_before + counters.failed):
            return counters.started
    return None


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    "is_bad",
    [lambda row: row < 300, lambda row: row < 1999, lambda row: row % 2500 < 200, lambda row: row % 11 == 0],
    ids=["first", "nearly-a-tenth-first", "first-in-each-file", "scattered"],
)
def test_a_run_within_the_limit_never_fails(is_bad, ranks):
    assert rows_until_it_fails(is_bad, ranks) is None


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_job_that_is_wrong_as_a_whole_fails_early(ranks):
    assert rows_until_it_fails(lambda row: True, ranks) <= 400
    assert rows_until_it_fails(lambda row: row % 5 == 0, ranks) <= 800


def test_bad_rows_that_lie_together_fail_the_run_once_they_pass_the_limit():
    assert 2000 < rows_until_it_fails(lambda row: row < 3000) < 2500


def test_a_resume_is_judged_as_part_of_the_whole_run():
    assert rows_until_it_fails(lambda row: True, pending=range(380, 400)) is None
    assert rows_until_it_fails(lambda row: True, pending=range(380, 400), failed_before=1500) == 550


@pytest.mark.ray
@pytest.mark.slow
def test_300_bad_rows_that_come_first_do_not_fail_a_run_of_20000(project):
    project.write([{"id": n} for n in range(300)] + questions(19_700))
    assert "300 failed" in project.cli("run")
