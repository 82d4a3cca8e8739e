"""Finds the parts of a value that a user's validator guards, such as each item of a `list[Percent]`."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import ValidationError, core_schema

from quoral.core.encoding.equality import is_same
from quoral.core.encoding.schemas import Schema, checker_of, user_function

_Part = tuple[list[Any], Any]
"""The validators that guard a part, and the part."""
_NOT_SCHEMAS = ("default", "metadata", "serialization")


def is_taken_from(schema: Schema, value: Any, sources: Iterable[tuple[Schema, Any]]) -> bool:
    """Whether each guarded part of `value` is a part of one of `sources`, under the same validators."""
    wanted = _Finder(schema).parts_of(value, is_deep=False)
    if not wanted:
        return False
    finders: dict[int, _Finder] = {}
    known: defaultdict[str, list[_Part]] = defaultdict(list)
    for source_schema, source in sources:
        if id(source_schema) not in finders:
            finders[id(source_schema)] = _Finder(source_schema)
        for is_deep in (False, True):  # One looks inside guarded containers, and the other inside instances.
            for guards, part in finders[id(source_schema)].parts_of(source, is_deep=is_deep):
                known[repr(part)].append((guards, part))
    return all(
        any(guards == others and is_same(part, other) for others, other in known[repr(part)]) for guards, part in wanted
    )


class _Finder:
    """Checks values of one type, and notes what each of its validators would have been given."""

    def __init__(self, schema: Schema) -> None:
        self._found: list[_Part] = []
        noting = self._noting(schema)
        self._checkers = {is_deep: checker_of(noting, is_deep=is_deep) for is_deep in (False, True)}

    def parts_of(self, value: Any, *, is_deep: bool) -> list[_Part]:
        """The guarded parts of `value`, or none if it is not of the type."""
        self._found = []
        with suppress(ValidationError):
            self._checkers[is_deep].validate_python(value, strict=True)
            return self._found
        return []

    def _note(self, guards: list[Any], part: Any) -> Any:
        self._found.append((guards, part))
        return part

    def _noting(self, node: Any, *, is_in_chain: bool = False) -> Any:
        """`node` with a call of `_note` around each chain of validators."""
        if type(node) in (list, tuple):
            return type(node)(self._noting(each) for each in node)
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("type"), str):  # Fields, by name.
            return {name: self._noting(field) for name, field in node.items()}
        guards = _chain(node)
        copy = {
            key: below if key in _NOT_SCHEMAS else self._noting(below, is_in_chain=bool(guards))
            for key, below in node.items()
        }
        if is_in_chain or not guards:
            return copy
        ref = copy.pop("ref", None)
        return core_schema.no_info_after_validator_function(partial(self._note, guards), copy, ref=ref)


def _chain(node: Schema) -> list[Any]:
    """The validator at `node`, and those right below it."""
    function = user_function(node)
    return [function, *_chain(node.get("schema", {}))] if function else []
