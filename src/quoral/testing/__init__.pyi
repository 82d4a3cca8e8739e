from .clock import VirtualClock
from .exploring import Exploration, ScheduleError, explore, explore_sync
from .order import InOrder, OrderError, Turn
from .playback import ReplayError
from .replaying import replay, replay_sync
from .runner import StepRun, run_arbiter, run_arbiter_sync, run_step, run_step_sync
from .schedules import Schedule
from .script import CallTool, Reply, ScriptedModel, ScriptedRequest, ScriptError

__all__ = [
    "CallTool",
    "Exploration",
    "InOrder",
    "OrderError",
    "ReplayError",
    "Reply",
    "Schedule",
    "ScheduleError",
    "ScriptError",
    "ScriptedModel",
    "ScriptedRequest",
    "StepRun",
    "Turn",
    "VirtualClock",
    "explore",
    "explore_sync",
    "replay",
    "replay_sync",
    "run_arbiter",
    "run_arbiter_sync",
    "run_step",
    "run_step_sync",
]
