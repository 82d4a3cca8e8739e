"""Finds the types of which no value could be written to the journal and read back."""

from collections.abc import Mapping
from typing import Any

from quoral.core.codec import codec_for

_HOLDERS = frozenset(
    {"definitions", "model", "model-field", "dataclass", "dataclass-field", "typed-dict-field", "list", "dict"}
)


def why_unstorable(annotation: Any, *, needs_schema: bool) -> str | None:
    """A model or a person can only be asked for a type that has a JSON schema."""
    try:
        codec = codec_for(annotation)
        if needs_schema:
            _ = codec.schema
    except Exception as error:
        return str(error).partition("\n")[0].partition(". ")[0]
    live = (name for adapter in codec.adapters if (name := _live_object_in(adapter.core_schema)))
    return next((f"it holds an instance of {name}" for name in live), None)


def _live_object_in(schema: Mapping[str, Any]) -> str | None:
    """Looks under no validator, which might build the object from JSON, and in no field that may be left out."""
    if schema["type"] in ("is-instance", "callable"):
        return str(getattr(schema.get("cls"), "__name__", "function"))
    fields = () if schema["type"] == "dataclass" else schema.get("fields", ())
    parts = list(fields.values() if isinstance(fields, dict) else fields)
    if schema["type"] in _HOLDERS:
        parts += [schema[key] for key in ("schema", "items_schema", "values_schema") if key in schema]
    return next(filter(None, map(_live_object_in, parts)), None)
