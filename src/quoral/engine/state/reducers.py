"""Finds a field's `Reducer` and applies it."""

from collections.abc import Sequence, Set
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from typing_inspection.typing_objects import is_typealiastype

from quoral.core.encoding.classes import has_fields
from quoral.core.encoding.codec import Codec, codec_for
from quoral.core.field_types import field_types
from quoral.core.inverses import unites
from quoral.core.reducer import Reducer
from quoral.engine.state.contributions import combine
from quoral.engine.state.patch import ABSENT, child_of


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


def reduce_writes(
    reducer: Reducer, codec: Codec, annotation: Any, base: Any, written: Sequence[tuple[Any, Set[str | int]]]
) -> Any:
    """Combine the branches' values of one field, each given with the keys of it that the branch wrote.

    All values come and go as trees of the state's `codec`.
    """
    start = ABSENT if base is ABSENT else codec.from_tree(base)
    is_by_key = isinstance(start, dict) and reducer.contribution is None and unites(reducer.function)
    branches = []
    for tree, keys in written:
        # A key that was written counts as new, so that it is contributed even if it has its old value.
        same = {key for key in keys if is_by_key and key in base and child_of(tree, key) == base[key]}
        own = codec.from_tree({key: part for key, part in base.items() if key not in same}) if same else start
        branches.append((own, codec.from_tree(tree)))
    merged = combine(reducer, branches)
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
