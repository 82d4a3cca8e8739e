"""The declared types of a class's fields."""

from functools import lru_cache
from typing import Any, get_type_hints

from pydantic import BaseModel


@lru_cache(maxsize=1024)
def field_types(cls: Any) -> dict[str, Any]:
    """By name, each with its `Annotated` notes."""
    if issubclass(cls, BaseModel):
        return {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
    return get_type_hints(cls, include_extras=True)
