"""Stands in for RayRuntime where a Processor has a driver running already."""

import contextlib
import os
from typing import Any

import msgspec

from hpcbatch.agent.context import Node
from hpcbatch.agent.protocol import DRIVER_VARIABLE
from hpcbatch.agent.ray_runtime import NodeFailedError
from hpcbatch.host import rpc


class ResidentRuntime:
    head, is_head = None, False  # There is no other node.

    def __init__(self, node: Node, agent: rpc.Address) -> None:
        self._setup = node.setup(agent)
        self._driver: Any = None

    def advance(self) -> None:
        try:
            if self._driver is None:
                self._driver = rpc.connect(msgspec.json.decode(os.environ[DRIVER_VARIABLE], type=rpc.Address))
                self._driver.begin(self._setup)
            if failure := self._driver.failure():
                raise NodeFailedError(failure)
        except rpc.GONE:
            raise NodeFailedError("the process that feeds the engines died") from None

    def stop(self) -> None:
        with contextlib.suppress(*rpc.GONE):
            if self._driver:
                self._driver.end()

    give_up = stop

    def check_head(self) -> None:
        pass

    def save_logs(self) -> None:
        """The driver saves them in `end`."""
