"""Identifies a program's steps, and runs them in threads."""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import json
import math
import operator
import pickle
import sys
import threading
import traceback
import types
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from hpcbatch.errors import describe
from hpcbatch.host.user_code import own_modules
from hpcbatch.spec.plan import checksum
from hpcbatch.worker.children import inside
from hpcbatch.worker.programs.protocol import ProgramSetup
from hpcbatch.worker.programs.watchdog import line_among


class StepIdentities:
    """These hashes are stored in run folders, so changing them needs a migration."""

    def __init__(self, program: Callable[..., Any], has_old_rules: bool) -> None:
        self._program, self._has_old_rules = program, has_old_rules
        self._variables: list[Mapping[str, Any]] = []
        self._modules_seen = 0

    def hash(self, identity: object) -> str:
        """Hash a function and its arguments. What a lambda or a method holds counts too, as it decides the result."""
        try:
            return checksum(json.dumps(self._spelled(identity)).encode())
        except Exception as error:  # Pickling can raise anything.
            raise TypeError(
                f"a step is identified by its function and arguments, and these cannot be pickled ({describe(error)}). "
                "Keep clients and locks in module-level variables"
            ) from None

    def _spelled(self, value: Any) -> Any:
        """Return JSON values, with the type of all that is not a scalar."""
        if (kind := type(value)) in (str, int, float, bool, types.NoneType):
            return value
        if kind in (set, frozenset):
            return [kind.__name__, *sorted(json.dumps(self._spelled(item)) for item in value)]
        if kind in (list, tuple, dict):
            return [kind.__name__, *map(self._spelled, value.items() if kind is dict else value)]
        return [kind.__qualname__, self._spelled(self._parts(value))]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if inspect.isroutine(value) and (owner := self._variable_of(getattr(value, "__self__", None))):
            return owner, value.__name__
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.ModuleType):
            return value.__name__
        if not isinstance(value, types.FunctionType):
            has_state = callable(value) or type(value).__module__.startswith(("random", "numpy.random"))
            return (has_state and self._variable_of(value)) or checksum(pickle.dumps(value, 5))
        name = value.__module__, value.__qualname__
        with contextlib.suppress(KeyError, AttributeError):
            if operator.attrgetter(name[1])(sys.modules[name[0]]) is value:  # It is the same for all rows.
                return name
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        places = list(value.__code__.co_positions())  # They tell two lambdas apart.
        return name, places, value.__defaults__, value.__kwdefaults__, captured

    def _variable_of(self, value: Any) -> tuple[str, str] | None:
        """Return the module-level variable that holds this object, if any.

        All rows share it, and its state differs in each replay, as that of the generator behind `random.choice` does.
        """
        if self._has_old_rules or type(value).__module__ == "builtins":
            return None
        if self._modules_seen != len(sys.modules):
            own = [getattr(self._program, "__globals__", {}), *own_modules()]
            self._variables, self._modules_seen = own, len(sys.modules)
        for variables in (getattr(sys.modules.get(type(value).__module__), "__dict__", {}), *self._variables):
            for name, each in list(variables.items()):
                if each is value:
                    return variables.get("__name__", ""), name
        return None


class Steps:
    def __init__(self, setup: ProgramSetup) -> None:
        job = setup.job
        self._setup, self._room = setup, asyncio.Semaphore(math.ceil(job.max_steps_in_flight / (job.program_cpus or 1)))

    async def run(self, work: Callable[[], str]) -> str:
        result: Future[str] = Future()
        seconds = self._setup.job.timeouts.step
        async with self._room:
            thread = threading.Thread(target=_work, args=(work, result), name="step", daemon=True)
            result.set_running_or_notify_cancel()
            thread.start()
            waiting = asyncio.wrap_future(result)
            try:
                await asyncio.wait([waiting], timeout=seconds)
            except asyncio.CancelledError:  # Nobody waits for it any more, but it must still end.
                asyncio.get_running_loop().call_later(seconds, _interrupt, thread)
                raise
            finally:
                waiting.cancel()
            if not waiting.cancelled():
                return waiting.result()
        frame = sys._current_frames().get(thread.ident or 0)
        frames = [(each.filename, each.lineno or 0) for each in traceback.extract_stack(frame)]
        _interrupt(thread)
        raise TimeoutError(f"a step took more than {seconds:g} s (timeouts.step){line_among(frames, self._setup)}")


def _work(work: Callable[[], str], result: Future[str]) -> None:
    """Slurm's signal may have ended the step's children, and a grader would take that for a wrong answer."""
    try:
        signals = len(inside.signalled)
        text = work()
        result.set_result(text if signals == len(inside.signalled) else work())
    except BaseException as error:
        is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
        result.set_exception(
            error if is_ordinary else RuntimeError(describe(error)).with_traceback(error.__traceback__)
        )


def _interrupt(thread: threading.Thread) -> None:
    """End a loop in Python code. A thread that waits in a system call stays, and costs nothing."""
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
