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
    state: type | None = None
    """The class of its workflow's state."""


def undo_key(workflow: str, step: str) -> str:
    """Its key in `Plan.undos`."""
    return f"{workflow}/{step}"


def tool_undo_name(agent: str, tool: str) -> str:
    """What stands for a tool where an action's name would."""
    return f"{agent}/{tool}"
