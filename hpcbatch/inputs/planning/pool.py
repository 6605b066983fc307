"""Spreads planning over processes."""

import collections
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from hpcbatch.errors import HpcbatchError

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_TO_LINGER = 20  # for a worker whose parent was killed
_function: Callable[[Any], Any]


def in_order(function: Callable[[Item], Result], items: Sequence[Item], workers: int) -> Iterator[Result]:
    """Like `map`. Few results wait at any time, and `function` is sent to each process once."""
    if workers < 2 or multiprocessing.current_process().daemon:  # which may not have children
        yield from map(function, items)
        return
    # Unlike multiprocessing, loky does not import the user's script again in each worker.
    import loky

    pool = loky.ProcessPoolExecutor(workers, timeout=_SECONDS_TO_LINGER, initializer=_receive, initargs=(function,))
    running: collections.deque[loky.Future] = collections.deque()
    try:
        for item in items:
            running.append(pool.submit(_call, item))
            if len(running) > workers + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except loky.BrokenProcessPool:
        raise HpcbatchError(
            "A process that planned the input was killed, probably by a limit on memory or CPU time. "
            "On a login node, set plan_in_job: true. In a job, raise slurm.mem."
        ) from None
    finally:
        pool.shutdown(kill_workers=bool(running))


def _receive(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function


def _call(item: Any) -> Any:
    return _function(item)
