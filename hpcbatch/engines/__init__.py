"""Engines. To bring your own, subclass `Engine` and name it in the job as `package.module:Class`."""

from hpcbatch.engines.base import Completion, Engine, EngineConfig, EngineUnavailableError, Request, RowError

__all__ = ["Completion", "Engine", "EngineConfig", "EngineUnavailableError", "Request", "RowError"]
