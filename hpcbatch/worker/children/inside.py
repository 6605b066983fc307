"""What every child does in its own process: it takes its arguments, outlives Slurm's signals, and loads the code."""

import faulthandler
import os
import signal
import socket
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from hpcbatch.host.process_tree import SLURM_SIGNALS
from hpcbatch.host.user_code import HOOK_MODULE, CodeCopy, import_from
from hpcbatch.store import files
from hpcbatch.worker.children.channel import DUMP_SIGNAL

signalled: list[int] = []  # Slurm's signals so far


class Arguments(NamedTuple):
    connection: socket.socket
    marker: int  # a file for the number of the work at hand, which the parent reads after a crash
    memory: int  # a file that both map, for what would take long through the channel
    source: str
    home: str
    function: str
    modules: str


def enter() -> Arguments:
    connection, marker, dump, memory = descriptors = list(map(int, sys.argv[1:5]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    faulthandler.enable(dump)
    faulthandler.register(DUMP_SIGNAL, dump, chain=True)
    _outlive_signals()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return Arguments(socket.socket(fileno=connection), marker, memory, *sys.argv[5:])


def load(given: Arguments) -> Callable[..., Any]:
    """Run the copy of the user's file with the original's path, so that it finds the files beside that."""
    if given.modules:
        import_from(CodeCopy(Path(given.modules)))
    module = sys.modules[HOOK_MODULE] = types.ModuleType(HOOK_MODULE)
    module.__file__ = given.home
    sys.path[:0] = [os.path.dirname(given.home), os.getcwd()]
    exec(compile(files.retrying(Path(given.source).read_bytes)(), given.source, "exec"), module.__dict__)
    function: Callable[..., Any] = getattr(module, given.function)
    return function


def _outlive_signals() -> None:
    """Keep working through Slurm's signals. The user's own children get them as usual."""

    def set_handlers(handler: Any) -> None:
        for number in SLURM_SIGNALS:
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SLURM_SIGNALS)

    set_handlers(lambda number, _: signalled.append(number))
    # Blocked during a fork, so that a signal which comes at once finds the default handler.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, SLURM_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, SLURM_SIGNALS),
        after_in_child=lambda: set_handlers(signal.SIG_DFL),
    )
