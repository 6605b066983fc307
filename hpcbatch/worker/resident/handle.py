"""Starts a resident driver, and ends it with all its processes."""

import contextlib
import os
import sys
import time
from typing import Any

import msgspec

from hpcbatch.agent.protocol import DRIVER_VARIABLE
from hpcbatch.errors import RunFailedError
from hpcbatch.host import logs, machine, rpc
from hpcbatch.host.process_tree import ProcessTree

_SECONDS_BETWEEN_CHECKS = 0.05


class Resident:
    def __init__(self, wanted_scratch: str | None) -> None:
        self._address, self._exit = rpc.new_address(), contextlib.ExitStack()
        self.scratch = self._exit.enter_context(machine.scratch_folder(wanted_scratch))
        self.variables = {DRIVER_VARIABLE: msgspec.json.encode(self._address).decode()}
        """With these, an agent uses this driver in place of Ray."""
        self.has_loaded = False
        command = [sys.executable, "-P", "-m", "hpcbatch.worker.resident.driver"]
        env = os.environ | self.variables | {"TMPDIR": str(self.scratch)}
        self._process = ProcessTree(command, env, self.scratch / "driver.log", self.scratch)
        self._exit.callback(self._process.stop)

    def connect(self) -> Any:
        """Wait for the driver, and return a proxy of it."""
        while self._process.is_running():
            with contextlib.suppress(*rpc.GONE):
                return rpc.connect(self._address)
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        raise RunFailedError(f"The process that feeds the engines died: {logs.last_error(self._process.log)}")

    def close(self) -> None:
        self._exit.close()
