"""The builders of a flow. Each is immutable, and has only the methods that may come next.

`HeadT` is the type that a path starts with, or a marker for a sub-path, case, route or group. `OutT` is the
union of its finishes. A method that takes several paths names its first few, so that a type checker
can unite their finishes; it would otherwise widen them to a common base.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import wraps
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Never,
    Protocol,
    Self,
    SupportsFloat,
    TypeAlias,
    Unpack,
    get_args,
    overload,
)

from msgspec.structs import replace
from typing_extensions import TypeForm, TypeVar

from quoral.core.checks import check_count, check_name
from quoral.core.joins import Join, JoinAll, JoinGroups
from quoral.core.runtime import Placement
from quoral.flow import segments as s
from quoral.flow.agents import Agent, ModelArbiter, ModelRouter, PydanticAgent
from quoral.flow.arbiters import AnyArbiter, AnyOf, FunctionArbiter
from quoral.flow.checks import check_bound, check_choice, check_type
from quoral.flow.functions import is_annotation
from quoral.flow.join_options import EarlyOptions, best_join, checked_weights, early_options, quorum_join, vote_join
from quoral.flow.steps import START, Action, ChildStep, CodeStep, Copies, P, R, Router, Step, caller_location, is_step

HeadT = TypeVar("HeadT", default=Any, covariant=True)
OutT = TypeVar("OutT", default=Any, covariant=True)
A = TypeVar("A", default=Never)
B = TypeVar("B", default=Never)
C = TypeVar("C", default=Never)
D = TypeVar("D", default=Never)
E = TypeVar("E", default=Never)


class ForeignAgent(Protocol):
    """A `pydantic_ai.Agent`, to a type checker that has not imported it."""

    @property
    def output_type(self) -> Any: ...


Target: TypeAlias = "Step | ForeignAgent | Flow[None, A]"
BranchLike: TypeAlias = "Target[Any] | Copies | s.Listed"
Scorer: TypeAlias = "Callable[..., SupportsFloat | Awaitable[SupportsFloat]] | Agent | PydanticAgent | ForeignAgent"
Catches: TypeAlias = type[Exception] | tuple[type[Exception], ...]

_PATH_METHODS = ("to", "parallel", "for_each", "switch", "route", "loop", "finish", "returns", "times", "named")
_JOIN_METHODS = ("accepted_by", "join", "join_quorum", "join_quorum_groups", "join_vote", "join_best")
_METHODS = frozenset((*_PATH_METHODS, *_JOIN_METHODS, "on_error", "on_join_error", "priority"))
_COUNTING_JOINS = ".join_quorum(min=...), .join_quorum_groups(...), .join_vote() or .join_best(score=...)"


def _options_by_name(example: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(method: Callable[P, R]) -> Callable[P, R]:
        @wraps(method)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            if len(args) > 1:
                raise TypeError(f"{method.__name__} takes its options by name, as in .{method.__name__}({example})")
            return method(*args, **kwargs)

        return checked

    return decorate


class Builder:
    """The base of all builders. Calling a method that cannot come next raises a `TypeError` that says what can."""

    _what_follows = ""

    def __init__(self, chain: s.Chain) -> None:
        """Wrap `chain`, the segments so far. Begin a path with `start` or `to` rather than with this."""
        self.chain = chain

    def __repr__(self) -> str:
        return f"<quoral.{type(self).__name__}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _METHODS:
                raise TypeError(f".{name}() cannot come here: {self._what_follows}")
            return object.__getattribute__(self, name)


class Flow(Builder, Generic[HeadT, OutT]):
    """A path that may be given to a workflow, or to another path."""

    _what_follows = "nothing follows .finish(...); an error handler goes right after the step that it covers"


class Open(Builder, Generic[HeadT, OutT]):
    """A path, or a group, that a step may follow."""

    _what_follows = (
        "arbiters and joins follow .parallel(...) or .for_each(...), .priority(n) follows group(...), "
        "and an error handler follows a step"
    )

    def to(self, step: Target[A], /, *, placement: Placement | None = None) -> Path[HeadT, OutT | A]:
        """Go on with a step, or with all the steps of a sub-path.

        Args:
            step: An action, agent, question, workflow or sub-path.
            placement: Where child workflows run: `"same_instance"` (the default) or `"any_instance"`.

        Raises:
            TypeError: `step` is none of those, or has a `placement` and is no workflow.
            ValueError: `placement` is unknown.
        """
        target = target_of(".to", step)
        _check_placement(placement)
        if placement and not isinstance(target, ChildStep):
            raise TypeError(f"placement= says where a child workflow runs, and {step!r} is not one")
        return Path(self.chain.plus(s.To(caller_location(), target, placement), [target]))

    def parallel(
        self, *branches: BranchLike, max_concurrency: int | None = None, placement: Placement | None = None
    ) -> LaunchBuilder[HeadT, OutT]:
        """Launch these branches together. Each sees the scope as it is here. A join must follow.

        Args:
            *branches: Steps, sub-paths, `step.times(n)` or `optional(step)`.
            max_concurrency: How many branches run at once. They start in listed order.
            placement: Where child workflows run: `"same_instance"` (the default) or `"any_instance"`.

        Raises:
            TypeError: An argument is of the wrong kind.
            ValueError: There is no branch, or an option is out of range.
        """
        check_count("max_concurrency", max_concurrency)
        _check_placement(placement)
        fanout = s.Fanout(caller_location(), members_of(".parallel", branches), max_concurrency, placement)
        return LaunchBuilder(self.chain, fanout)

    def for_each(
        self,
        branch: Target[Any],
        /,
        *,
        max_items: int | None = None,
        max_concurrency: int | None = None,
        batch_size: int | None = None,
        placement: Placement | None = None,
    ) -> LaunchBuilder[HeadT, OutT]:
        """Launch `branch` for each item, or each batch of items, of the list produced just before.

        Args:
            branch: A step or a sub-path.
            max_items: Items past this many are dropped.
            max_concurrency: How many branches run at once. They start in listed order.
            batch_size: Give each branch a list of up to this many items.
            placement: Where child workflows run: `"same_instance"` (the default) or `"any_instance"`.

        Raises:
            TypeError: An argument is of the wrong kind.
            ValueError: An option is out of range.
        """
        check_count("max_items", max_items)
        check_count("max_concurrency", max_concurrency)
        check_count("batch_size", batch_size)
        _check_placement(placement)
        members = (s.Listed(target_of(".for_each", branch)),)
        fanout = s.Fanout(caller_location(), members, max_concurrency, placement, True, max_items, batch_size)
        return LaunchBuilder(self.chain, fanout)

    def switch(
        self,
        first: Flow[s.CaseHead, A],
        second: Flow[s.CaseHead, B] | None = None,
        third: Flow[s.CaseHead, C] | None = None,
        fourth: Flow[s.CaseHead, D] | None = None,
        /,
        *more: Flow[s.CaseHead, E],
    ) -> Path[HeadT, OutT | A | B | C | D | E]:
        """Take the case that matches the type of the value produced just before.

        Args:
            first: A case: a path that begins with `case_of(T)`.
            second: Another case.
            third: Another case.
            fourth: Another case.
            *more: Any further cases.

        Raises:
            TypeError: An argument is not such a path.
        """
        cases = chains_of(".switch", (first, second, third, fourth, *more), s.CaseHead, "case_of(T)")
        return Path(self.chain.plus(s.Switch(caller_location(), cases), cases))

    def route(
        self,
        router: Router[..., Any] | ModelRouter,
        first: Flow[s.RouteHead, A],
        second: Flow[s.RouteHead, B] | None = None,
        third: Flow[s.RouteHead, C] | None = None,
        fourth: Flow[s.RouteHead, D] | None = None,
        /,
        *more: Flow[s.RouteHead, E],
    ) -> Path[HeadT, OutT | A | B | C | D | E]:
        """Take the route that `router` names.

        Args:
            router: A `@router` function or a `ModelRouter`.
            first: A route: a path that begins with `route("name")`.
            second: Another route.
            third: Another route.
            fourth: Another route.
            *more: Any further routes.

        Raises:
            TypeError: `router` is no router, or another argument is not such a path.
        """
        check_type(".route", router, Router | ModelRouter, "a @router function or a ModelRouter first")
        routes = chains_of(".route", (first, second, third, fourth, *more), s.RouteHead, 'route("name")')
        return Path(self.chain.plus(s.Routed(caller_location(), router, routes), routes))

    def loop(
        self, body: Target[A], /, *, until: Callable[..., Any] | None = None, max_iterations: int
    ) -> Path[HeadT, OutT | A]:
        """Run `body`, then `until`, and repeat until that is true or `max_iterations` rounds are done.

        Args:
            body: A step or a sub-path. Each round sees the values of the round before.
            until: A function whose parameters bind by type. Without it, every round runs.
            max_iterations: The most rounds. Reaching it is not an error.

        Raises:
            TypeError: An argument is of the wrong kind.
            ValueError: An option is out of range.
        """
        target = target_of(".loop", body)
        check_bound("max_iterations", max_iterations, reason="every loop is bounded")
        check_type("until", until, Callable | None, "a function that returns a bool")
        test = until if until is None or isinstance(until, CodeStep) else CodeStep(until, None)
        return Path(self.chain.plus(s.Loop(caller_location(), target, test, max_iterations), [target]))

    def finish(self, type: TypeForm[A], /, *, name: str | None = None) -> Flow[HeadT, OutT | A]:
        """End the execution with the latest value of `type`.

        Args:
            type: The type of the output.
            name: What `result.finish` says. By default, the type's name.

        Raises:
            TypeError: `type` is not a type.
            ValueError: `name` is not a valid name.
        """
        if name is not None:
            check_name("finish", name)
        return Flow(self.chain.plus(s.Finish(caller_location(), checked_type("finish", type), name)))

    def returns(self, type: TypeForm[Any], /) -> Self:
        """Promise that the step or join before gives `type`. The analyser checks it.

        Args:
            type: The promised type.

        Raises:
            TypeError: `type` is not a type.
        """
        return self.__class__(self.chain.plus(s.Returns(caller_location(), checked_type("returns", type))))


class Path(Open[HeadT, OutT], Flow[HeadT, OutT]):
    """A path that can go on."""

    def on_error(self, error: Catches, side_path: Target[A], /) -> Path[HeadT, OutT | A]:
        """Take `side_path` if the step or sub-path before fails with `error`, a subclass, or an error one caused.

        Args:
            error: An exception class, or a tuple of them. Subclasses and causes match too.
            side_path: A step or sub-path. Unless it finishes, the flow goes on after what it covers.

        Raises:
            TypeError: `error` is no exception class, or `side_path` is no step or sub-path.
        """
        return Path(_with_handler(self.chain.with_last_as_one(), "on_error", error, side_path))

    def on_join_error(self, error: Catches, side_path: Target[A], /) -> Path[HeadT, OutT | A]:
        """Take `side_path` if the launch before fails. It can bind the answers that did finish.

        Args:
            error: An exception class, or a tuple of them. Subclasses and causes match too.
            side_path: A step or sub-path. Unless it finishes, the flow goes on after what it covers.

        Raises:
            TypeError: `error` is no exception class, or `side_path` is no step or sub-path.
        """
        return Path(_with_handler(self.chain, "on_join_error", error, side_path))

    def times(self, count: int) -> Copies:
        """`count` copies of this sub-path, as branches of a launch or members of a group.

        Args:
            count: At least 1.

        Raises:
            TypeError: `count` is not a whole number.
            ValueError: `count` is below 1.
        """
        check_count("times", count)
        return Copies(self, count)

    def named(self, name: str) -> Self:
        """Name this sub-path as a branch, for results, groups and weights.

        Args:
            name: Replaces the default, which is the name of its last step.

        Raises:
            ValueError: `name` is not a valid name.
        """
        check_name("named", name)
        return self.__class__(self.chain.plus(None, name=name))


class GroupBuilder(Open[s.GroupHead, Never]):
    """A group that does not have its path yet."""

    def priority(self, rank: int, /) -> GroupBuilder:
        """Rank this group against the others. A group without a priority ranks last.

        Args:
            rank: 1 is the highest.

        Raises:
            TypeError: The call does not come right after `group(...)`.
            ValueError: `rank` is below 1.
        """
        head = self.chain.head
        check_count("priority", rank)
        if self.chain.size or not isinstance(head, s.GroupHead) or head.priority is not None:
            raise TypeError(".priority(n) comes once, right after group(...)")
        return GroupBuilder(s.Chain(replace(head, priority=rank)))


class Grouped(Flow[HeadT, OutT]):
    """A path that ends in `.join_quorum_groups`."""

    _what_follows = "each group has its own path, so only .on_join_error(...) follows .join_quorum_groups(...)"

    def on_join_error(self, error: Catches, side_path: Target[A], /) -> Grouped[HeadT, OutT | A]:
        """Take `side_path` if no group wins. It can bind the answers that did count.

        Args:
            error: An exception class, or a tuple of them. Subclasses and causes match too.
            side_path: A step or sub-path. Unless it finishes, the flow goes on after what it covers.

        Raises:
            TypeError: `error` is no exception class, or `side_path` is no step or sub-path.
        """
        return Grouped(_with_handler(self.chain, "on_join_error", error, side_path))


class Judged(Builder, Generic[HeadT, OutT]):
    """A launch whose join counts answers."""

    _what_follows = (
        f"arbiters say which answers count, so .accepted_by(...) is followed by {_COUNTING_JOINS}, "
        "or with revisions= also by .join()"
    )

    def __init__(self, chain: s.Chain, fanout: s.Fanout, accepted_by: tuple[s.AcceptedBy, ...] = ()) -> None:
        super().__init__(chain)
        self._fanout = fanout
        self._accepted_by = accepted_by

    @overload
    def accepted_by(self, arbiter: AnyArbiter, /) -> Judged[HeadT, OutT]: ...
    @overload
    def accepted_by(self, arbiter: AnyArbiter, /, *, revisions: int) -> Revised[HeadT, OutT]: ...
    def accepted_by(self, arbiter: AnyArbiter, /, *, revisions: int | None = None) -> Judged[HeadT, OutT]:
        """Count only the answers that `arbiter` accepts. When chained, all must accept.

        Args:
            arbiter: An `@arbiter` function, an `Arbiter` or its class, a `ModelArbiter`, or `any_of(...)`.
            revisions: How often this arbiter may send a branch's answer back to its agent, with the reason. The whole
                chain judges each new answer. A veto is never revised.

        Raises:
            TypeError: `revisions` is not a whole number.
            ValueError: `revisions` is negative.
        """
        builder = Judged if revisions is None else Revised
        return builder(self.chain, self._fanout, self._with_link(arbiter, revisions))

    def _with_link(self, arbiter: AnyArbiter, revisions: int | None) -> tuple[s.AcceptedBy, ...]:
        check_count("revisions", revisions, least=0)
        arbiters = arbiter.arbiters if isinstance(arbiter, AnyOf) else (arbiter,)
        return (*self._accepted_by, s.AcceptedBy(caller_location(), arbiters, revisions or 0))

    @_options_by_name("min=2")
    def join_quorum(self, *, min: int, max: int | None = None, **options: Unpack[EarlyOptions]) -> Path[HeadT, OutT]:
        """Go on once `max` answers count, or with at least `min` when no more can.

        Args:
            min: With fewer answers, the launch fails with `QuorumNotReachedError`.
            max: The most answers to wait for. By default, `min`.
            **options: `deadline` is the longest wait. `launch` starts `"all"` branches at once, or only
                `"as_needed"`. `hedge_after` is the wait before one more is started. `losers` says whether branches
                still running at the decision `"cancel"` or `"finish"`, and `grace` how long they get to finish.

        Raises:
            TypeError: An option is unknown or of the wrong type.
            ValueError: An option is out of range, or conflicts with another.
        """
        return Path(self._joined(quorum_join(min, max, early_options("all", **options))))

    def join_quorum_groups(
        self,
        first: Flow[s.GroupHead, A],
        second: Flow[s.GroupHead, B] | None = None,
        third: Flow[s.GroupHead, C] | None = None,
        fourth: Flow[s.GroupHead, D] | None = None,
        /,
        *more: Flow[s.GroupHead, E],
        **options: Unpack[EarlyOptions],
    ) -> Grouped[HeadT, OutT | A | B | C | D | E]:
        """Go on along the path of the best group whose answers all count.

        Args:
            first: A group: a path that begins with `group(...)`.
            second: Another group.
            third: Another group.
            fourth: Another group.
            *more: Any further groups.
            **options: `deadline` is the longest wait. `launch` starts `"all"` branches at once, or only
                `"as_needed"`. `hedge_after` is the wait before one more is started. `losers` says whether branches
                still running at the decision `"cancel"` or `"finish"`, and `grace` how long they get to finish.

        Raises:
            TypeError: An option is unknown or of the wrong type.
            ValueError: An option is out of range, or conflicts with another.
        """
        groups = chains_of(".join_quorum_groups", (first, second, third, fourth, *more), s.GroupHead, "group(...)")
        return Grouped(self._joined(JoinGroups(groups=(), **early_options("all", **options)), groups=groups))

    @_options_by_name("key=lambda answer: answer.label, agree=3")
    def join_vote(
        self,
        *,
        key: Callable[[Any], object] | None = None,
        agree: float | None = None,
        lead: float | None = None,
        confidence: float | None = None,
        weights: Mapping[Any, float] | None = None,
        or_plurality: bool = False,
        **options: Unpack[EarlyOptions],
    ) -> Path[HeadT, OutT]:
        """Go on once enough answers agree: a majority of the launch, unless a threshold is given.

        Args:
            key: Maps an answer to what it votes for. By default, the answer itself.
            agree: Stop once one choice has this many votes.
            lead: Stop once one choice leads the next by this many votes.
            confidence: Stop once the leader is the true favourite with this probability, between 0.5 and 1.
                That measures agreement, not how often the winner is right; `quoral tune --max-error` bounds that.
            weights: The weight of each branch's vote, by step or name. The default is 1.
            or_plurality: If the threshold is not met, take the leading choice rather than fail.
            **options: `deadline` is the longest wait. `launch` starts `"all"` branches at once, or only
                `"as_needed"`. `hedge_after` is the wait before one more is started. `losers` says whether branches
                still running at the decision `"cancel"` or `"finish"`, and `grace` how long they get to finish.

        Raises:
            TypeError: An option is unknown or of the wrong type.
            ValueError: An option is out of range, or conflicts with another.
        """
        early = early_options("as_needed", **options)
        join = vote_join(early, key=key, agree=agree, lead=lead, confidence=confidence, or_plurality=or_plurality)
        return Path(self._joined(join, weights=checked_weights(weights)))

    @_options_by_name("score=count_passing_tests")
    def join_best(
        self, *, score: Scorer, enough: float | None = None, min: int = 1, **options: Unpack[EarlyOptions]
    ) -> Path[HeadT, OutT]:
        """Go on with the answer that has the highest score, and its `Ranking`. Ties go to the first listed.

        Args:
            score: A function, action or agent that gives a number for one accepted answer. Its first parameter is the
                answer, and the others bind by type.
            enough: The first answer with at least this score wins at once.
            min: With fewer scored answers, none of which is enough, the launch fails with `QuorumNotReachedError`.
            **options: `deadline` is the longest wait. `launch` starts `"all"` branches at once, or only
                `"as_needed"`. `hedge_after` is the wait before one more is started. `losers` says whether branches
                still running at the decision `"cancel"` or `"finish"`, and `grace` how long they get to finish.

        Raises:
            TypeError: An option is unknown or of the wrong type.
            ValueError: An option is out of range, or conflicts with another.
        """
        scorer = _scorer_of(score)
        join = best_join(scorer.name or "agent", enough, min, early_options("all", **options))
        return Path(self._joined(join, scorer=scorer))

    def _joined(
        self,
        join: Join,
        groups: tuple[s.Chain, ...] = (),
        weights: tuple[tuple[Any, float], ...] = (),
        scorer: Any = None,
    ) -> s.Chain:
        segment = s.Joined(caller_location(), self._fanout, self._accepted_by, join, groups, weights, scorer)
        return self.chain.plus(segment, [*(member.target for member in self._fanout.members), *groups])


class Joinable(Judged[HeadT, OutT]):
    """A launch that any join may follow."""

    _what_follows = f"a launch needs a join first: .join(), {_COUNTING_JOINS}"

    @_options_by_name('failures="skip"')
    def join(self, *, failures: Literal["fail", "skip"] = "fail") -> Path[HeadT, OutT]:
        """Wait for every branch. One whose last answer is rejected has failed.

        Args:
            failures: With `"fail"`, one failure cancels the rest and fails the launch. With `"skip"`, the flow goes
                on with the branches that worked.

        Raises:
            ValueError: `failures` is neither.
        """
        check_choice("failures", failures, ("fail", "skip"))
        return Path(self._joined(JoinAll(skips_failures=failures == "skip")))


class LaunchBuilder(Joinable[HeadT, OutT]):
    """Branches that need their join."""


class Revised(Joinable[HeadT, OutT]):
    """A launch in which an arbiter sends rejected answers back."""

    def accepted_by(self, arbiter: AnyArbiter, /, *, revisions: int | None = None) -> Revised[HeadT, OutT]:
        """Count only the answers that `arbiter` accepts too.

        Args:
            arbiter: An `@arbiter` function, an `Arbiter` or its class, a `ModelArbiter`, or `any_of(...)`.
            revisions: How often this arbiter may send a branch's answer back. By default its rejection is final.

        Raises:
            TypeError: `revisions` is not a whole number.
            ValueError: `revisions` is negative.
        """
        return Revised(self.chain, self._fanout, self._with_link(arbiter, revisions))


def target_of(call: str, given: object) -> Any:
    """A step as it is, or the chain of a sub-path."""
    if isinstance(given, Builder):
        return chains_of(call, (given,), type(None), "to(...), parallel(...), for_each(...) or finish(T)")[0]
    if isinstance(given, FunctionArbiter | ModelArbiter):
        hint = "an arbiter goes in .accepted_by(...)"
    elif isinstance(given, Router | ModelRouter):
        hint = "a router goes in .route(...)"
    elif is_step(given) and given is not START:
        return given
    elif isinstance(given, Copies | s.Listed):
        hint = "copies and optional branches go in .parallel(...)"
    elif isinstance(given, list | tuple):
        hint = "unpack it with *"
    else:
        hint = "mark a function with @action"
    raise TypeError(f"{call} takes a step or a sub-path, not {given!r}: {hint}")


def members_of(call: str, branches: tuple[object, ...]) -> tuple[s.Listed, ...]:
    if not branches:
        raise ValueError(f"{call} needs at least one branch")
    return tuple(_member(call, branch) for branch in branches)


def chains_of(call: str, paths: Iterable[object], head: type, beginning: str) -> tuple[s.Chain, ...]:
    """The chains of the paths that were given, all of which must begin with `head`."""
    chains = []
    for index, path in enumerate(paths):
        if isinstance(path, Judged):
            raise TypeError(f"{call} cannot take this path yet: {path._what_follows}")
        if isinstance(path, Builder) and isinstance(path.chain.head, head):
            chains.append(path.chain)
        elif path is not None or index == 0:
            found = "one that begins otherwise" if isinstance(path, Builder) else repr(path)
            raise TypeError(f"{call} takes a path that begins with {beginning}, not {found}")
    return tuple(chains)


def checked_type(call: str, annotation: object) -> object:
    if not is_annotation(annotation):
        raise TypeError(f"{call} takes a type, such as str or a model's class, not {annotation!r}")
    return annotation


def _scorer_of(given: Any) -> Any:
    if isinstance(given, Action | Agent | PydanticAgent) or (is_step(given) and not isinstance(given, Step)):
        return given
    if isinstance(given, Step) or not callable(given):
        raise TypeError(f"score takes a function, an action or an agent that gives a number, not {given!r}")
    return CodeStep(given, None)


def _member(call: str, branch: object) -> s.Listed:
    if isinstance(branch, s.Listed):
        return branch
    if isinstance(branch, Copies):
        return s.Listed(target_of(call, branch.branch), branch.count)
    return s.Listed(target_of(call, branch))


def _with_handler(chain: s.Chain, call: str, error: Catches, side_path: object) -> s.Chain:
    catches = error if isinstance(error, tuple) else (error,)
    if not catches or not all(isinstance(one, type) and issubclass(one, Exception) for one in catches):
        raise TypeError(f".{call} takes an exception class, or a tuple of them, first, not {error!r}")
    target = target_of(f".{call}", side_path)
    return chain.plus(s.OnError(caller_location(), catches, target, call == "on_join_error"), [target])


def _check_placement(placement: object) -> None:
    if placement is not None:
        check_choice("placement", placement, get_args(Placement))
