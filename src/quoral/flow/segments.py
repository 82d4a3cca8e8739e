"""What the builders record: a path as a chain of segments, exactly as it was written.

A *target* is a step, a bare `pydantic_ai.Agent`, or the `Chain` of a sub-path. Targets are compared by identity.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from quoral.core.joins import Join
from quoral.core.runtime import Placement
from quoral.flow.steps import CodeStep, Location


class Segment(Struct, frozen=True, eq=False):
    location: Location


class StartHead(Segment, frozen=True):
    annotation: Any


class CaseHead(Segment, frozen=True):
    annotation: Any


class RouteHead(Segment, frozen=True):
    name: str
    when: str


class Listed(Struct, frozen=True):
    """A target as it is listed in a launch or a group."""

    target: Any
    copies: int | None = None
    """Set when it was written with `times`."""
    when: str | None = None
    """Set when it is optional."""


class GroupHead(Segment, frozen=True):
    members: tuple[Listed, ...]
    priority: int | None = None


class To(Segment, frozen=True):
    target: Any
    placement: Placement | None = None


class Returns(Segment, frozen=True):
    annotation: Any


class Finish(Segment, frozen=True):
    annotation: Any
    name: str | None


class OnError(Segment, frozen=True):
    catches: tuple[type[Exception], ...]
    side_path: Any
    needs_join: bool


class Fanout(Segment, frozen=True):
    """A launch that has no join yet."""

    members: tuple[Listed, ...]
    max_concurrency: int | None
    placement: Placement | None
    is_per_item: bool = False
    max_items: int | None = None
    batch_size: int | None = None

    @property
    def key(self) -> str:
        return "for_each" if self.is_per_item else "parallel"


class AcceptedBy(Segment, frozen=True):
    arbiters: tuple[Any, ...]
    """Any one of them may accept."""
    revisions: int = 0


class Joined(Segment, frozen=True):
    """A launch with its join. The analyser adds groups and weights to `join`, once the branches have names."""

    fanout: Fanout
    accepted_by: tuple[AcceptedBy, ...]
    join: Join
    groups: "tuple[Chain, ...]" = ()
    weights: tuple[tuple[Any, float], ...] = ()
    scorer: Any = None


class Switch(Segment, frozen=True):
    cases: "tuple[Chain, ...]"


class Routed(Segment, frozen=True):
    router: Any
    routes: "tuple[Chain, ...]"


class Loop(Segment, frozen=True):
    body: Any
    until: CodeStep[..., Any] | None
    max_iterations: int


class Chain:
    """An immutable list of segments that shares its beginning with every path built from it.

    It carries its size and depth with sub-paths written out, so that a flow past a limit is refused before analysis.
    """

    __slots__ = ("depth", "head", "name", "previous", "segment", "size")

    def __init__(self, head: Segment | None = None) -> None:
        self.head = head
        self.name: str | None = None
        self.previous: Chain | None = None
        self.segment: Segment | None = None
        self.size = self.depth = 0

    def plus(self, segment: Segment | None, nested: Iterable[Any] = (), name: str | None = None) -> "Chain":
        """This chain and then `segment`, which holds the `nested` targets."""
        inner = list({id(target): target for target in nested}.values())
        chains = [target for target in inner if isinstance(target, Chain)]
        levels = int(bool(inner) and not isinstance(segment, To))
        longer = Chain(self.head)
        longer.name, longer.previous, longer.segment = name or self.name, self, segment
        longer.size = self.size + max(1, len(inner)) + sum(chain.size for chain in chains)
        longer.depth = max(self.depth, levels + max((chain.depth for chain in chains), default=0))
        return longer

    def with_last_as_one(self) -> "Chain":
        """If it ends in a sub-path of several parts, wrap that in a loop of one round, which a handler can cover."""
        last, promises = self._last()
        segment = last.segment
        if last.previous is None or not isinstance(segment, To) or not _has_several_parts(segment.target):
            return self
        whole = last.previous.plus(Loop(segment.location, segment.target, None, 1), [segment.target], self.name)
        for promise in promises:
            whole = whole.plus(promise)
        return whole

    def _last(self) -> "tuple[Chain, list[Returns]]":
        """The chain up to its last segment that does something, and the promises after that."""
        last, promises = self, []
        while last.previous and isinstance(last.segment, Returns | None):
            promises += [last.segment] if last.segment else []
            last = last.previous
        return last, promises[::-1]

    def segments(self) -> list[Segment]:
        """In order, with each sub-path that `.to` was given written out in its place."""
        found: list[Segment] = []
        pending: list[Chain | None] = [self]
        while pending:
            if (chain := pending.pop()) is None:
                continue
            pending.append(chain.previous)
            if isinstance(chain.segment, To) and isinstance(chain.segment.target, Chain):
                pending.append(chain.segment.target)
            elif chain.segment is not None:
                found.append(chain.segment)
        return found[::-1]


def _has_several_parts(target: Any) -> bool:
    while isinstance(target, Chain):
        last, _ = target._last()
        if last.previous and last.previous.size:
            return True
        target = last.segment.target if isinstance(last.segment, To) else None
    return False
