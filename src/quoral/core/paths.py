"""Step paths: the stable name of each place in an execution. Only this module knows how one is spelled.

A path is the keys of the nodes above the place, joined by `/`. A launch adds the branch's position (`parallel/2/fit`),
a loop its round from 1, and a switch or router its case. A group or an error handler is beside its node, not below it
(`parallel#group-1/review`), and an arbiter is numbered below its branch (`parallel/2/#0`). The arbiters
of a revised answer go on counting. A revision is beside its agent (`parallel/2/fit#revision-1`), and a scorer is the
branch's last step (`parallel/2/tests#score`).
"""

import re
from collections.abc import Iterator, Mapping
from typing import NewType, TypeVar

T = TypeVar("T")

StepPath = NewType("StepPath", str)
ROOT = StepPath("")
"""The execution itself."""

_DIGITS = re.compile(r"([0-9]+)")
_REVISION = re.compile(r"(.*)#revision-([0-9]+)", re.DOTALL)


def below(path: StepPath, key: str | int) -> StepPath:
    return f"{path}/{key}" if path else f"{key}"  # type: ignore[return-value]  # Calling `StepPath` would double its cost.


def beside(path: StepPath, key: str) -> StepPath:
    return StepPath(f"{path}#{key}")


def arbiter_below(branch: StepPath, position: int) -> StepPath:
    return StepPath(f"{branch}/#{position}")


def arbiter_around(path: StepPath) -> StepPath | None:
    """The arbiter that `path` is, or is a part of."""
    branch, is_arbiter, rest = path.partition("/#")
    return StepPath(f"{branch}/#{rest.partition('/')[0]}") if is_arbiter else None


def revision_beside(agent: StepPath, number: int) -> StepPath:
    """Where an agent gives its answer after `number` rejections."""
    return beside(agent, f"revision-{number}") if number else agent


def split_revision(path: StepPath) -> tuple[StepPath, int]:
    """The path of the agent that the step at `path` revises, and which revision it is. Any other is its own, and 0."""
    found = _REVISION.fullmatch(path)
    return (path, 0) if found is None else (StepPath(found[1]), int(found[2]))


def scorer_key(name: str) -> str:
    return f"{name}#score"


def is_scorer(path: StepPath) -> bool:
    return path.endswith(scorer_key(""))


def is_judging(branch: StepPath, path: StepPath) -> bool:
    """Whether `path` is `branch` itself, or one of its own arbiters, or its scorer."""
    above, key = split(path)
    return path == branch or (above == branch and (key.startswith("#") or is_scorer(path)))


def split(path: StepPath) -> tuple[StepPath, str]:
    """The path above, and the last key."""
    parent, _, key = path.rpartition("/")
    return StepPath(parent), key


def relative_to(path: StepPath, outer: StepPath) -> StepPath | None:
    """The keys of `path` below `outer`, or `None` if it is not below it."""
    prefix = below(outer, "")
    return StepPath(path.removeprefix(prefix)) if path.startswith(prefix) else None


def step_name(path: StepPath) -> str:
    """The last key, without the number that tells repeated uses of one step apart."""
    return split(path)[1].partition("#")[0]


def prefixes(path: StepPath) -> Iterator[StepPath]:
    """`a/b/c`, `a/b`, `a`, then `ROOT`."""
    while path:
        yield path
        path = StepPath(path.rpartition("/")[0])
    yield ROOT


def nearest(places: Mapping[StepPath, T], path: StepPath) -> T | None:
    """What `places` holds at `path`, or else at the closest path above it."""
    while path:
        if path in places:
            return places[path]
        path = StepPath(path.rpartition("/")[0])
    return None


def branches_above(launches: Mapping[StepPath, T], path: StepPath) -> Iterator[tuple[T, int]]:
    """Each of `launches` that holds `path`, innermost first, with the position of the branch that it is in."""
    while path:
        path, key = split(path)
        if path in launches:
            yield launches[path], int(key)


def natural_order(path: StepPath) -> list[list[str | int]]:
    """A sort key that puts branch 2 before branch 10."""
    return [
        [int(piece) if position % 2 else piece for position, piece in enumerate(_DIGITS.split(segment))]
        for segment in path.split("/")
    ]
