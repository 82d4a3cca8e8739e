"""Reads annotations: which types a value may have, and what a parameter asks for.

A *variant* is one member of a union in canonical form, so that two spellings of a type are equal. A *label* is
one value of a `Literal`, an enum or a `bool`.
"""

import ast
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum, Flag
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import Struct
from typing_inspection.typing_objects import is_typealiastype

from quoral.core.context import Context
from quoral.core.encoding.codec import type_name, variants_of
from quoral.core.values import Answer
from quoral.flow.functions import MISSING as MISSING
from quoral.flow.functions import fixed_keywords, resolve
from quoral.flow.steps import From

Variants = frozenset[Any]
NONE: Variants = frozenset({NoneType})


class Need(Struct, frozen=True):
    """What one parameter, input or finish asks of the scope."""

    label: str
    declared: Any
    variants: Variants
    """Without `None`."""
    is_optional: bool
    form: Literal["value", "answer", "answers", "context"]
    producer: Any
    """The step that `From` names."""


class Parameter(Struct, frozen=True):
    declaration: inspect.Parameter
    need: Need | None
    """`None` if it has no annotation."""


class Signature(Struct, frozen=True):
    parameters: tuple[Parameter, ...]
    returns: Any


def canonical(annotation: Any, open_aliases: tuple[Any, ...] = ()) -> Any:
    """`annotation` without its aliases and its `Annotated` notes. A `NewType` stays itself."""
    origin: Any = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation is None:
        return NoneType
    if is_typealiastype(annotation) and annotation not in open_aliases:
        return canonical(annotation.__value__, (*open_aliases, annotation))
    if origin is Annotated:
        return canonical(arguments[0], open_aliases)
    if origin in (Union, UnionType):
        return union_of(canonical(argument, open_aliases) for argument in arguments)
    if origin in (list, set, frozenset, dict, tuple):
        return origin[tuple(canonical(argument, open_aliases) for argument in arguments)] if arguments else origin
    return annotation


def variants_in(annotation: Any) -> Variants:
    return frozenset(variants_of(canonical(annotation)))


def union_of(annotations: Iterable[Any]) -> Any:
    members = tuple(annotations)
    return members[0] if len(members) == 1 else Union[members]  # noqa: UP007


def list_of(annotations: Iterable[Any]) -> Any:
    return list[union_of(annotations)]  # type: ignore[misc]


def element_of(annotation: Any) -> Any:
    """The type of a list's items, with its notes kept, or `MISSING` if `annotation` is not a list."""
    if is_typealiastype(annotation):
        return element_of(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return element_of(get_args(annotation)[0])
    if (get_origin(annotation) or annotation) is not list:
        return MISSING
    return next(iter(get_args(annotation)), Any)


def classes_in(annotation: Any) -> Iterator[Any]:
    """Everything that `annotation` mentions by name."""
    origin: Any = get_origin(annotation)
    if origin not in (Union, UnionType) and hasattr(named := origin or annotation, "__name__"):
        yield named
    for argument in () if origin is Literal else get_args(annotation):
        yield from classes_in(argument)


def names_of(variants: Iterable[Any]) -> str:
    return " | ".join(sorted(map(type_name, variants), key=lambda name: (name == "None", name)))


def need_of(label: str, annotation: Any) -> Need:
    declared, producer = _split_marker(annotation)
    variants = variants_in(declared)
    wanted = variants - NONE
    form: Any = "value"
    only = next(iter(wanted)) if len(wanted) == 1 else None
    if is_generic(only, Context):
        form = "context"
    elif is_generic(only, Answer):
        form, wanted = "answer", variants_in(_first_argument(only)) - NONE
    elif is_generic(element_of(only), Answer):
        form, wanted = "answers", frozenset({list_of([canonical(_first_argument(element_of(only)))])})
    return Need(label, declared, wanted, NoneType in variants, form, producer)


def signature_of(function: Callable[..., Any], local_names: Mapping[str, Any]) -> Signature:
    """Raises whatever reading a string annotation raises."""
    declared = inspect.signature(function)
    parameters = (
        Parameter(one, parameter_need(function, one, local_names)) for one in named_parameters(function, declared)
    )
    return Signature(tuple(parameters), resolve(function, declared.return_annotation, local_names))


def named_parameters(function: Callable[..., Any], declared: inspect.Signature) -> list[inspect.Parameter]:
    """Those of `declared` that have a name. One that a partial has filled loses its annotation."""
    fixed = fixed_keywords(function)
    named = (one for one in declared.parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
    return [one.replace(annotation=MISSING) if one.name in fixed else one for one in named]


def parameter_need(
    function: Callable[..., Any], parameter: inspect.Parameter, local_names: Mapping[str, Any]
) -> Need | None:
    """`None` if it has no annotation. The arguments of `Context[...]` are for type checkers, and need not resolve."""
    written = parameter.annotation
    if written is MISSING:
        return None
    try:
        hint = resolve(function, written, local_names)
    except Exception:
        hint = resolve(function, _without_arguments(written), local_names)
        if need_of("", hint).form != "context":
            raise
    return need_of(f"parameter {parameter.name}", hint)


def _without_arguments(written: Any) -> Any:
    """`Context` for `Context[Deps]`, with or without `| None`."""
    if not isinstance(written, str):
        generic = get_args(written)[0] if get_origin(written) in (Union, UnionType) else written
        return get_origin(generic) or generic
    node = ast.parse(written, mode="eval").body
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return _without_arguments(node.value)
    node = node.left if isinstance(node, ast.BinOp) else node
    return ast.unparse(node.value if isinstance(node, ast.Subscript) else node)


def _split_marker(annotation: Any) -> tuple[Any, Any]:
    """`annotation` without its `From`, which may be outside or inside an optional, and the step it named."""
    origin: Any = get_origin(annotation)
    if origin in (Union, UnionType):
        parts = [_split_marker(argument) for argument in get_args(annotation)]
        named = [producer for _, producer in parts if producer is not None]
        return (union_of(part for part, _ in parts), named[0]) if named else (annotation, None)
    if origin is not Annotated:
        return annotation, None
    bare, *notes = get_args(annotation)
    others = [note for note in notes if not isinstance(note, From)]
    producer = next((note.step for note in notes if isinstance(note, From)), None)
    return (Annotated[(bare, *others)] if others else bare), producer


def is_generic(annotation: Any, generic: Any) -> bool:
    return (get_origin(annotation) or annotation) is generic


def _first_argument(annotation: Any) -> Any:
    return next(iter(get_args(annotation)), Any)


def labels_of(variant: Any) -> tuple[Any, ...]:
    """Every value of a type that lists its values, and nothing for any other."""
    if get_origin(variant) is Literal:
        return get_args(variant)
    if variant is bool:
        return True, False
    is_enum = isinstance(variant, type) and issubclass(variant, Enum) and not issubclass(variant, Flag)
    return tuple(variant) if is_enum else ()


def outcomes_of(*variants: Any) -> Variants:
    """The finest things that a case can ask for: a `Literal` for each label, and other variants whole."""
    return frozenset(one for variant in variants for one in [*map(_literal, labels_of(variant))] or [variant])


def _literal(label: Any) -> Any:
    return Literal[label]
