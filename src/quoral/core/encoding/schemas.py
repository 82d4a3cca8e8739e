"""What a type's Pydantic core schema says about storing it, and checkers for it that run none of the user's code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic.dataclasses import is_pydantic_dataclass
from pydantic_core import SchemaValidator, core_schema

from quoral.core.encoding.classes import field_names

Schema = Mapping[str, Any]

_CHILD_KEYS = (
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "choices", "steps", "fields"),
    *("lax_schema", "strict_schema", "python_schema", "arguments_schema", "definitions"),
)
_CLASSES = ("model", "dataclass")
_TRANSPARENT = frozenset(
    {
        *("str", "int", "float", "bool", "none", "bytes", "decimal", "uuid", "date", "literal", "enum", "nullable"),
        *("list", "tuple", "union", "tagged-union", "model", "model-fields", "model-field"),
        *("dataclass", "dataclass-args", "dataclass-field"),
    }
)
"""The kinds of schema whose values are the same in every way if they are equal."""
_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern", "max_digits", "decimal_places")
_LIBRARY_MODULES = ("pydantic._internal.", "pydantic.networks.", "collections.", "quoral.")
_EMPTY_FACTORIES = (list, dict, set, frozenset, tuple, str, int, float, bool)


def children_of(schema: Schema) -> Iterator[tuple[str | None, Schema]]:
    """The schemas right below `schema`, each with its name if it is a field."""
    for key in _CHILD_KEYS:
        below = schema.get(key)
        if below is None or (key == "fields" and schema.get("type") == "dataclass"):
            continue
        if isinstance(below, list):
            parts = (part[0] if isinstance(part, tuple) else part for part in below)
            yield from ((part.get("name"), part) for part in parts)
        elif key in ("fields", "choices"):
            yield from ((name if key == "fields" else None, part) for name, part in below.items())
        else:
            yield None, below


def _fields_of(schema: Schema) -> Iterator[tuple[str | None, Schema]]:
    """The fields of a model or dataclass, below any validators that wrap them."""
    inner = schema["schema"]
    return children_of({"fields": inner["fields"]}) if "fields" in inner else _fields_of(inner)


def is_generating(factory: object) -> bool:
    """Whether a `default_factory` may give another value each time."""
    return factory is not None and factory not in _EMPTY_FACTORIES


def user_function(schema: Schema) -> Any:
    """The validator at this node, unless it is one of those with which Pydantic reads a standard type."""
    if not schema.get("type", "").startswith("function-"):
        return None
    function = schema["function"]["function"]
    module = getattr(function.func if isinstance(function, partial) else function, "__module__", None)
    return None if f"{module}.".startswith(_LIBRARY_MODULES) else function


def imports(schema: Schema) -> bool:
    """Whether validating imports what the data names, as an `ImportString` does."""
    functions = (node["function"] for node in _nodes(schema) if "function" in node)
    return any(getattr(function, "__name__", "") == "import_string" for function in functions)


def has_user_serializer(schema: Schema) -> bool:
    function = schema.get("serialization", {}).get("function")
    return function is not None and not str(getattr(function, "__module__", "")).startswith("pydantic")


def has_json_form(schema: Schema) -> bool:
    """Whether validating runs none of the user's code, or the user gave a serializer to go with it."""
    nodes = (node for node in _nodes(schema) if isinstance(node.get("serialization"), dict))
    return not Traits([schema]).runs_code or any(map(has_user_serializer, nodes))


def _nodes(part: Any) -> Iterator[Schema]:
    """Every dict in a schema, under whichever key."""
    if isinstance(part, dict):
        yield part
        is_field_list = not isinstance(part.get("type"), str)
        part = [below for key, below in part.items() if is_field_list or key not in ("default", "metadata")]
    for below in part if isinstance(part, list | tuple) else ():
        yield from _nodes(below)


class Traits:
    """What the codec needs to know of one type."""

    def __init__(self, schemas: Sequence[Schema]) -> None:
        self.classes: list[type] = []
        self.runs_code = False
        """Whether validating runs the user's code, which reading a value back must not do."""
        self.may_vary = False
        """Whether the same data may validate to different values, through the user's code or a generated default."""
        self.takes_anything = False
        """Whether a validator sees the value before Pydantic does."""
        self.writes_bad_json = False
        self.hides_details = False
        """Whether a value may hold something that `fidelity` looks for."""
        self.has_bare_dict = False
        """Whether it has a dict outside any model or dataclass, which validation makes a plain one."""
        self.validators: list[Any] = []
        self.plain_dataclasses: dict[type, Schema] = {}
        """Those that validate nothing when they are made, unlike Pydantic's."""
        self.bare_validators: list[Any] = []
        """Those outside any model or dataclass. Nothing about a value shows whether they have run."""
        self.defaults: list[tuple[str, Any]] = []
        """Each field's, which Pydantic does not hold to the field's type."""
        self._definitions = {each["ref"]: each for schema in schemas for each in schema.get("definitions", ())}
        self._visited: set[tuple[int, bool]] = set()
        for schema in schemas:
            self._visit(schema["schema"] if schema["type"] == "definitions" else schema, True)

    def field_validator(self, cls: type) -> SchemaValidator:
        """Runs the validators on the fields of one of `plain_dataclasses`, given as a dict."""
        checks, definitions = {}, list(self._definitions.values())
        for name, field in _fields_of(self.plain_dataclasses[cls]):
            is_guarded = Traits([core_schema.definitions_schema(field["schema"], definitions)]).bare_validators
            check = field["schema"] if is_guarded else core_schema.any_schema()
            checks[str(name)] = core_schema.typed_dict_field(check, required=False)
        return SchemaValidator(core_schema.definitions_schema(core_schema.typed_dict_schema(checks), definitions))

    def _visit(self, schema: Schema, is_bare: bool) -> None:
        schema = self._resolved(schema)
        if (id(schema), is_bare) in self._visited:
            return
        self._visited.add((id(schema), is_bare))
        kind, function, config = schema.get("type"), user_function(schema), schema.get("config", {})
        if kind in (*_CLASSES, "enum") and schema["cls"] not in self.classes:
            self.classes.append(schema["cls"])
        if kind == "call":
            self.classes.append(schema["function"])
        self.runs_code |= bool(function or schema.get("post_init") or schema.get("custom_init") or kind == "json")
        self.may_vary |= self.runs_code or is_generating(schema.get("default_factory"))
        self.takes_anything |= function is not None and kind != "function-after"
        self.writes_bad_json |= config.get("ser_json_inf_nan") == "constants"
        self.hides_details |= kind not in _TRANSPARENT or config.get("extra_fields_behavior") == "allow"
        self.has_bare_dict |= is_bare and kind in ("dict", "typed-dict")
        if kind == "dataclass" and not is_pydantic_dataclass(schema["cls"]):
            self.plain_dataclasses[schema["cls"]] = schema
        if function is not None:
            self.validators.append(function)
        if function is not None and is_bare and not self._is_method(function, schema):
            self.bare_validators.append(function)
        for name, child in children_of(schema):
            if name is not None and "default" in child.get("schema", ()):
                self.defaults.append((name, child["schema"]["default"]))
            self._visit(child, is_bare and kind not in _CLASSES)

    def _resolved(self, schema: Schema) -> Schema:
        is_reference = schema.get("type") == "definition-ref"
        return self._resolved(self._definitions[schema["schema_ref"]]) if is_reference else schema

    def _is_method(self, function: Any, schema: Schema) -> bool:
        while schema["type"].startswith("function-") and "schema" in schema:
            schema = self._resolved(schema["schema"])
        return schema["type"] in _CLASSES and hasattr(schema["cls"], getattr(function, "__name__", ""))


def has_own_validators(schema: Schema) -> bool:
    """Whether a model or dataclass has validators on itself or its fields, not counting the classes it holds."""
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    top: Any = schema["schema"] if definitions else schema
    top = definitions.get(top.get("schema_ref"), top)
    while top["type"] not in _CLASSES:
        if user_function(top) or "schema" not in top:
            return True
        top = top["schema"]
    return bool(Traits([core_schema.definitions_schema(top["schema"], list(definitions.values()))]).bare_validators)


def checker_of(schema: Schema, *, is_deep: bool) -> SchemaValidator:
    """Checks a value that has been validated before.

    A deep checker looks at the fields of instances, and lets a validator have made anything of its input. A shallow
    one trusts every instance, and expects a validator to have kept the type, which tells a union's variants apart.
    """
    return SchemaValidator(_without_code(schema, is_deep, True))


def _without_code(schema: Schema, is_deep: bool, has_limits: bool) -> Any:
    stripped = _stripped(schema, is_deep, has_limits)
    return {key: part for key, part in stripped.items() if key != "ref" and (has_limits or key not in _LIMITS)}


def _stripped(schema: Schema, is_deep: bool, has_limits: bool) -> Any:
    kind = schema.get("type")
    below = partial(_without_code, is_deep=is_deep, has_limits=has_limits)
    if kind == "definitions":
        definitions = [below(each) | {"ref": each["ref"]} for each in schema["definitions"]]
        return core_schema.definitions_schema(below(schema["schema"]), definitions)
    if kind in _CLASSES:
        return _instance_check(schema, is_deep, has_limits)
    if kind == "call":
        return core_schema.is_instance_schema(schema["function"])
    if kind == "default" or (kind == "function-before" and user_function(schema)):
        return below(schema["schema"])
    if kind == "json" or user_function(schema):
        inner = schema.get("schema")
        keeps_type = inner is not None and (not is_deep or kind == "json" or _wraps_class(inner))
        return _without_code(schema["schema"], is_deep, False) if keeps_type else core_schema.any_schema()
    if is_deep and kind in ("set", "frozenset") and "items_schema" in schema:  # A checked instance is not hashable.
        limits = {key: schema[key] for key in ("min_length", "max_length") if key in schema and has_limits}
        items = core_schema.list_schema(below(schema["items_schema"]), **limits)
        as_list = core_schema.no_info_before_validator_function(list, items)
        return core_schema.chain_schema([core_schema.is_instance_schema(set if kind == "set" else frozenset), as_list])
    if kind == "tagged-union":
        return core_schema.union_schema([below(each) for each in schema["choices"].values()])
    if kind == "json-or-python":
        return below(schema["python_schema"])
    return _with_children(schema, below, is_deep)


def _with_children(schema: Schema, below: Callable[[Schema], Any], is_deep: bool) -> Any:
    copy = {key: part for key, part in schema.items() if key not in ("validation_alias", "serialization", "metadata")}
    if schema.get("type") == "typed-dict-field" and schema["schema"]["type"] == "default" and not is_deep:
        copy["required"] = True
    for key in copy.keys() & _CHILD_KEYS:
        if isinstance(copy[key], list):
            copy[key] = [below(part[0] if isinstance(part, tuple) else part) for part in copy[key]]
        elif key == "fields":
            copy[key] = {name: below(part) for name, part in copy[key].items()}
        else:
            copy[key] = below(copy[key])
    return copy


def _wraps_class(schema: Schema) -> bool:
    while user_function(schema) and "schema" in schema:
        schema = schema["schema"]
    return schema["type"] in _CLASSES


def _instance_check(schema: Schema, is_deep: bool, has_limits: bool) -> Any:
    cls = schema.get("generic_origin") or schema["cls"]
    is_instance = core_schema.is_instance_schema(cls)
    if not is_deep:
        return is_instance
    named = [("root", schema)] if schema.get("root_model") else _fields_of(schema)
    has_limits = has_limits and not schema.get("post_init")
    names = field_names(cls)
    checks = {
        str(name): core_schema.typed_dict_field(_without_code(field["schema"], True, has_limits))
        for name, field in named
        if name in names
    }

    def members(instance: object) -> dict[str, Any]:
        return {name: getattr(instance, name) for name in checks if hasattr(instance, name)}

    if schema["type"] == "model":
        members = vars  # type: ignore[assignment]
    fields = core_schema.no_info_before_validator_function(members, core_schema.typed_dict_schema(checks))
    return core_schema.chain_schema([is_instance, fields])
