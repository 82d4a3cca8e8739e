"""Checks the options of a join as users write them, and gives the form that the rules read."""

import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal, get_args

from typing_extensions import TypedDict

from quoral.core.checks import check_count
from quoral.core.durations import check_duration
from quoral.core.joins import JoinQuorum, JoinVote, LaunchMode, Losers


class EarlyOptions(TypedDict, total=False):
    """The options of every join that may end before its branches do."""

    deadline: timedelta | None
    launch: Literal["all", "as_needed"] | None
    hedge_after: timedelta | None
    losers: Literal["cancel", "finish"]
    grace: timedelta | None


def early_options(
    default_launch: LaunchMode,
    *,
    deadline: timedelta | None = None,
    launch: LaunchMode | None = None,
    hedge_after: timedelta | None = None,
    losers: Losers = "cancel",
    grace: timedelta | None = None,
    **unknown: object,
) -> dict[str, Any]:
    """The fields of a `Join`. A hedge needs branches in reserve, so it implies launching as needed."""
    if unknown:
        raise TypeError(f"this join has no option {next(iter(unknown))}=")
    launch = launch or ("as_needed" if hedge_after is not None else default_launch)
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
    if min is None:
        raise TypeError("min takes a whole number, not None")
    check_count("min", min)
    check_count("max", max, least=min)
    return JoinQuorum(min=min, max=max or min, **early)


def vote_join(
    early: Mapping[str, Any],
    *,
    key: Callable[[Any], object] | None = None,
    agree: float | None = None,
    lead: float | None = None,
    confidence: float | None = None,
    weights: Mapping[str, float] | None = None,
    or_plurality: bool = False,
) -> JoinVote:
    thresholds = {"agree": agree, "lead": lead, "confidence": confidence}
    given = {option: value for option, value in thresholds.items() if value is not None}
    if len(given) > 1:
        raise ValueError(f"a vote stops by one rule, but got {' and '.join(f'{option}=' for option in given)}")
    for option, value in given.items():
        check_positive(option, value)
    if confidence is not None and not 0.5 < confidence < 1:
        raise ValueError(f"confidence must be above 0.5 and below 1, not {confidence}")
    if key is not None and not callable(key):
        raise TypeError(f"key takes a function of the answer, such as lambda answer: answer.label, not {key!r}")
    if not isinstance(or_plurality, bool):
        raise TypeError(f"or_plurality takes True or False, not {or_plurality!r}")
    return JoinVote(key=key, weights=checked_weights(weights), or_plurality=or_plurality, **given, **early)  # type: ignore[arg-type]


def checked_weights(weights: Mapping[Any, float] | None) -> tuple[tuple[Any, float], ...]:
    if weights is None:
        return ()
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights takes a dict from a branch to its weight, not {weights!r}")
    for weight in weights.values():
        check_positive("a weight", weight)
    return tuple(weights.items())


def check_positive(option: str, value: object) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{option} must be a number, not {value!r}")
    if not 0 < value < math.inf:
        raise ValueError(f"{option} must be above zero and finite, not {value}")


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{option} takes {' or '.join(map(repr, choices))}, not {value!r}")
