"""A checked undo, in the form that the engine runs."""

from typing import Literal

from msgspec import Struct

from quoral.core.encoding.codec import Codec
from quoral.flow.steps import Action


class UndoParam(Struct, frozen=True):
    name: str
    source: Literal["argument", "output", "context"]
    codec: Codec | None = None
    """Of an argument, which is stored before the step runs."""
    tool_argument: str = ""
    """For a tool's undo: the tool's parameter that gives the argument."""
    is_positional: bool = False
    """Whether it cannot be passed by name."""


class PlannedUndo(Struct, frozen=True):
    action: Action[..., object]
    params: tuple[UndoParam, ...]
    output: Codec | None
    """Of the step's output, if the undo takes it."""


def tool_undo_name(agent: str, tool: str) -> str:
    """What `Plan.undos` calls the undo of a tool. That of an action has the action's name."""
    return f"{agent}/{tool}"
