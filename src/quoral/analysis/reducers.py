"""Finds the reducers of a state for which no join could tell what a branch contributed."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, get_args, get_origin

from typing_inspection.typing_objects import is_typealiastype

from quoral.core.encoding.classes import has_fields
from quoral.core.field_types import field_types
from quoral.core.inverses import inverse_of
from quoral.core.reducer import Reducer

REDUCER_ADVICE = "pass associative=True if the function is, or else contribution=lambda value, start: ..."


def reducer_problems(annotation: Any, place: str = "state", seen: set[Any] | None = None) -> Iterator[str]:
    """One message for each such reducer, at any depth."""
    seen = set() if seen is None else seen
    cls, members = get_origin(annotation) or annotation, [(place, each) for each in get_args(annotation)]
    if isinstance(annotation, Reducer):
        if not (annotation.associative or annotation.contribution or inverse_of(annotation.function)):
            yield f"a join cannot tell what each branch contributed to {place} under {annotation!r}"
    elif is_typealiastype(cls) and cls not in seen:
        seen.add(cls)
        members.append((place, cls.__value__))
    elif cls is not Annotated and isinstance(cls, type) and has_fields(cls) and cls not in seen:
        seen.add(cls)
        with suppress(NameError):  # A join that needs this field's reducer reports the name.
            members += [(f"{place}.{name}", each) for name, each in field_types(cls).items()]
    for below, member in members:
        yield from reducer_problems(member, below, seen)
