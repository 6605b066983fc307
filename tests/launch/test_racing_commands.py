"""Two commands on one run at the same moment. The second acts at each file operation of the first in turn."""

import itertools
import shutil

import pytest
from faults import before_each_operation
from support import ECHO, questions

from hpcbatch import HpcbatchError
from hpcbatch.launch.opening import opened
from hpcbatch.launch.resolving import resolve
from hpcbatch.launch.retry import begin_retry
from hpcbatch.spec.mode import Mode
from hpcbatch.store.epochs import Retry


def races(project, prepare, stride):
    """Yield the outcomes of the two commands that `prepare` makes: what each returned, or its error."""
    shutil.copytree(project.out, saved := project.path / "saved")

    def outcome(command):
        try:
            return command()
        except HpcbatchError as error:
            return str(error)

    for moment in itertools.count(0, stride):
        for folder in project.path.glob("out*"):
            shutil.rmtree(folder)
        shutil.copytree(saved, project.out)
        first, second, steps, found = prepare(), prepare(), itertools.count(), []

        def interrupt(*_, second=second, steps=steps, moment=moment, found=found):
            if next(steps) == moment:
                found.append(outcome(second))

        with before_each_operation(interrupt):
            found.append(outcome(first))
        if len(found) == 1:
            assert moment > 10
            return
        yield found


@pytest.mark.lengthy
def test_of_two_retries_one_redoes_the_rows_and_the_other_says_so(project):
    project.results(rows=questions(6, REFUSE=[1, 4]), engine=ECHO, shard_rows=3)
    retry, lost = Retry(failed=True, truncated=False, max_tokens=None), 0
    for outcomes in races(project, lambda: lambda: begin_retry(project.folder, project.job, retry), stride=1):
        assert True in outcomes and all(each is True or "Another command" in each for each in outcomes), outcomes
        assert [path.name for path in project.out.glob("epochs/*")] == ["1.json"]
        assert sorted(path.name for path in project.out.glob("retry/*")) == ["00000.jsonl", "00001.jsonl"]
        lost += outcomes != [True, True]
    assert lost


@pytest.mark.lengthy
def test_of_two_restarts_one_makes_the_new_run_and_the_other_says_so(project):
    old = project.results(rows=questions(3))

    def prepare():
        opening = resolve(project.job, Mode(restart=True), has_gpus=False)

        def restart():
            with opened(opening) as run:
                return bool(run.add_launch("here", 0))

        return restart

    for outcomes in races(project, prepare, stride=2):
        [said] = [each for each in outcomes if each is not True]
        assert "Another command has just" in said
        assert sorted(path.name for path in project.path.glob("out*")) == ["out", "out.old-1"]
        assert project.exported(project.path / "out.old-1") == old
        assert len(list(project.out.glob("launches/*"))) == 1
