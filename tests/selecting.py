"""A pytest plugin: which tests run, and on which of the two workers."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked slow")
    parser.addoption("--go-on", action="store_true", help="leave out the tests that the last --full has passed")


def _passed_file(config):
    return config.cache.mkdir("full") / "passed"


def pytest_configure(config):
    if config.getoption("--go-on") and not config.getoption("--full"):
        raise pytest.UsageError("--go-on needs --full")
    if config.getoption("--full") and not hasattr(config, "workerinput"):
        with _passed_file(config).open("a" if config.getoption("--go-on") else "w"):
            config.pluginmanager.register(PassRecorder(_passed_file(config)))


class PassRecorder:
    """Writes each pass down at once, so that a killed run loses none."""

    def __init__(self, path):
        self.path, self.outcomes = path, {}

    def pytest_runtest_logreport(self, report):
        self.outcomes.setdefault(report.nodeid, set()).add(report.outcome)
        if report.when == "teardown" and self.outcomes[report.nodeid] == {"passed"}:
            with self.path.open("a") as file:
                print(report.nodeid, file=file)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    passed = set(_passed_file(config).read_text().splitlines()) if config.getoption("--go-on") else set()
    wanted, others = [], []
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group := _group(item)))
        has_passed = item.nodeid in passed or f"{item.nodeid}@{group}" in passed
        is_too_slow = item.get_closest_marker("slow") and not config.getoption("--full")
        lacks_a_gpu = item.get_closest_marker("gpu") and not os.environ.get("TEST_GPU")
        (others if has_passed or is_too_slow or lacks_a_gpu else wanted).append(item)
    config.hook.pytest_deselected(items=others)
    # The long groups start first, so that the two workers end together.
    long = {_group(item) for item in wanted if any(map(item.get_closest_marker, ("ray", "model", "slow")))}
    items[:] = sorted(wanted, key=lambda item: (_group(item) != "cluster", _group(item) not in long))


def _group(item):
    """A group runs on one worker, so its tests share a cluster or an engine. The slow ones are too many for one."""
    return "cluster" if item.get_closest_marker("cluster") and not item.get_closest_marker("slow") else item.path.stem
