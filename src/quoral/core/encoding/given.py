"""Decides whether two inputs are the same: they are if the caller gave the same data, whatever the type filled in."""

import json
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import partial
from hashlib import sha256
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from quoral.core.encoding.codec import Codec, CodecError
from quoral.core.encoding.equality import Ignored, is_same
from quoral.core.encoding.schemas import is_generating
from quoral.core.encoding.stored import from_envelope, is_exact


def digest_json(text: str | bytes) -> str:
    return _digest(from_json(text))


def digest_given(codec: Codec, value: Any) -> str:
    """A digest of data that is yet to be validated. Empty for an instance, whose data is gone."""
    if not isinstance(value, tuple(codec.traits.classes)):
        with suppress(ValueError):
            return _digest(codec.to_tree(value))
    return ""


def is_same_input(codec: Codec, stored: bytes, wanted: bytes, variant: int) -> bool:
    if stored == wanted:
        return True
    if is_exact(stored) and is_exact(wanted) and (from_envelope(stored)[1] or "") == from_envelope(wanted)[1]:
        return True
    return _is_same_but(partial(_generated, knows_stored=is_exact(stored)), codec, stored, wanted, variant)


def undecidable_fields(codec: Codec, stored: bytes, wanted: bytes, variant: int) -> list[str]:
    """The generated fields of dataclasses, if two inputs differ in nothing else. They may have been given or not."""
    found: set[str] = set()

    def ignored(first: Any, second: Any) -> set[str]:
        if isinstance(first, BaseModel):
            return _generated(first, second, knows_stored=is_exact(stored))
        made = (each for each in fields(first) if each.default_factory is not MISSING)
        names = {each.name for each in made if is_generating(each.default_factory)}
        found.update(f"{type(first).__name__}.{name}" for name in names)
        return names

    return sorted(found) if _is_same_but(ignored, codec, stored, wanted, variant) else []


def _is_same_but(ignored: Ignored, codec: Codec, stored: bytes, wanted: bytes, variant: int) -> bool:
    try:
        return is_same(codec.decode(stored, variant), codec.decode(wanted, variant), ignored)
    except CodecError:
        return False


def _generated(stored: Any, wanted: Any, *, knows_stored: bool) -> set[str]:
    """The attributes of a model that a `default_factory` filled in both times. Format 1 does not say which were."""
    if not isinstance(wanted, BaseModel):
        return set()
    given = wanted.model_fields_set | (stored.model_fields_set if knows_stored else set())
    attributes: dict[str, Any] = {**wanted.__pydantic_fields__, **wanted.__private_attributes__}
    return {name for name, each in attributes.items() if is_generating(each.default_factory)} - given


def _digest(data: Any) -> str:
    return sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
