"""Finds the types of which no value could be written to the journal and read back."""

from typing import Any

from quoral.core.encoding.codec import codec_for
from quoral.core.encoding.exact_writer import SECRETS
from quoral.core.encoding.schemas import Schema, children_of, has_user_serializer, imports

_HOLDERS = frozenset(
    {
        *("model", "model-fields", "model-field", "dataclass", "dataclass-args", "dataclass-field"),
        *("typed-dict", "typed-dict-field", "list", "dict", "tuple", "set", "frozenset", "definitions"),
    }
)
_LIVE = {"callable": "a function", "generator": "an iterator", "is-subclass": "a class"}


def why_unstorable(annotation: Any, *, needs_schema: bool) -> str | None:
    """A model or a person can only be asked for a type that has a JSON schema."""
    try:
        codec = codec_for(annotation)
        if needs_schema:
            _ = codec.schema
    except Exception as error:
        return str(error).partition("\n")[0].partition(". ")[0]
    if imports(codec.whole.core_schema):
        return "it holds an ImportString, and nothing that a record names is imported"
    return next(filter(None, (_Search(each.core_schema).reason for each in codec.adapters)), None)


class _Search:
    """Looks for a secret anywhere, and for a live object where there must be one.

    It trusts a serializer of the user's own to reveal a secret, and a validator to build an object from JSON.
    """

    def __init__(self, schema: Schema) -> None:
        self._definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        self._visited: set[tuple[str, bool]] = set()
        self.reason = self._look(schema["schema"] if self._definitions else schema, (), True)

    def _look(self, schema: Schema, path: tuple[str, ...], is_required: bool) -> str | None:
        kind, where = schema.get("type"), f"its field {'.'.join(path)}" if path else "it"
        if kind == "definition-ref":
            if (schema["schema_ref"], is_required) in self._visited:
                return None
            self._visited.add((schema["schema_ref"], is_required))
            return self._look(self._definitions[schema["schema_ref"]], path, is_required)
        if kind == "is-instance" and isinstance(cls := schema["cls"], type) and issubclass(cls, SECRETS):
            return f"{where} holds a {cls.__name__}, and a secret is never stored"
        if is_required and kind == "is-instance":
            return f"{where} holds an instance of {getattr(schema['cls'], '__name__', schema['cls'])}"
        if is_required and kind in _LIVE:
            return f"{where} holds {_LIVE[kind]}"
        if has_user_serializer(schema):
            return None
        for name, child in children_of(schema):
            if reason := self._look(child, (*path, name) if name else path, is_required and kind in _HOLDERS):
                return reason
        return None
