"""The functions that begin a path."""

from __future__ import annotations

from typing import Any, Never, TypeVar

from msgspec.structs import replace
from typing_extensions import TypeForm

from quoral.core.checks import check_name
from quoral.flow import segments as s
from quoral.flow.builders import BranchLike, GroupBuilder, checked_type, members_of
from quoral.flow.builders import Flow as Flow
from quoral.flow.builders import Path as Path
from quoral.flow.checks import check_type
from quoral.flow.steps import caller_location

T = TypeVar("T")

_EMPTY: Path[None, Never] = Path(s.Chain())

to = _EMPTY.to
parallel = _EMPTY.parallel
for_each = _EMPTY.for_each
switch = _EMPTY.switch
loop = _EMPTY.loop
finish = _EMPTY.finish


def start(type: TypeForm[T], /) -> Path[T, Never]:
    """Begin the path that a workflow takes for an input of `type`.

    Args:
        type: The type of the input.

    Raises:
        TypeError: `type` is not a type.
    """
    return Path(s.Chain(s.StartHead(caller_location(), checked_type("start", type))))


def case_of(type: TypeForm[Any], /) -> Path[s.CaseHead, Never]:
    """Begin the path that a switch takes for a value of `type`.

    Args:
        type: A variant of the value, a union of variants, or a `Literal` of some labels.

    Raises:
        TypeError: `type` is not a type.
    """
    return Path(s.Chain(s.CaseHead(caller_location(), checked_type("case_of", type))))


def route(name: str, /, *, when: str = "") -> Path[s.RouteHead, Never]:
    """Begin a path that a router can pick.

    Args:
        name: What the router returns to pick it.
        when: A description for a model router to read.

    Raises:
        TypeError: `when` is not text.
        ValueError: `name` is not a valid name.
    """
    check_name("route", name)
    return Path(s.Chain(s.RouteHead(caller_location(), str(name), _checked_description(when))))


def optional(branch: BranchLike, /, *, when: str = "") -> s.Listed:
    """A branch of a route's launch that runs only if the router asks for it.

    Args:
        branch: A step, a sub-path or `step.times(n)`.
        when: A description for a model router to read.

    Raises:
        TypeError: `branch` is none of those, or `when` is not text.
    """
    return replace(members_of("optional", (branch,))[0], when=_checked_description(when))


def group(*members: BranchLike) -> GroupBuilder:
    """Begin the path to take when the answers of all these branches count.

    Args:
        *members: Branches of the launch. One written n times needs n copies.

    Raises:
        TypeError: A member is no branch, or is optional.
        ValueError: There is no member.
    """
    listed = members_of("group", members)
    if any(member.when is not None for member in listed):
        raise TypeError("a group needs every one of its members, so list the branch itself, without optional(...)")
    return GroupBuilder(s.Chain(s.GroupHead(caller_location(), listed)))


def _checked_description(when: str) -> str:
    return check_type("when", when, str, "a description for a model router to read")
