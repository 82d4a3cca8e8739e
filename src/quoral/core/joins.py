"""The options of a join, as the rules read them. Durations are in seconds here."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from msgspec import Struct

LaunchMode = Literal["all", "as_needed"]
Losers = Literal["cancel", "finish"]
JoinKind = Literal["all", "quorum", "groups", "vote", "best"]


class Join(Struct, frozen=True, kw_only=True):
    """What the driver needs of any join. The defaults are those of one that waits for every branch."""

    kind: ClassVar[JoinKind]
    skips_failures: bool = True
    deadline: float | None = None
    launch: LaunchMode = "all"
    hedge_after: float | None = None
    """Already defaulted: half the deadline for an as-needed launch."""
    losers: Losers = "cancel"
    grace: float = 60.0
    """How long the execution waits for losers that may finish."""


class JoinAll(Join, frozen=True, kw_only=True):
    kind = "all"
    skips_failures: bool = False


class JoinQuorum(Join, frozen=True, kw_only=True):
    kind = "quorum"
    min: int
    max: int


class GroupRule(Struct, frozen=True):
    members: tuple[str, ...]
    """Branch names. A name written n times needs n copies."""
    priority: int | None = None


class JoinGroups(Join, frozen=True, kw_only=True):
    kind = "groups"
    groups: tuple[GroupRule, ...]


class JoinVote(Join, frozen=True, kw_only=True):
    """At most one of `agree`, `lead` and `confidence` is set; with none, a majority of the launch wins."""

    kind = "vote"
    key: Callable[[Any], object] | None = None
    """Maps an answer to what it votes for; without it, the answer itself."""
    agree: float | None = None
    lead: float | None = None
    confidence: float | None = None
    weights: tuple[tuple[str, float], ...] = ()
    """By branch name. A branch that is not named weighs 1."""
    or_plurality: bool = False


class JoinRecordedVote(JoinVote, frozen=True, kw_only=True):
    """The vote of `quoral record`. It takes no plurality unless every branch counted, so a retry runs the others."""


class JoinBest(Join, frozen=True, kw_only=True):
    kind = "best"
    scorer: str
    """Its name."""
    enough: float | None = None
    """The score with which an answer wins at once."""
    min: int = 1
    """How many answers must count for the best of them to win without that score."""
