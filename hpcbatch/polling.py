"""Waits for a condition that nothing announces, such as a file from another node."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(check: Callable[[], T], seconds: float, pause: float = 0.1) -> T:
    """Call `check` until its result is true or the time is up. Return the last result."""
    deadline = time.monotonic() + seconds
    while not (result := check()) and time.monotonic() < deadline:
        time.sleep(pause)
    return result
