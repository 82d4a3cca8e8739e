"""Names the tools that may need approval, so that code which lacks an approval cannot skip it.

An execution stores these names when it starts. A server lists its tools only at run time, so those go by `PREFIX*`.
Pydantic AI's toolsets are told by their public attributes, since importing it is slow.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from quoral.flow.agents import Agent, PydanticAgent

_ANY = "*"


def guards_of(workflow: str, step: object) -> Iterator[str]:
    """`WORKFLOW/AGENT/TOOL` for each tool of `step` that may need approval."""
    if isinstance(step, Agent | PydanticAgent):
        seen = Counter[str]()
        for tool in _guarded_tools(step):
            seen[tool] += 1
            yield _prefix(workflow, step.name) + tool + (str(seen[tool]) if tool.endswith(_ANY) else "")


def has_lost_guard(began_with: Sequence[str], now: Collection[str], workflow: str, agent: str, tool: str) -> bool:
    """Whether one of the guards that an execution `began_with` covers `tool`, and the code that runs `now` lacks it."""
    prefix = _prefix(workflow, agent)
    lost = (guard.removeprefix(prefix) for guard in began_with if guard.startswith(prefix) and guard not in now)
    return any(tool.startswith(name.partition(_ANY)[0]) if _ANY in name else tool == name for name in lost)


def _prefix(workflow: str, agent: str) -> str:
    return f"{workflow}/{agent}/"


def _guarded_tools(step: Agent | PydanticAgent) -> Iterator[str]:
    if isinstance(step, PydanticAgent):
        for toolset in step.agent.toolsets:
            yield from _guarded_in(toolset, is_guarded=False)
        return
    for tool in step.tools:
        if tool.kind == "toolset":
            yield from _guarded_in(tool.target, is_guarded=bool(tool.needs_approval))
        elif tool.needs_approval:
            yield tool.name


def _guarded_in(toolset: Any, *, is_guarded: bool) -> Iterator[str]:
    """`is_guarded` says that something around `toolset` may ask about any of its tools."""
    if hasattr(toolset, "wrapped"):
        prefix = f"{toolset.prefix}_" if hasattr(toolset, "prefix") else ""
        renamed = {old: new for new, old in getattr(toolset, "name_map", {}).items()}
        for name in _guarded_in(toolset.wrapped, is_guarded=is_guarded or hasattr(toolset, "approval_required_func")):
            yield prefix + renamed.get(name, name)
            if name.endswith(_ANY):
                yield from (prefix + new for old, new in renamed.items() if old.startswith(name[:-1]))
    elif hasattr(toolset, "toolsets"):
        for member in toolset.toolsets:
            yield from _guarded_in(member, is_guarded=is_guarded)
    elif isinstance(tools := getattr(toolset, "tools", None), dict):
        yield from (name for name, tool in tools.items() if is_guarded or getattr(tool, "requires_approval", False))
    elif is_guarded:
        yield _ANY
