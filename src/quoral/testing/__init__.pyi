from .clock import VirtualClock
from .script import CallTool, Reply, ScriptedModel, ScriptedRequest, ScriptError

__all__ = ["CallTool", "Reply", "ScriptError", "ScriptedModel", "ScriptedRequest", "VirtualClock"]
