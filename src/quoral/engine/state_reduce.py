"""Finds a field's `Reducer` and applies it.

Every branch starts from the value at the launch, so folding their final values with `operator.add` would count
that value once for each branch. The fold takes each branch's contribution instead: the argument with which the
reducer leads from the value at the launch to the branch's.
"""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import is_dataclass
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic_core import from_json, to_json
from typing_extensions import is_typeddict
from typing_inspection.typing_objects import is_typealiastype

from quoral.core.codec import codec_for
from quoral.core.reducer import Reducer
from quoral.engine.state_patch import ABSENT
from quoral.engine.state_watch import members_of


def reducer_of(annotation: Any) -> Reducer | None:
    return next((note for note in _unwrap(annotation)[1] if isinstance(note, Reducer)), None)


def annotation_below(annotation: Any, key: str | int) -> Any:
    """The declared type of a field, a dict's values or a list's items, or `Any`."""
    bare = _unwrap(annotation)[0]
    cls = get_origin(bare) or bare
    if is_dataclass(cls) or is_typeddict(cls) or (isinstance(cls, type) and issubclass(cls, BaseModel)):
        return _field_types(cls).get(str(key), Any)
    arguments = get_args(bare)
    return arguments[-1] if arguments and cls not in (Union, UnionType) else Any


def reduce_writes(reducer: Reducer, annotation: Any, base: Any, written: Sequence[Any]) -> Any:
    """Combine the branches' values of one field. All values come and go as JSON trees."""
    codec = codec_for(annotation)
    start = ABSENT if base is ABSENT else codec.parse(to_json(base))
    merged, *others = (codec.parse(to_json(tree)) for tree in written)
    for value in others:
        merged = reducer.function(merged, _contribution(reducer, start, value))
    return from_json(codec.encode(merged)[1])


def _contribution(reducer: Reducer, start: Any, value: Any) -> Any:
    """The value itself, unless only its difference from `start`, or their ratio, explains it."""
    guesses: tuple[Callable[[Any, Any], Any], ...] = (lambda value, start: value, _difference, operator.truediv)
    for guess in guesses if start is not ABSENT else ():
        # A guess that the values or the reducer cannot take is just a wrong guess.
        with suppress(Exception):
            contribution = guess(value, start)
            if _is_close(reducer.function(deepcopy(start), deepcopy(contribution)), value):
                return contribution
    return value


def _difference(value: Any, start: Any) -> Any:
    if isinstance(value, str | bytes | list | tuple):
        return value[len(start) :] if value[: len(start)] == start else value
    members, old = members_of(value), members_of(start)
    if members is None or old is None:
        with suppress(TypeError):
            return value if isinstance(value, bool) else value - start
        return value
    difference = copy(value)
    assign = operator.setitem if isinstance(value, dict) else object.__setattr__
    for key in members.keys() & old.keys():
        assign(difference, key, _difference(members[key], old[key]))
    return difference


def _is_close(found: Any, expected: Any) -> bool:
    if isinstance(found, float) or isinstance(expected, float):
        return math.isclose(found, expected, rel_tol=1e-12, abs_tol=1e-15)
    if found == expected:
        return True
    ours, theirs = members_of(found), members_of(expected)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        return False
    return all(_is_close(ours[key], theirs[key]) for key in ours)


def _unwrap(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The type inside aliases, `Annotated` and `| None`, and the notes met on the way."""
    if is_typealiastype(annotation):
        return _unwrap(annotation.__value__)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        bare, notes = _unwrap(arguments[0])
        return bare, (*arguments[1:], *notes)
    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        return _unwrap(arguments[arguments[0] is NoneType])
    return annotation, ()


@lru_cache(maxsize=1024)
def _field_types(cls: Any) -> dict[str, Any]:
    if issubclass(cls, BaseModel):
        return {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
    return get_type_hints(cls, include_extras=True)
