"""Values that Quoral hands to steps, and that arbiters and routers hand back."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec import Struct

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Answer(Generic[T_co]):
    """A value with its provenance. Bind `Answer[T]` or `list[Answer[T]]` in place of `T` or `list[T]`."""

    value: T_co
    producer: str
    """The name of the step that gave it, or `"start"`."""
    copy_number: int = 1
    item_index: int | None = None


@dataclass(frozen=True)
class Failure:
    """A branch that failed. Steps after a join that went on without it can bind `list[Failure]`."""

    step: str
    index: int
    """The branch's position in its launch, from 0."""
    error: str
    """The name of the class of what the step raised."""
    message: str


@dataclass(frozen=True)
class Vote(Generic[T_co]):
    """The outcome of a vote."""

    answer: T_co
    """The winning key's first answer in listed order."""
    key: Any
    tally: dict[Any, float]
    """The weight behind each key, highest first."""
    abstained: int
    is_plurality: bool
    """Whether the leader was taken although it had not met the rule."""


@dataclass(frozen=True)
class Ranking(Generic[T_co]):
    """The outcome of `.join_best` or `best`."""

    answer: T_co
    """The answer with the highest score; of tied ones, the first listed."""
    score: float
    scores: list[float | None]
    """The score of each branch, in listed order. `None` if it had no answer that counted."""


class Reject(Struct, frozen=True):
    """An arbiter's "no", with the reason."""

    reason: str


class Veto(Struct, frozen=True):
    """An arbiter's "no" that fails the whole launch at once."""

    reason: str


class Choice(Struct, frozen=True):
    """A router's route, and the names of that route's optional branches that should run."""

    route: str
    optional: Collection[str] = ()
