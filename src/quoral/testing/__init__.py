"""Helpers for testing workflows without a model or real time."""

from quoral.testing.clock import VirtualClock
from quoral.testing.script import CallTool, Reply, ScriptedModel, ScriptedRequest, ScriptError

__all__ = ["CallTool", "Reply", "ScriptError", "ScriptedModel", "ScriptedRequest", "VirtualClock"]
