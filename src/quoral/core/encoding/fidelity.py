"""Keeps what `==` does not compare, and Pydantic's JSON therefore loses unnoticed.

A `Counter` equals a `dict`, a time in a zone equals the same time at a fixed offset, and a model equals one that was
given its defaults explicitly. The next step can tell each pair apart, so the codec must too.
"""

import marshal
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from copy import copy as shallow_copy
from datetime import datetime, time
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from quoral.core.encoding.equality import SCALARS, parts_of
from quoral.core.encoding.scalars import has_changing_offset
from quoral.core.encoding.stored import UnsetFields

_SPECIAL_DICTS = (Counter, OrderedDict, defaultdict)


def is_builtin(value: Any) -> bool:
    """Whether `value` holds only built-in types. `marshal` refuses all others, and is far faster than a loop."""
    try:
        marshal.dumps(value, 2)
    except ValueError:
        return False
    return True


def with_dict_types(given: Any, valid: Any) -> Any:
    """`valid`, with each `Counter`, `OrderedDict` and `defaultdict` of `given` that validation made a plain dict."""
    if given is valid:
        return valid
    if type(valid) in (list, tuple) and isinstance(given, list | tuple) and len(given) == len(valid):
        return type(valid)(map(with_dict_types, given, valid))
    if type(valid) is not dict or not isinstance(given, dict):
        return valid
    restored: dict[Any, Any] = shallow_copy(given) if isinstance(given, _SPECIAL_DICTS) else {}
    restored.clear()
    for key, member in valid.items():
        restored[key] = with_dict_types(given.get(key), member)
    return restored


def match_copy(value: Any, copy: Any, unset: UnsetFields, path: tuple[Any, ...] = ()) -> bool:
    """Whether `copy`, which equals `value`, can stand in for it.

    Marks the fields of `copy` that are unset in `value`, and adds them to `unset`.
    """
    members: Iterable[tuple[Any, Any]]
    cls = type(value)
    if cls is list or cls is dict:
        if is_builtin(value):
            return True
    elif hasattr(cls, "__pydantic_fields_set__"):
        held, given = value.__dict__, value.__pydantic_fields_set__
        if not given.issuperset(held) and (names := [name for name in cls.__pydantic_fields__ if name not in given]):
            copy.__pydantic_fields_set__.difference_update(names)
            unset.append((path, names))
        if not value.__pydantic_extra__ and SCALARS.issuperset(map(type, held.values())):
            return True
    elif isinstance(value, datetime | time):
        return not isinstance(value.tzinfo, ZoneInfo) and not value.fold and not has_changing_offset(value)
    elif isinstance(value, set | frozenset):  # Its members have no position to match them by.
        return is_builtin(value) or all(isinstance(member, Enum) for member in (*value, *copy))
    elif isinstance(value, (Enum, deque, *_SPECIAL_DICTS)) and (
        cls is not type(copy)
        or any(getattr(value, name, None) != getattr(copy, name, None) for name in ("default_factory", "maxlen"))
    ):
        return False
    if isinstance(value, dict):
        unset_in_keys: UnsetFields = []
        if list(value) != list(copy) or not match_copy(list(value), list(copy), unset_in_keys) or unset_in_keys:
            return False
        members, copies = enumerate(value.values()), list(copy.values())
    elif cls is list:
        members, copies = enumerate(value), copy
    else:
        members, copies = (parts_of(value) or {}).items(), parts_of(copy)  # type: ignore[assignment]
    for key, member in members:
        if type(member) not in SCALARS and not match_copy(member, copies[key], unset, (*path, key)):
            return False
    return True


def mark_unset(value: Any, unset: UnsetFields) -> Any:
    """Mark again the fields that `match_copy` found. A field that the type no longer has is skipped."""
    positions: dict[int, Any] = {}
    for path, names in unset:
        with suppress(LookupError, TypeError):
            model = value
            for key in path:
                if id(model) not in positions:
                    positions[id(model)] = list(model.values()) if isinstance(model, dict) else parts_of(model)
                model = positions[id(model)][key]
            if isinstance(model, BaseModel):
                model.__pydantic_fields_set__.difference_update(names)
    return value
