"""Finds a field's `Reducer` and applies it."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from typing_inspection.typing_objects import is_typealiastype

from quoral.core.encoding.classes import has_fields
from quoral.core.encoding.codec import Codec, codec_for
from quoral.core.field_types import field_types
from quoral.core.reducer import Reducer
from quoral.engine.state.contributions import combine
from quoral.engine.state.patch import ABSENT


def reducer_of(annotation: Any) -> Reducer | None:
    return next((note for note in _unwrap(annotation)[1] if isinstance(note, Reducer)), None)


def annotation_below(annotation: Any, key: str | int) -> Any:
    """The declared type of a field, a dict's values or a list's items, or `Any`."""
    bare = _unwrap(annotation)[0]
    cls = get_origin(bare) or bare
    if has_fields(cls):
        return field_types(cls).get(str(key), Any)
    arguments = get_args(bare)
    return arguments[-1] if arguments and cls not in (Union, UnionType) else Any


def reduce_writes(reducer: Reducer, codec: Codec, annotation: Any, base: Any, written: Sequence[Any]) -> Any:
    """Combine the branches' values of one field. All values come and go as trees of the state's `codec`."""
    start = ABSENT if base is ABSENT else codec.from_tree(base)
    merged = combine(reducer, start, [codec.from_tree(tree) for tree in written])
    field = codec_for(annotation)
    return codec.to_tree(field.validate(field.validated(merged)))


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
