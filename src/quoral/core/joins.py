"""The options of a join, as the rules read them. Durations are in seconds here."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

LaunchMode = Literal["all", "as_needed"]
Losers = Literal["cancel", "finish"]


class JoinAll(Struct, frozen=True, kw_only=True):
    """`.join()`: wait for every branch."""

    skips_failures: bool = False


class EarlyJoin(Struct, frozen=True, kw_only=True):
    """What every join that may end before its branches do has in common."""

    deadline: float | None = None
    launch: LaunchMode = "all"
    hedge_after: float | None = None
    """Already defaulted: half the deadline for an as-needed launch."""
    losers: Losers = "cancel"
    grace: float = 60.0
    """How long the execution waits for losers that may finish."""


class JoinQuorum(EarlyJoin, frozen=True, kw_only=True):
    min: int
    max: int


class GroupRule(Struct, frozen=True):
    members: tuple[str, ...]
    """Branch names. A name written n times needs n copies."""
    priority: int | None = None


class JoinGroups(EarlyJoin, frozen=True, kw_only=True):
    groups: tuple[GroupRule, ...]


class JoinVote(EarlyJoin, frozen=True, kw_only=True):
    """At most one of `agree`, `lead` and `confidence` is set; with none, a majority of the launch wins."""

    key: Callable[[Any], object] | None = None
    """Maps an answer to what it votes for; without it, the answer itself."""
    agree: float | None = None
    lead: float | None = None
    confidence: float | None = None
    weights: tuple[tuple[str, float], ...] = ()
    """By branch name. A branch that is not named weighs 1."""
    or_plurality: bool = False


Join = JoinAll | JoinQuorum | JoinGroups | JoinVote
