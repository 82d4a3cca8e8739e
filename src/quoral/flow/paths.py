"""The functions that begin a path."""

from __future__ import annotations

from typing import Any, Never, TypeVar

from msgspec.structs import replace
from typing_extensions import TypeForm

from quoral.core.checks import check_name
from quoral.flow import segments as s
from quoral.flow.builders import BranchLike, GroupBuilder, Path, checked_type, members_of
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
    """Begin the path that a workflow takes for an input of `type`."""
    return Path(s.Chain(s.StartHead(caller_location(), checked_type("start", type))))


def case_of(type: TypeForm[Any], /) -> Path[s.CaseHead, Never]:
    """Begin the path that a switch takes for a value of `type`."""
    return Path(s.Chain(s.CaseHead(caller_location(), checked_type("case_of", type))))


def route(name: str, /, *, when: str = "") -> Path[s.RouteHead, Never]:
    """Begin the path that a router picks by `name`. A model router reads `when`."""
    check_name("route", name)
    return Path(s.Chain(s.RouteHead(caller_location(), str(name), _checked_description(when))))


def optional(branch: BranchLike, /, *, when: str = "") -> s.Member:
    """A branch of a route's launch that runs only if the router asks for it."""
    return replace(members_of("optional", (branch,))[0], when=_checked_description(when))


def group(*members: BranchLike) -> GroupBuilder:
    """Begin the path for when the answers of all these branches count. One written n times needs n copies."""
    listed = members_of("group", members)
    if any(member.when is not None for member in listed):
        raise TypeError("a group needs every one of its members, so list the branch itself, without optional(...)")
    return GroupBuilder(s.Chain(s.GroupHead(caller_location(), listed)))


def _checked_description(when: str) -> str:
    return check_type("when", when, str, "a description for a model router to read")
