"""Values to JSON and back. A value reads back equal to what was written, or the write fails.

`Codec.encode` validates a value, writes it as its type's own JSON and reads it back. That plain form is kept if the
copy is equal, loses nothing that `fidelity` looks for, and needs no code of the user to read. Otherwise the value is
stored in the exact form of `stored`. So a validator runs when a value enters, and never again.

A union is stored with the index of its variant, so two variants of one shape stay apart. Variants are
sorted by name, which makes the index independent of how the union was spelled.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Literal, Union, cast, get_args, get_origin

from msgspec import Struct
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, SchemaValidator, from_json, to_json
from typing_inspection.typing_objects import is_typealiastype

from quoral.core.encoding import stored
from quoral.core.encoding.classes import Classes, has_fields
from quoral.core.encoding.equality import descendants, is_equal, is_same, parts_of
from quoral.core.encoding.exact_reader import read_tree
from quoral.core.encoding.exact_writer import TreeWriter, UnstorableError, as_number
from quoral.core.encoding.fidelity import is_builtin, mark_unset, match_copy, with_dict_types
from quoral.core.encoding.guarded import is_taken_from
from quoral.core.encoding.idempotence import differs_only_in_numbers, is_idempotent
from quoral.core.encoding.schemas import Traits, checker_of

MAX_VALUE_BYTES = 64 * 2**20
_MOST_FINDINGS = 5
_BARE_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
_MAY_BE_CONVERTED = (
    "its validators convert or escape, and have run on the arguments, so running them on the result may convert twice "
    "and skipping them may leave it raw. Convert what is new in the action, and declare the result without them"
)


class CodecError(ValueError):
    """A value does not fit its type or cannot be stored. The message never quotes the value."""


class Validated(Struct, frozen=True):
    """A value that the validators of `codecs` have seen, so that `Codec.encode` does not run them again."""

    value: Any
    codecs: Sequence["Codec"]
    given: str | None = None
    """For an input: a digest of the data that it was made from."""


class Codec:
    """Validates, writes and reads the values of one annotation. Get one from `codec_for`."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_classes",
        "_has_entry_checks",
        "_literals",
        "_own_class",
        "_plain_item",
        "_plain_model",
        "_prefers_exact",
        "adapters",
        "annotation",
        "name",
        "names_in_union",
        "traits",
        "variants",
    )

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.name = type_name(annotation)
        self.variants = variants_of(annotation)
        self.names_in_union = tuple(map(type_name, self.variants)) if len(self.variants) > 1 else ("",)
        """The name of each variant, or nothing if the type has only one."""
        self.adapters = tuple(_adapter(variant) for variant in self.variants)
        self.traits = Traits([adapter.core_schema for adapter in self.adapters])
        self._classes = Classes(self.traits.classes)
        self._own_class = annotation if annotation in (str, int, bool, float, NoneType) else None
        """A type whose instances need no validation."""
        self._plain_model = annotation if _is_plain_model(annotation, self.traits) else None
        """A model whose instances need no validation, and are equal when their fields are."""
        item = next(iter(get_args(annotation)), None) if get_origin(annotation) is list else None
        self._plain_item = item if _is_plain_model(item, self.traits) else None
        """Such a model, if this is a list of them."""
        self._has_entry_checks = bool(
            self.traits.bare_validators or (self.traits.validators and self.traits.plain_dataclasses)
        )
        """Whether nothing about a value shows that its validators have run."""
        self._prefers_exact = self.traits.runs_code or self.traits.writes_bad_json
        self._literals = [index for index, variant in enumerate(self.variants) if get_origin(variant) is Literal]

    def encode(self, value: object, given: str | None = None) -> tuple[int, bytes, Any]:
        """Validate and write: give the variant, the stored form, and the copy that was read back from it.

        With `given`, the stored form keeps that digest and which fields were set.
        """
        if type(value) is self._plain_model:
            variant, valid = 0, value
        else:
            if type(value) is self._own_class and type(value) is not float:
                try:
                    return 0, self._within_limit(self.adapters[0].serializer.to_json(value)), value
                except PydanticSerializationError:
                    pass  # The exact form says what is wrong with it.
            variant, valid = self._validate(value)
        prefers_exact = self._prefers_exact or given is not None
        if not prefers_exact and (written := self._write_plain(valid, variant)):
            return written
        try:
            return self._write_exact(valid, variant, given)
        except CodecError:
            if prefers_exact and (written := self._write_plain(valid, variant)):
                return written
            raise

    def decode(self, data: bytes, variant: int = 0) -> Any:
        """Read what `encode` wrote."""
        unset = None
        if stored.has_envelope(data):
            if stored.is_exact(data):
                return self.from_tree(stored.from_envelope(data)[0])
            data, unset = stored.split_unset(data)
        try:
            value = self.adapters[variant].validator.validate_json(data, by_alias=False, by_name=True)
        except ValidationError as error:
            raise CodecError(f"a stored {self.name} no longer validates: {explain(error)}") from None
        return mark_unset(value, unset) if unset else value

    def recall(self, data: bytes) -> Any:
        """Read a stored value whose variant is not known, and whose type may have changed since."""
        if stored.is_exact(data):
            try:
                value = self.decode(data)
                self.check(value, self.variant_of(value))
                return value
            except CodecError:
                if self.traits.runs_code:
                    raise
        return mark_unset(self.parse(stored.plain_json(data)), stored.split_unset(data)[1])

    def parse(self, data: str | bytes) -> Any:
        """Validate JSON that came from outside, such as a file or a person's answer."""
        try:
            return self.whole.validate_json(data, by_name=True)
        except ValidationError as error:
            raise CodecError(f"expected {self.name}: {explain(error)}") from None

    def validate(self, value: object) -> Any:
        """`value` as its type makes it. An instance was validated when it was made, and is left alone."""
        return self._validate(value)[1]

    def validated(self, value: Any) -> Any:
        """`value`, which is valid, in a form that `encode` takes without running a validator."""
        return Validated(value, (self,)) if self._has_entry_checks and type(value) is not Validated else value

    def shares_validators(self, others: Sequence["Codec"]) -> bool:
        """Whether a value of this type needs validating on entry, by validators that all belong to `others` too."""
        if not self._has_entry_checks:
            return False
        seen = [function for codec in others for function in codec.traits.validators]
        return all(function in seen for function in self.traits.bare_validators or self.traits.validators)

    def derived(self, value: Any, sources: Iterable[tuple["Codec", Any]] = ()) -> Any:
        """`value`, computed from `sources`, which this type's validators have seen, in a form for `encode`.

        Validators may refuse it, and change it if they are idempotent. Others leave its numbers as they are. If
        they would change anything else, that may be partly converted, so it is refused unless it was picked from
        `sources`. Data of another type is raw, and is validated as usual.
        """
        value = as_number(value)
        try:
            valid = self.validate(deepcopy(value))
        except CodecError as error:
            reason = f"{error}. If its validator converts, declare the result without it"
        else:
            kept = self._as_declared(value, otherwise=valid)
            if is_same(kept, valid):
                return self.validated(kept)
            if is_idempotent(self.validate, kept, valid):
                return self.validated(valid)
            if differs_only_in_numbers(kept, valid):  # Arithmetic on converted numbers gives converted numbers.
                return self.validated(kept)
            reason = _MAY_BE_CONVERTED
        schemas = ((codec.whole.core_schema, source) for codec, source in sources)
        if not self.traits.plain_dataclasses and is_taken_from(self.whole.core_schema, value, schemas):
            return self.validated(value)
        raise CodecError(reason)

    def dump(self, value: object, *, by_alias: bool | None = True, context: object = None) -> bytes:
        """The type's own JSON, for people and other programs. Bytes that are not text become base64."""
        serializer = self.whole.serializer
        with suppress(PydanticSerializationError, TypeError, ValueError):
            data = serializer.to_json(value, by_alias=by_alias, context=context, warnings=False)
            return to_json(from_json(data), inf_nan_mode="strings") if self.traits.writes_bad_json else data
        try:
            parts = serializer.to_python(value, by_alias=by_alias, context=context, warnings=False)
            return untyped_json(parts, by_alias=bool(by_alias), context=context)
        except (PydanticSerializationError, TypeError, ValueError):
            return stored.plain_json(stored.to_envelope(self.to_tree(value)))

    def as_given(self, value: object) -> tuple[int, bytes]:
        """The variant of `value`, and JSON to `parse` it from: data that a validator would convert stays as it is."""
        variant, data, _ = self.encode(value)
        is_raw = self.traits.runs_code and not isinstance(value, tuple(self.traits.classes))
        return variant, untyped_json(value) if is_raw else stored.plain_json(data)

    @cached_property
    def whole(self) -> TypeAdapter[Any]:
        """The adapter of the annotation as written, with all of its variants."""
        return self.adapters[0] if len(self.adapters) == 1 else _adapter(self.annotation)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return self.whole.json_schema()

    def fits(self, value: object, *, strict: bool) -> bool:
        if strict and self.traits.runs_code:
            return self._holding(value) is not None
        return any(adapter.validator.isinstance_python(value, strict=strict) for adapter in self.adapters)

    def variant_of(self, valid: object) -> int:
        """The narrowest variant that holds a valid value."""
        if len(self.adapters) == 1:
            return 0
        if (index := self._holding(valid)) is not None:
            return index
        for index, checker in enumerate(self._deep_checkers):
            if checker.isinstance_python(valid, strict=True):
                return index
        raise CodecError(f"expected {self.name}, got {type(valid).__name__}")

    def check(self, value: object, variant: int = 0) -> None:
        """Raise `CodecError` unless all the fields of `value` have their types. Runs no validator."""
        try:
            self._deep_checkers[variant].validate_python(value, strict=True)
        except ValidationError as error:
            if not all(self._is_default(found["loc"], found["input"]) for found in error.errors()):
                raise CodecError(f"this {self.name} does not fit its type: {explain(error)}") from None

    def to_tree(self, value: object) -> Any:
        """The tree of the exact form."""
        try:
            return TreeWriter(self._classes).write(value)
        except UnstorableError as error:
            raise self._refusal(error) from None
        except RecursionError:
            raise self._refusal("it contains itself, or is nested too deeply") from None

    def from_tree(self, tree: Any) -> Any:
        try:
            return read_tree(tree, self._classes)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            reason = explain(error) if isinstance(error, ValidationError) else error
            raise CodecError(f"a stored {self.name} cannot be read: {reason}") from None

    def tree_json(self, tree: Any, given: str | None = None) -> bytes:
        """A tree in its envelope."""
        try:
            return self._within_limit(stored.to_envelope(tree, given))
        except CodecError:
            raise
        except UnicodeEncodeError:
            raise self._refusal(f"{_bad_text_in(tree) or 'it'} holds half of a surrogate pair, not text") from None
        except ValueError as error:
            raise self._refusal(error) from None

    @cached_property
    def _deep_checkers(self) -> list[SchemaValidator]:
        return [checker_of(adapter.core_schema, is_deep=True) for adapter in self.adapters]

    @cached_property
    def _shallow_checkers(self) -> list[SchemaValidator]:
        return [checker_of(adapter.core_schema, is_deep=False) for adapter in self.adapters]

    def _as_declared(self, value: Any, *, otherwise: Any) -> Any:
        """`value` as this type, without running a validator."""
        if self._holding(value) is not None:
            return value
        for checker in self._shallow_checkers:  # Such as an `int` where a `float` is declared.
            with suppress(ValidationError):
                return checker.validate_python(value, strict=True)
        return otherwise

    def _is_default(self, place: Sequence[object], value: object) -> bool:
        return any(name in place and is_equal(default, value) for name, default in self.traits.defaults)

    def _validate(self, value: Any) -> tuple[int, Any]:
        if type(value) is self._own_class:
            return 0, value
        traits, is_trusted = self.traits, False
        if type(value) is Validated:
            is_trusted, value = self.shares_validators(value.codecs), value.value
            if is_trusted and traits.bare_validators:
                return self.variant_of(value), value
        if self._has_entry_checks and traits.plain_dataclasses and not is_trusted:
            self._check_dataclasses(value)
        value = as_number(value)
        if traits.bare_validators:
            variant = None
        else:
            variant = self._holding(value) if traits.runs_code or len(self.adapters) > 1 else 0
        if variant is not None and traits.runs_code:
            return variant, value
        adapter = self.whole if variant is None else self.adapters[variant]
        try:
            valid = adapter.validator.validate_python(value)
        except ValidationError as error:
            raise CodecError(f"expected {self.name}, got {type(value).__name__}: {explain(error)}") from None
        if valid is not value and not (traits.has_bare_dict and is_builtin(value)):
            if type(valid) is not type(value) or not is_equal(valid, value):
                self._refuse_tables(value, valid)
            if traits.has_bare_dict and not traits.bare_validators:
                valid = with_dict_types(value, valid)
        return self.variant_of(valid) if variant is None else variant, valid

    def _holding(self, value: object) -> int | None:
        """The narrowest variant that holds `value` as it is."""
        exact = [self.variants.index(type(value))] if type(value) in self.variants else []
        if exact and not self._literals:
            return exact[0]
        for index in (*self._literals, *exact, *range(len(self.adapters))):
            with suppress(ValidationError):
                if is_same(self._shallow_checkers[index].validate_python(value, strict=True), value):
                    return index
        return None

    @cached_property
    def _dataclass_validators(self) -> dict[type, SchemaValidator]:
        return {cls: self.traits.field_validator(cls) for cls in self.traits.plain_dataclasses}

    def _check_dataclasses(self, value: Any) -> None:
        """Let the validators of plain dataclasses refuse an instance. It keeps the data that it was made with."""
        for path, part in descendants(value):
            for cls in self._dataclass_validators.keys() & part.__class__.__mro__:
                try:
                    self._dataclass_validators[cls].validate_python(deepcopy(parts_of(part)))
                except ValidationError as error:
                    raise CodecError(f"the {cls.__name__}{_at(path)} is not valid: {explain(error)}") from None
                except (AttributeError, TypeError):
                    pass  # A validator that expects raw data, and breaks on the field's type, has refused nothing.

    def _refuse_tables(self, value: Any, valid: Any) -> None:
        """Pydantic makes a list of anything that it can iterate, and a DataFrame iterates over its columns."""
        for path, part in descendants(value):
            if not hasattr(type(part), "columns") or not hasattr(type(part), "shape"):
                continue
            names = list(part.columns)
            if self.traits.takes_anything:  # The user's validator may have read the table properly.
                made = [each for _, found in descendants(valid) for each in (found, *(parts_of(found) or {}).values())]
                if not any(isinstance(each, list | tuple | set) and is_equal(type(each)(names), each) for each in made):
                    continue
            raise CodecError(
                f"expected {self.name}, got a {type(part).__name__}{_at(path)}, which would become a list of its "
                "columns; give one column, or the rows as dicts"
            )

    def _write_plain(self, valid: object, variant: int) -> tuple[int, bytes, Any] | None:
        adapter = self.adapters[variant]
        try:
            data = adapter.serializer.to_json(valid, by_alias=False, round_trip=True, warnings=False)
            if len(data) > MAX_VALUE_BYTES:
                raise self._too_large(data)
            copy = adapter.validator.validate_json(data, by_alias=False, by_name=True)
            if type(valid) is self._plain_model and copy.__dict__ == valid.__dict__:  # Quicker than `==`.
                return variant, data, copy
        except CodecError:
            raise
        except Exception:  # The exact form either takes the value or says what is wrong with it.
            return None
        if self._plain_item is not None and _has_equal_models(valid, copy, self._plain_item):
            return variant, data, copy
        unset: stored.UnsetFields = []
        if not is_equal(copy, valid) or (self.traits.hides_details and not match_copy(valid, copy, unset)):
            return None
        return variant, stored.with_unset(data, unset) if unset else data, copy

    def _write_exact(self, valid: object, variant: int, given: str | None) -> tuple[int, bytes, Any]:
        tree = self.to_tree(valid)
        data, copy = self.tree_json(tree, given), self.from_tree(tree)
        self.check(copy, variant)
        return variant, data, copy

    def _within_limit(self, data: bytes) -> bytes:
        if len(data) > MAX_VALUE_BYTES:
            raise self._too_large(data)
        return data

    def _too_large(self, data: bytes) -> CodecError:
        return self._refusal(f"it takes {len(data):,} bytes, and the limit is {MAX_VALUE_BYTES:,}")

    def _refusal(self, reason: object) -> CodecError:
        return CodecError(f"this {self.name} cannot be stored: {reason}")


def untyped_json(value: object, *, by_alias: bool = False, context: object = None) -> bytes:
    """Ordinary JSON for any value that can be stored."""

    def own_json(unknown: object) -> Any:
        if (number := as_number(unknown)) is not unknown:
            return number
        return _adapter(type(unknown)).dump_python(unknown, mode="json", context=context)

    try:
        data = to_json(value, by_alias=by_alias, context=context, bytes_mode="base64", fallback=own_json)
        return to_json(from_json(data), inf_nan_mode="null")
    except (PydanticSerializationError, TypeError, ValueError):
        return stored.plain_json(stored.to_envelope(codec_for(Any).to_tree(value)))


def _at(path: Sequence[object]) -> str:
    return f" at {'.'.join(map(str, path))}" if path else ""


def _bad_text_in(tree: Any) -> str | None:
    """The path to the first text that UTF-8 cannot hold."""
    if isinstance(tree, str):
        return None if tree.encode(errors="ignore").decode() == tree else ""
    for key, member in tree.items() if isinstance(tree, dict) else enumerate(tree if isinstance(tree, list) else ()):
        if _bad_text_in(key) is not None:
            return ""
        if (path := _bad_text_in(member)) is not None:
            return f"{key}.{path}".rstrip(".")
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
    if get_origin(bare) is Annotated and any(getattr(note, "discriminator", None) for note in get_args(bare)[1:]):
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


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line, without the values."""
    findings = [
        f"{'.'.join(map(str, found['loc']))}: {found['msg']}" if found["loc"] else found["msg"]
        for found in error.errors(include_url=False, include_input=False)[:_MOST_FINDINGS]
    ]
    more = error.error_count() - _MOST_FINDINGS
    return "; ".join(findings) + (f"; and {more} more" if more > 0 else "")


def _refers_back(annotation: Any, aliases: set[Any]) -> bool:
    """Whether an alias's value is recursive, in which case its members have no meaning apart from it."""
    if is_typealiastype(annotation):
        return annotation in aliases or _refers_back(annotation.__value__, {*aliases, annotation})
    if get_origin(annotation) is Literal:
        return False
    parts = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    return isinstance(annotation, str | ForwardRef) or any(_refers_back(part, aliases) for part in parts)


def _adapter(annotation: Any) -> TypeAdapter[Any]:
    bare = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    config = None if has_fields(get_origin(bare) or bare) else _BARE_CONFIG
    adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=config)
    adapter.rebuild()
    return adapter


def _has_equal_models(valid: Any, copy: list[Any], model: type) -> bool:
    return {model}.issuperset(map(type, valid)) and is_equal(list(map(vars, copy)), list(map(vars, valid)))


def _is_plain_model(annotation: Any, traits: Traits) -> bool:
    if not isinstance(annotation, type) or not issubclass(annotation, BaseModel):
        return False
    is_revalidated = annotation.model_config.get("revalidate_instances", "never") != "never"
    return not (is_revalidated or traits.runs_code or traits.hides_details)
