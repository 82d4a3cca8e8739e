"""Values to JSON and back. A value reads back equal to what was written, or the write fails.

A union is stored with the index of its variant, so two variants of one shape stay apart. Variants are
sorted by name, which makes the index independent of how the union was spelled.
"""

from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Literal, Union, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from typing_extensions import is_typeddict
from typing_inspection.typing_objects import is_typealiastype

MAX_VALUE_BYTES = 64 * 2**20
_BARE_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class CodecError(ValueError):
    """A value does not fit its type or cannot be stored. The message never quotes the value."""


class Codec:
    """Validates, writes and reads the values of one annotation. Get one from `codec_for`."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.name = type_name(annotation)
        self.variants = variants_of(annotation)
        self.adapters = tuple(_adapter(variant) for variant in self.variants)
        self._literals = [index for index, variant in enumerate(self.variants) if get_origin(variant) is Literal]

    def encode(self, value: object) -> tuple[int, bytes, Any]:
        """Give the variant, the JSON, and the copy that was read back from it."""
        variant = self._variant(value) if len(self.adapters) > 1 else 0
        adapter = self.adapters[variant]
        try:
            valid = adapter.validator.validate_python(value)
        except ValidationError as error:
            raise CodecError(f"expected {self.name}, got {type(value).__name__}: {explain(error)}") from None
        try:
            data = adapter.serializer.to_json(valid, by_alias=False, round_trip=True, warnings=False)
            if len(data) > MAX_VALUE_BYTES:
                raise ValueError(f"it takes {len(data):,} bytes, and the limit is {MAX_VALUE_BYTES:,}")
            copy = adapter.validator.validate_json(data, by_alias=False, by_name=True)
            if copy != valid:
                raise ValueError(
                    "it reads back different. Look for a subclass of the declared type, a secret, an excluded "
                    "or private field, a NaN, or a field whose type does not say what it holds"
                )
        except (ValueError, TypeError) as error:
            reason = f"it does not read back: {explain(error)}" if isinstance(error, ValidationError) else error
            raise CodecError(f"this {self.name} cannot be stored as JSON: {reason}") from None
        return variant, data, copy

    def decode(self, data: bytes, variant: int = 0) -> Any:
        """Read what `encode` wrote."""
        try:
            return self.adapters[variant].validator.validate_json(data, by_alias=False, by_name=True)
        except ValidationError as error:
            raise CodecError(f"a stored {self.name} no longer validates: {explain(error)}") from None

    def parse(self, data: str | bytes) -> Any:
        """Validate JSON that came from outside, such as a file or a person's answer."""
        try:
            return self.whole.validate_json(data, by_name=True)
        except ValidationError as error:
            raise CodecError(f"expected {self.name}: {explain(error)}") from None

    @cached_property
    def whole(self) -> TypeAdapter[Any]:
        """The adapter of the annotation as written, with all of its variants."""
        return self.adapters[0] if len(self.adapters) == 1 else _adapter(self.annotation)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return self.whole.json_schema()

    def fits(self, value: object, *, strict: bool) -> bool:
        return any(adapter.validator.isinstance_python(value, strict=strict) for adapter in self.adapters)

    def _variant(self, value: object) -> int:
        """The narrowest variant that holds `value` as it is, or else as Pydantic would convert it."""
        if not self._literals and type(value) in self.variants:
            return self.variants.index(type(value))
        index = self._holding(value)
        if index is None:
            with suppress(ValidationError):
                index = self._holding(self.whole.validate_python(value))
        if index is None:
            raise CodecError(f"expected {self.name}, got {type(value).__name__}")
        return index

    def _holding(self, value: object) -> int | None:
        exact = [self.variants.index(type(value))] if type(value) in self.variants else []
        for index in (*self._literals, *exact, *range(len(self.adapters))):
            with suppress(ValidationError):
                if self.adapters[index].validator.validate_python(value, strict=True) == value:
                    return index
        return None


def codec_for(annotation: Any) -> Codec:
    """The codec of `annotation`, built once. Raises Pydantic's error if it has no schema."""
    try:
        hash(annotation)
    except TypeError:
        return Codec(annotation)
    return _cached_codec(annotation)


_cached_codec = lru_cache(maxsize=4096)(Codec)


def variants_of(annotation: Any) -> tuple[Any, ...]:
    """The members of a union in their stored order, or the annotation alone."""
    is_plain_alias = is_typealiastype(annotation) and not _refers_back(annotation.__value__, {annotation})
    bare = annotation.__value__ if is_plain_alias else annotation
    if get_origin(bare) is Annotated and _is_discriminated(bare):
        bare = get_args(bare)[0]
    if get_origin(bare) not in (Union, UnionType):
        return (NoneType if annotation is None else annotation,)
    members = [variant for member in get_args(bare) for variant in variants_of(member)]
    return tuple(sorted(members, key=lambda member: (member is NoneType, type_name(member), repr(member))))


def type_name(annotation: Any) -> str:
    """An annotation as a user would write it, without module names."""
    origin = cast(object, get_origin(annotation))
    arguments = get_args(annotation)
    if annotation is None or annotation is NoneType:
        return "None"
    if origin is Annotated:
        return type_name(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(map(type_name, variants_of(annotation)))
    if origin is Literal:
        return f"Literal[{', '.join(sorted(map(repr, arguments)))}]"
    if origin is not None and arguments:
        return f"{type_name(origin)}[{', '.join(map(type_name, arguments))}]"
    return "..." if annotation is ... else str(getattr(annotation, "__name__", annotation))


def explain(error: ValidationError, *, most: int = 5) -> str:
    """Pydantic's findings on one line, without the values."""
    findings = [
        f"{'.'.join(map(str, found['loc']))}: {found['msg']}" if found["loc"] else found["msg"]
        for found in error.errors(include_url=False, include_input=False)[:most]
    ]
    more = error.error_count() - most
    return "; ".join(findings) + (f"; and {more} more" if more > 0 else "")


def _refers_back(annotation: Any, aliases: set[Any]) -> bool:
    """Whether an alias's value is recursive, in which case its members have no meaning apart from it."""
    if is_typealiastype(annotation):
        return annotation in aliases or _refers_back(annotation.__value__, {*aliases, annotation})
    if get_origin(annotation) is Literal:
        return False
    parts = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    return isinstance(annotation, str | ForwardRef) or any(_refers_back(part, aliases) for part in parts)


def _is_discriminated(annotation: Any) -> bool:
    return any(getattr(note, "discriminator", None) for note in get_args(annotation)[1:])


def _adapter(annotation: Any) -> TypeAdapter[Any]:
    bare = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    bare = get_origin(bare) or bare
    has_config = is_dataclass(bare) or is_typeddict(bare) or (isinstance(bare, type) and issubclass(bare, BaseModel))
    adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=None if has_config else _BARE_CONFIG)
    adapter.rebuild()
    return adapter
