"""What the driver needs from whoever runs the branches, and how a decision becomes an error."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from quoral.core.error_records import ErrorRecord, describe_error, record_error
from quoral.core.errors import ProviderAccessError, ProviderUnreachableError, QuorumNotReachedError, VetoError
from quoral.core.joins import Join, JoinBest, JoinQuorum
from quoral.core.paths import StepPath
from quoral.core.statuses import BranchStatus
from quoral.journal.events import BranchEnded, BranchEvent
from quoral.rules.rule import Decision
from quoral.rules.shortfall import explain_shortfall


class BranchOutcome(Struct, frozen=True):
    """How a branch ended. With no field set, it gave an answer that was accepted."""

    key: str | None = None
    """What the answer votes for, as JSON."""
    rejected_by: tuple[str, ...] = ()
    reason: str | None = None
    is_veto: bool = False
    error: Exception | None = None
    is_fatal: bool = False
    """Whether the error fails the launch even under a join that absorbs failures."""
    given_at: float | None = None
    """When a person or a child gave the answer, which may be long before an owner looked."""
    score: float | None = None
    revisions: int = 0

    @property
    def record(self) -> ErrorRecord | None:
        return None if self.error is None else record_error(self.error)


class BranchRunner(ABC):
    """Subclasses run the branches. This keeps what is needed to say why a launch failed."""

    def __init__(self) -> None:
        self.failures: list[tuple[BranchEnded, Exception | None]] = []
        """The branches that failed or vetoed before the decision, with the error itself if it was raised here."""
        self._rejections: list[BranchEnded] = []
        self.decision: Decision | None = None

    @abstractmethod
    def run_branch(self, index: int) -> Awaitable[BranchOutcome]:
        """Run the branch and its arbiters. May raise `Suspended`."""

    @abstractmethod
    def name_of(self, index: int) -> str: ...

    @abstractmethod
    def abandon(self, task: "asyncio.Task[None]") -> None:
        """Take over a loser's task, which has been cancelled and may not have stopped yet."""

    def ended(self, event: BranchEnded, outcome: BranchOutcome) -> None:
        if self.decision is None and (event.error is not None or event.is_veto):
            self.failures.append((event, outcome.error))
        elif self.decision is None and event.rejected_by:
            self._rejections.append(event)

    def decided(self, decision: Decision) -> None:
        is_hiding = decision.is_plurality and self.outage() is not None
        self.decision = replace(decision, is_reached=False, is_plurality=False) if is_hiding else decision

    def obstacle(self) -> "asyncio.Future[None] | None":
        """What a branch that started now would first have to wait for, if anything."""
        return None

    def prepare(self, index: int) -> None:  # noqa: B027
        """The branch is about to get a task."""

    def note(self, event: BranchEvent) -> None:  # noqa: B027
        """Record an event that nothing has to wait for."""

    def changed_at(self, waits: Sequence[StepPath]) -> float:
        """When the first of the pauses and children at `waits` changed. Infinite if none has."""
        return inf

    def given_at(self, index: int) -> float | None:
        """When a person or a child gave the branch's own answer, if one has."""
        return None

    def deadline_of(self, index: int | None) -> float:
        """The deadline of a branch, or with `None` of those that have not started, if it is later than the launch's."""
        return -inf

    def is_asking(self, index: int) -> bool:
        """Whether a person could be answering a question of the branch right now."""
        return False

    async def close_questions(self, indexes: Sequence[int]) -> None:  # noqa: B027
        """Take no more answers for these branches, and record those that were accepted."""

    async def rest(self, latest: float, *, is_paused: bool) -> bool:
        """No branch can move. Wait with no task until one may, or else give False, and the launch is suspended."""
        return False

    def is_outage(self, error: ErrorRecord) -> bool:
        """Whether a branch's error says nothing about the input, so that no fallback may hide it."""
        return error.find(ProviderAccessError) is not None

    def outage(self) -> Exception | None:
        """The first such error before the decision."""
        found = (each for each in self.failures if each[0].error and self.is_outage(each[0].error))
        return next((_error_of(*each) for each in found), None)

    def watch(self, waits: Sequence[StepPath], wake: Callable[[], None]) -> Callable[[], None]:
        """Call `wake` when any of `waits` changes. Gives the way to stop."""
        raise NotImplementedError

    def failure(
        self, join: Join, decision: Decision, *, width: int, counted: int, remark: str = "", **where: str
    ) -> Exception:
        """The error of a launch that was not reached."""
        for event, raised in self.failures:
            if event.is_veto:
                arbiter, reason = event.rejected_by[-1], event.reason or ""
                message = f"{arbiter} vetoed the answer of {self.name_of(event.index)}: {reason}"
                return VetoError(message, arbiter=arbiter, reason=reason, counted=counted, **where)
            if event.status is BranchStatus.FAILED:
                return _error_of(event, raised)
        if (outage := self.outage()) is not None:
            return outage
        message = explain_shortfall(join, decision, width) + remark
        if self._rejections:
            first = self._rejections[0]
            because = f": {first.reason}" if first.reason else ""
            message += f"; {len(self._rejections)} rejected, the first by {' and '.join(first.rejected_by)}{because}"
        least = join.min if isinstance(join, JoinQuorum | JoinBest) else None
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
