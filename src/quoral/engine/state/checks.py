"""Holds the state to its type. Its own validators see each write, but what they return is not kept."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError

from quoral.core.encoding.classes import field_names
from quoral.core.encoding.codec import Codec, CodecError, explain
from quoral.core.encoding.schemas import has_own_validators
from quoral.engine.state.patch import Edit


def checked_tree(codec: Codec, value: Any) -> Any:
    """The tree of a state whose fields all have their types. Raises `CodecError`."""
    try:
        codec.check(value)
    except CodecError:
        value = codec.encode(value)[2]  # A NumPy number, or the text of an enum, still reads back equal.
    tree = codec.to_tree(value)
    codec.tree_json(tree)
    return tree


def check_writes(codec: Codec, make_tree: Callable[[], Any], edits: Iterable[Edit]) -> None:
    """Raise `CodecError` if a validator of the state's class refuses a field that `edits` wrote."""
    if not _is_guarded(codec):
        return
    tree = make_tree()
    state, written = codec.from_tree(tree), {path[0] for _, path, _ in edits if path}
    for name in (name for name in field_names(codec.annotation) if name in written):
        # A validator that expects raw input, and breaks on its own output, has refused nothing.
        with suppress(AttributeError, TypeError):
            try:
                codec.whole.validator.validate_assignment(codec.from_tree(tree), name, getattr(state, name))
            except ValidationError as error:
                if not error.errors()[0]["type"].startswith("frozen"):
                    raise CodecError(f"this {codec.name} is not valid: {explain(error)}") from None


def validates_assignments(codec: Codec) -> bool:
    return bool(getattr(codec.annotation, "model_config", {}).get("validate_assignment"))


@lru_cache(maxsize=1024)
def _is_guarded(codec: Codec) -> bool:
    cls = codec.annotation
    has_fields = isinstance(cls, type) and (issubclass(cls, BaseModel) or is_dataclass(cls))
    return has_fields and has_own_validators(codec.whole.core_schema)
