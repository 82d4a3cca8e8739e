"""What the driver needs from whoever runs the branches, and how a decision becomes an error."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from math import inf

from msgspec import Struct

from quoral.core.error_records import ErrorRecord, describe_error, record_error
from quoral.core.errors import ProviderUnreachableError, QuorumNotReachedError, VetoError
from quoral.core.joins import Join, JoinQuorum
from quoral.core.statuses import BranchStatus
from quoral.journal.events import BranchEnded, BranchEvent
from quoral.rules.rule import Decision
from quoral.rules.shortfall import explain_shortfall


class Outcome(Struct, frozen=True):
    """How a branch ended. With no field set, it gave an answer that was accepted."""

    key: str | None = None
    """What the answer votes for, as JSON."""
    rejected_by: tuple[str, ...] = ()
    reason: str | None = None
    is_veto: bool = False
    error: Exception | None = None
    is_fatal: bool = False
    """Whether the error fails the launch even under a join that absorbs failures."""

    @property
    def record(self) -> ErrorRecord | None:
        return None if self.error is None else record_error(self.error)


class Host(ABC):
    """Subclasses run the branches. This keeps what is needed to say why a launch failed."""

    def __init__(self) -> None:
        self.failures: list[tuple[BranchEnded, Exception | None]] = []
        """The branches that failed or vetoed before the decision, with the error itself if it was raised here."""
        self.decision: Decision | None = None
        self._context = copy_context()

    @abstractmethod
    async def run_branch(self, index: int) -> Outcome:
        """Run the branch and its arbiters. May raise `Suspended`."""

    @abstractmethod
    def name_of(self, index: int) -> str: ...

    @abstractmethod
    def abandon(self, task: "asyncio.Task[None]") -> None:
        """Take over a loser's task, which has been cancelled and may not have stopped yet."""

    def context(self) -> Context:
        """Context variables for a new branch: the launch's, never those of the sibling that freed the slot."""
        return self._context.copy()

    def ended(self, event: BranchEnded, outcome: Outcome) -> None:
        if self.decision is None and (event.error is not None or event.is_veto):
            self.failures.append((event, outcome.error))

    def decided(self, decision: Decision) -> None:
        self.decision = decision

    def prepare(self, index: int) -> None:  # noqa: B027
        """The branch is about to get a task."""

    def note(self, event: BranchEvent) -> None:  # noqa: B027
        """Record an event that nothing has to wait for."""

    def has_news(self, waits: Sequence[str]) -> bool:
        return False

    def answered_at(self, waits: Sequence[str]) -> float:
        """When the first news of `waits` came, so that paused branches go on in the order of their answers."""
        return inf

    def watch(self, waits: Sequence[str], wake: Callable[[], None] | None) -> None:  # noqa: B027
        """Call `wake` on news of any of `waits`; `None` stops that."""

    def failure(self, join: Join, decision: Decision, *, width: int, counted: int, **where: str) -> Exception:
        """The error of a launch that was not reached."""
        for event, raised in self.failures:
            if event.is_veto:
                arbiter, reason = event.rejected_by[-1], event.reason or ""
                message = f"{arbiter} vetoed the answer of {self.name_of(event.index)}: {reason}"
                return VetoError(message, arbiter=arbiter, reason=reason, counted=counted, **where)
            if event.status is BranchStatus.FAILED:
                return _error_of(event, raised)
        message = explain_shortfall(join, decision, width)
        least = join.min if isinstance(join, JoinQuorum) else None
        if not self.failures:
            return QuorumNotReachedError(message, min=least, counted=counted, **where)
        outages = (each for each in self.failures if each[0].error and each[0].error.find(ProviderUnreachableError))
        cause = _error_of(*next(outages, self.failures[0]))
        message += f"; {len(self.failures)} failed: {describe_error(cause)}"
        error = QuorumNotReachedError(message, min=least, counted=counted, **where)
        error.__cause__ = cause
        return error


def _error_of(event: BranchEnded, raised: Exception | None) -> Exception:
    if raised is not None:
        return raised
    assert event.error is not None
    return event.error.restore()
