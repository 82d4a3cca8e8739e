"""What an agent may call: functions, workflows and Pydantic AI toolsets, as data."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import getdoc
from typing import Any, Literal, get_args

from msgspec import Struct

from quoral.core.runtime import Placement
from quoral.flow.checks import check_type
from quoral.flow.functions import local_names
from quoral.flow.steps import Action, ChildStep, Step, ThisWorkflow, undo_action

ANSWER_TOOL = "final_answer"
"""The tool through which a model without JSON-schema output gives a typed answer."""
MAX_TOOL_NAME_CHARS = 64
_UNFIT_FOR_TOOL_NAME = re.compile(r"[^A-Za-z0-9_-]")


class ToolError(Exception):
    """Raise it in a tool to show the model the message and let it go on. Any other error fails the step."""


@dataclass(frozen=True)
class ToolRequest:
    """The input of the pause that asks for approval of a tool call. Answer `True`, `False` or a `Denial`.

    Args:
        agent: The name of the agent that asks.
        tool: The name of the tool.
        arguments: What the model wants to call it with.
    """

    agent: str
    tool: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Denial:
    """A "no" to a tool call, with a reason that the model reads.

    Args:
        reason: What the model is told.
    """

    reason: str


class Tool(Struct, frozen=True, kw_only=True, eq=False):
    """Build one with `tool(...)`. A toolset has no name: it names its own tools."""

    kind: Literal["function", "workflow", "toolset"]
    target: Any
    name: str = ""
    description: str = ""
    needs_approval: bool | Callable[[ToolRequest], Any] = False
    placement: Placement = "same_instance"
    local_names: Mapping[str, Any] = {}
    """What a function's string annotations may mention, besides its module's names."""
    undo: Action[..., object] | None = None


def tool(
    target: Any,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool | Callable[[ToolRequest], Any] = False,
    placement: Placement = "same_instance",
    undo: Callable[..., object] | None = None,
) -> Tool:
    """A typed function, a workflow, `ThisWorkflow` or a Pydantic AI toolset, with options, for `Agent(tools=)`.

    Args:
        target: What the model may call.
        name: What the model calls it. By default, its own name.
        description: What the model is told of it. By default, a function's docstring.
        needs_approval: Whether each call waits for a person, or a function of the `ToolRequest` that says so.
        placement: For a workflow, `"any_instance"` lets any worker run it.
        undo: For a function, what takes a call's effect back if the agent's branch is not used, or the execution is
            cancelled. It may take the tool's arguments by name, and its result as `T | None`. An action brings its own.

    Raises:
        TypeError: `target` cannot be a tool, or `needs_approval` or `undo` is of another type.
        ValueError: The name is not one that providers take, or an option does not apply to `target`.
    """
    names = None
    if isinstance(target, Action):
        undo = target.undo if undo is None else undo
        target, name, names = target.function, name or _fit_name(target.name), target.local_names
    kind = _kind_of(target)
    check_type("needs_approval", needs_approval, (bool, Callable), "True, False or a function of a ToolRequest")
    if placement not in get_args(Placement) or (placement != "same_instance" and kind != "workflow"):
        raise ValueError(f'placement is "same_instance" or, for a workflow, "any_instance"; not {placement!r}')
    if undo is not None and kind != "function":
        raise ValueError(f"undo applies to a function; give it to the functions inside this {kind} instead")
    if kind == "toolset":
        if name or description:
            raise ValueError("a toolset names and describes its own tools; use its .prefixed() or .renamed()")
        return Tool(kind=kind, target=target, needs_approval=needs_approval)
    default_name, default_description = _default_name_and_description(target)
    name = default_name if name is None else name
    if not name or name != _fit_name(name) or name == ANSWER_TOOL:
        raise ValueError(
            f"a tool needs a name of 1 to {MAX_TOOL_NAME_CHARS} letters, digits, '_' and '-', other than "
            f"{ANSWER_TOOL!r}; {name!r} is not one. Name it with tool(..., name=)"
        )
    return Tool(
        kind=kind,
        target=target,
        name=name,
        description=default_description if description is None else description,
        needs_approval=needs_approval,
        placement=placement,
        local_names=names or (local_names(target) if kind == "function" else {}),
        undo=undo_action(undo),
    )


def _kind_of(target: object) -> Literal["function", "workflow", "toolset"]:
    if isinstance(target, ChildStep):
        return "workflow"
    if hasattr(target, "get_tools") and hasattr(target, "call_tool"):
        return "toolset"
    if isinstance(target, Step):
        raise TypeError(f"{target!r} cannot be a tool by itself; put it in a Workflow, and pass that")
    if not callable(target):
        raise TypeError(f"a tool is a function, a workflow or a Pydantic AI toolset, not {target!r}")
    return "function"


def _default_name_and_description(target: Any) -> tuple[str, str]:
    """The name and the description that a model is given by default."""
    if target is ThisWorkflow:
        return "delegate", "Hand a smaller part of the task to another run of this workflow, and get its result."
    if isinstance(target, ChildStep):
        return _fit_name(target.name), f"Run the workflow {target.name} and get its result."
    function = target.func if isinstance(target, partial) else target
    return getattr(function, "__name__", ""), getdoc(function) or ""


def _fit_name(name: str) -> str:
    return _UNFIT_FOR_TOOL_NAME.sub("_", name)[:MAX_TOOL_NAME_CHARS]
