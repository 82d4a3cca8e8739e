"""Checks the options of a join as users write them, and gives the form that the rules read."""

import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal, Unpack, get_args

from typing_extensions import TypedDict

from quoral.core.checks import check_count
from quoral.core.durations import check_duration
from quoral.core.joins import JoinBest, JoinQuorum, JoinVote, LaunchMode, Losers
from quoral.flow.checks import check_bound, check_choice, check_positive, check_type


class EarlyOptions(TypedDict, total=False):
    """The options of every join that may end before its branches do."""

    deadline: timedelta | None
    launch: Literal["all", "as_needed"] | None
    hedge_after: timedelta | None
    losers: Literal["cancel", "finish"]
    grace: timedelta | None


def early_options(default_launch: LaunchMode, **options: Unpack[EarlyOptions]) -> dict[str, Any]:
    """The fields of a `Join`. A hedge needs branches in reserve, so it implies launching as needed."""
    if unknown := [option for option in options if option not in EarlyOptions.__optional_keys__]:
        raise TypeError(f"this join has no option {unknown[0]}=")
    deadline, hedge_after, grace = options.get("deadline"), options.get("hedge_after"), options.get("grace")
    launch = options.get("launch") or ("as_needed" if hedge_after is not None else default_launch)
    losers = options.get("losers", "cancel")
    check_choice("launch", launch, get_args(LaunchMode))
    check_choice("losers", losers, get_args(Losers))
    durations = {"deadline": deadline, "hedge_after": hedge_after, "grace": grace}
    for option, value in durations.items():
        check_duration(option, value)
    if hedge_after and launch == "all":
        raise ValueError('hedge_after= starts a branch that was held back, and launch="all" holds none back')
    if hedge_after and deadline and hedge_after >= deadline:
        raise ValueError("hedge_after must be shorter than the deadline, or no hedge could ever start")
    if grace and losers != "finish":
        raise ValueError('grace= is how long losers may run on, so it needs losers="finish"')
    if deadline and launch == "as_needed":
        durations["hedge_after"] = hedge_after or deadline / 2
    given = {option: value.total_seconds() for option, value in durations.items() if value}
    return {"launch": launch, "losers": losers, **given}


def quorum_join(min: int, max: int | None, early: Mapping[str, Any]) -> JoinQuorum:
    check_bound("min", min)
    check_count("max", max, least=min)
    return JoinQuorum(min=min, max=max or min, **early)


def best_join(scorer: str, enough: float | None, min: int, early: Mapping[str, Any]) -> JoinBest:
    check_bound("min", min)
    if enough is not None:
        if not isinstance(enough, int | float) or isinstance(enough, bool):
            raise TypeError(f"enough takes the score that wins at once, not {enough!r}")
        if not math.isfinite(enough):
            raise ValueError(f"enough must be finite, not {enough}; leave it out to wait for every answer")
    return JoinBest(scorer=scorer, enough=None if enough is None else float(enough), min=min, **early)


def vote_join(
    early: Mapping[str, Any],
    *,
    key: Callable[[Any], object] | None = None,
    weights: Mapping[str, float] | None = None,
    or_plurality: bool = False,
    **thresholds: float | None,
) -> JoinVote:
    """`thresholds` are `agree`, `lead` and `confidence`, of which at most one may be set."""
    given = {option: value for option, value in thresholds.items() if value is not None}
    if len(given) > 1:
        raise ValueError(f"a vote stops by one rule, but got {' and '.join(f'{option}=' for option in given)}")
    for option, value in given.items():
        check_positive(option, value)
    if (confidence := given.get("confidence")) and not 0.5 < confidence < 1:
        raise ValueError(f"confidence must be above 0.5 and below 1, not {confidence}")
    check_type("key", key, Callable | None, "a function of the answer, such as lambda answer: answer.label")
    check_type("or_plurality", or_plurality, bool, "True or False")
    return JoinVote(key=key, weights=checked_weights(weights), or_plurality=or_plurality, **given, **early)  # type: ignore[arg-type]


def checked_weights(weights: Mapping[Any, float] | None) -> tuple[tuple[Any, float], ...]:
    if weights is None:
        return ()
    check_type("weights", weights, Mapping, "a dict from a branch to its weight")
    for weight in weights.values():
        check_positive("a weight", weight)
    return tuple(weights.items())
