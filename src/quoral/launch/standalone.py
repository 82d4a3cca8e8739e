"""`quorum()`, `vote()` and `best()`: the join rules on plain async callables, with no app, store or model."""

import asyncio
import inspect
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Generic, Literal, SupportsFloat, TypeAlias, TypeVar, Unpack

from typing_extensions import TypedDict

from quoral.core.checks import check_count
from quoral.core.clock import Clock
from quoral.core.error_records import describe_error
from quoral.core.errors import ArbiterError, LimitError
from quoral.core.joins import Join, JoinVote, LaunchMode
from quoral.core.paths import ROOT
from quoral.core.statuses import BranchVerdict
from quoral.core.values import Ranking, Reject, Veto, Vote
from quoral.flow.arbiters import Verdict
from quoral.flow.join_options import best_join, early_options, quorum_join, vote_join
from quoral.journal.events import BranchEnded
from quoral.launch.driver import Driver
from quoral.launch.runner import BranchOutcome, BranchRunner
from quoral.rules.best import checked_score
from quoral.rules.keys import tally_by_key, vote_key
from quoral.rules.make import make_rule
from quoral.rules.rule import Decision
from quoral.rules.shortfall import describe_threshold
from quoral.rules.thresholds import is_reachable

T = TypeVar("T")
Call: TypeAlias = Callable[[], Awaitable[T]]
Accept: TypeAlias = Callable[[T], Verdict | Awaitable[Verdict]]
Score: TypeAlias = Callable[[T], SupportsFloat | Awaitable[SupportsFloat]]

CLEANUP_SECONDS = 0.5
"""How long cancelled calls get to unwind, in real time."""


class RaceOptions(TypedDict, total=False):
    deadline: timedelta | None
    launch: Literal["all", "as_needed"] | None
    hedge_after: timedelta | None
    max_concurrency: int | None
    clock: Clock


async def quorum(
    *calls: Call[T],
    min: int,
    max: int | None = None,
    accept: Accept[T] | None = None,
    **options: Unpack[RaceOptions],
) -> list[T]:
    """Run the calls together, and give the first `max` accepted answers, or at least `min`, in counting order.

    A call that raises leaves its place empty. The losers are cancelled, and have ended when this returns.

    Args:
        calls: Async functions without arguments.
        min: How many accepted answers are enough.
        max: After how many to stop waiting. It defaults to `min`.
        accept: A plain or async check of each answer, which gives a bool, `Reject` or `Veto`.
        options: `deadline`, `launch`, `hedge_after` and `max_concurrency` as for a launch, and a `clock`.

    Raises:
        QuorumNotReachedError: As soon as `min` is out of reach, and at the deadline.
        ArbiterError: `accept` raised, or gave no verdict.
    """
    _check_calls(calls)
    join = quorum_join(min, max, _early("all", options))
    _check_min(min, calls)
    race = _Race(calls, accept, join)
    decision = await race.run(options)
    return [race.answers[index] for index in decision.answers]


async def vote(
    *calls: Call[T],
    key: Callable[[T], object] | None = None,
    agree: float | None = None,
    lead: float | None = None,
    confidence: float | None = None,
    weights: Sequence[float] | None = None,
    or_plurality: bool = False,
    accept: Accept[T] | None = None,
    **options: Unpack[RaceOptions],
) -> Vote[T]:
    """Make only as many of the calls as it takes for enough answers to agree: by default, a majority of all.

    Args:
        calls: Async functions without arguments.
        key: Maps an answer to what it votes for. `None` abstains.
        agree: A key wins with this many answers.
        lead: A key wins when it is this far ahead of the next.
        confidence: A key wins when it is this likely to be the more common of the top two.
            That measures agreement, not how often the winner is right; `quoral tune --max-error` bounds that.
        weights: One number for each call.
        or_plurality: Whether the leader wins if no key meets the threshold.
        accept: A plain or async check of each answer, which gives a bool, `Reject` or `Veto`.
        options: `deadline`, `launch`, `hedge_after` and `max_concurrency` as for a launch, and a `clock`.

    Raises:
        QuorumNotReachedError: No key can meet the threshold.
        ArbiterError: `accept` raised, or gave no verdict.
    """
    _check_calls(calls)
    join = vote_join(
        _early("as_needed", options),
        key=key,
        agree=agree,
        lead=lead,
        confidence=confidence,
        weights=_by_position(weights, len(calls)),
        or_plurality=or_plurality,
    )
    race = _Race(calls, accept, join)
    if not is_reachable(join, race.positions):
        raise ValueError(f"the vote needs {describe_threshold(join)}, which {len(calls)} calls cannot give")
    decision = await race.run(options)
    (winner,) = decision.answers
    tally = tally_by_key(decision.tally, race.keys)
    return Vote(race.answers[winner], race.keys[decision.tally[0][0]], tally, decision.abstained, decision.is_plurality)


async def best(
    *calls: Call[T],
    score: Score[T],
    enough: float | None = None,
    min: int = 1,
    accept: Accept[T] | None = None,
    **options: Unpack[RaceOptions],
) -> Ranking[T]:
    """Run the calls together, score each accepted answer, and give the best. Ties go to the first listed.

    A call that raises has no score. The losers are cancelled, and have ended when this returns.

    Args:
        calls: Async functions without arguments.
        score: A plain or async function that gives a number for one answer.
        enough: The first answer with at least this score wins at once.
        min: How many answers must be scored for the best of them to win without that score.
        accept: A plain or async check of each answer, which gives a bool, `Reject` or `Veto`.
        options: `deadline`, `launch`, `hedge_after` and `max_concurrency` as for a launch, and a `clock`.

    Raises:
        QuorumNotReachedError: Too few answers were scored, and none was enough.
        ArbiterError: `score` or `accept` raised, or gave no number or verdict.
    """
    _check_calls(calls)
    if not callable(score):
        raise TypeError(f"score takes a function of the answer, not {score!r}")
    join = best_join(_name(score), enough, min, _early("all", options))
    _check_min(min, calls)
    race = _Race(calls, accept, join, score)
    (winner,) = (await race.run(options)).answers
    return Ranking(race.answers[winner], race.scores[winner], [race.scores.get(index) for index in range(len(calls))])


class _Race(BranchRunner, Generic[T]):
    def __init__(
        self, calls: Sequence[Call[T]], accept: Accept[T] | None, join: Join, score: Score[T] | None = None
    ) -> None:
        if accept is not None and not callable(accept):
            raise TypeError(f"accept takes a function of the answer, not {accept!r}")
        super().__init__()
        self.positions = [str(index) for index in range(len(calls))]
        """What the rule calls the branches, since two calls may share a name."""
        self.answers: dict[int, T] = {}
        self.keys: dict[str, object] = {}
        self.scores: dict[int, float] = {}
        """Of the answers that counted."""
        self._score = score
        self._calls = calls
        self._accept = accept
        self._join = join
        self._losers: set[asyncio.Task[None]] = set()

    async def run(self, options: RaceOptions) -> Decision:
        join, clock = self._join, options.get("clock") or Clock()
        rule = make_rule(join, self.positions)
        driver = Driver(self, rule, join, path=ROOT, clock=clock, max_concurrency=options.get("max_concurrency"))
        try:
            await driver.run(None if join.deadline is None else clock.time() + join.deadline)
        finally:
            await self._await_losers()
        assert self.decision is not None
        if not self.decision.is_reached:
            raise self.failure(join, self.decision, width=len(self._calls), counted=rule.counted)
        return self.decision

    async def run_branch(self, index: int) -> BranchOutcome:
        try:
            pending = self._calls[index]()
            if not inspect.isawaitable(pending):
                mistake = f"{self.name_of(index)} is not async; wrap a blocking call as lambda: asyncio.to_thread(call)"
                return BranchOutcome(error=TypeError(mistake), is_fatal=True)
            answer = self.answers[index] = await pending
        except (Exception, asyncio.CancelledError) as error:
            _pass_on_cancellation()
            failure = error if isinstance(error, Exception) else RuntimeError("it awaited something that was cancelled")
            return BranchOutcome(error=failure, is_fatal=isinstance(error, LimitError))
        _pass_on_cancellation()
        try:
            return await self._rejection(index, answer) or await self._scored(index, answer) or self._ballot(answer)
        except Exception as error:
            return BranchOutcome(error=error, is_fatal=True)

    def ended(self, event: BranchEnded, outcome: BranchOutcome) -> None:
        super().ended(event, outcome)
        if outcome.score is not None and event.verdict is BranchVerdict.COUNTED:
            self.scores[event.index] = outcome.score

    def name_of(self, index: int) -> str:
        return f"call {index + 1} ({_name(self._calls[index])})"

    def abandon(self, task: "asyncio.Task[None]") -> None:
        self._losers.add(task)

    async def _rejection(self, index: int, answer: T) -> BranchOutcome | None:
        if self._accept is None:
            return None
        name = _name(self._accept)
        with self._blaming(name, index):
            verdict = self._accept(answer)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
            if not isinstance(verdict, bool | Reject | Veto):
                raise TypeError(f"it returned {type(verdict).__name__}, not a bool, Reject or Veto")
        if isinstance(verdict, bool):
            return None if verdict else BranchOutcome(rejected_by=(name,))
        return BranchOutcome(rejected_by=(name,), reason=verdict.reason, is_veto=isinstance(verdict, Veto))

    async def _scored(self, index: int, answer: T) -> BranchOutcome | None:
        if self._score is None:
            return None
        with self._blaming(_name(self._score), index):
            score = self._score(answer)
            return BranchOutcome(score=checked_score(await score if inspect.isawaitable(score) else score))

    @contextmanager
    def _blaming(self, name: str, index: int) -> Iterator[None]:
        """Make what the user's function `name` raises an `ArbiterError`."""
        try:
            yield
        except LimitError:
            raise
        except Exception as error:
            message = f"{name} failed on the answer of {self.name_of(index)}: {describe_error(error)}"
            raise ArbiterError(message, arbiter=name) from error

    def _ballot(self, answer: T) -> BranchOutcome:
        if not isinstance(self._join, JoinVote):
            return BranchOutcome()
        key, text = vote_key(self._join, answer)
        if text is not None:
            self.keys.setdefault(text, key)
        return BranchOutcome(key=text)

    async def _await_losers(self) -> None:
        """A loser that swallows its cancellation gets one more, so that it cannot hold up the caller for ever."""
        if not self._losers:
            return
        _, left = await asyncio.wait(self._losers, timeout=CLEANUP_SECONDS)
        for task in left:
            task.cancel()
        if left and (await asyncio.wait(left, timeout=CLEANUP_SECONDS))[1]:
            warnings.warn("a call ignored two cancellations and is still running", RuntimeWarning, stacklevel=4)


def _pass_on_cancellation() -> None:
    task = asyncio.current_task()
    if task is not None and task.cancelling():
        raise asyncio.CancelledError


def _check_calls(calls: Sequence[object]) -> None:
    if all(map(callable, calls)):
        return
    for coroutine in filter(inspect.iscoroutine, calls):
        coroutine.close()
    wrong = next(call for call in calls if not callable(call))
    fix = "unpack it with *" if isinstance(wrong, list | tuple) else "pass ask, or lambda: ask(question), not ask(...)"
    raise TypeError(f"each call must be an async function without arguments, not a {type(wrong).__name__}: {fix}")


def _check_min(min: int, calls: Sequence[object]) -> None:
    if min > len(calls):
        raise ValueError(f"min is {min}, but the number of calls is {len(calls)}")


def _early(default_launch: LaunchMode, options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - RaceOptions.__optional_keys__:
        raise TypeError(f"there is no option {min(unknown)}=")
    check_count("max_concurrency", options.get("max_concurrency"))
    given = {name: options[name] for name in ("deadline", "launch", "hedge_after") if name in options}
    return early_options(default_launch, **given)


def _by_position(weights: Sequence[float] | None, width: int) -> dict[str, float] | None:
    if weights is None:
        return None
    if not isinstance(weights, Sequence) or len(weights) != width:
        raise ValueError(f"weights takes a list with one number for each of the {width} calls")
    return {str(index): weight for index, weight in enumerate(weights)}


def _name(function: object) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
