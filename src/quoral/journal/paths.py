"""Reading step paths: what lies above a path, and the order in which people list paths."""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")
_DIGITS = re.compile(r"([0-9]+)")


def nearest(places: Mapping[str, T], path: str) -> T | None:
    """What `places` holds at `path`, or else at the closest path above it."""
    while path:
        if (found := places.get(path)) is not None:
            return found
        path = path.rpartition("/")[0]
    return None


def natural_order(path: str) -> list[list[str | int]]:
    """A sort key that puts branch 2 before branch 10."""
    return [
        [int(piece) if position % 2 else piece for position, piece in enumerate(_DIGITS.split(segment))]
        for segment in path.split("/")
    ]
