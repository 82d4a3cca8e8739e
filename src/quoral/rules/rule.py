"""What every join rule offers to the driver."""

from abc import ABC, abstractmethod
from typing import Literal

from msgspec import Struct

Reason = Literal["enough", "exhausted", "unreachable", "deadline", "fault"]


class Decision(Struct, frozen=True, kw_only=True, gc=False):
    is_reached: bool
    reason: Reason
    answers: tuple[int, ...] = ()
    """The branches whose answers enter the scope, in order; when not reached, all that were counted."""
    group: int | None = None
    tally: tuple[tuple[str, float], ...] = ()
    """The winner first, then highest first."""
    abstained: int = 0
    is_plurality: bool = False


class Rule(ABC):
    """Takes the events of one launch and sets `decision`, once. Branches are known by position.

    Nothing may be fed after the decision. A launch that can be decided before any branch starts, such as
    an empty one, is decided on construction. Recovery feeds the recorded events again, so branches may
    start in any order, whatever `wanted` said.
    """

    decision: Decision | None
    counted: int
    """How many answers were accepted, which is also the latest one's sequence number."""

    @property
    @abstractmethod
    def has_unstarted(self) -> bool:
        """Whether any branch has yet to start."""

    @abstractmethod
    def bounds(self) -> tuple[int, int | None]:
        """The fewest counted answers that could meet the join, and how many decide it whatever they say, if any do."""

    @abstractmethod
    def wanted(self) -> int | None:
        """The branch to start now, given a free slot. Asking changes nothing that a later answer depends on."""

    @abstractmethod
    def started(self, index: int) -> bool:
        """Gives whether only a hedge made room for it."""

    @abstractmethod
    def accepted(self, index: int, key: str | None = None) -> None:
        """Its answer counts. `key` is its score as text, or what it votes for as JSON; `None` abstains."""

    @abstractmethod
    def dropped(self, index: int) -> None:
        """It ended without an answer that counts: it was rejected, or skipped."""

    @abstractmethod
    def overdue(self, index: int) -> None:
        """It is unfinished and has run for `hedge_after`."""

    @abstractmethod
    def expired(self) -> None:
        """The deadline has come. This always decides."""

    @abstractmethod
    def faulted(self) -> None:
        """A veto, a limit or an error that the join does not absorb. This always decides, as not reached."""
