"""Decides whether two inputs are the same: they are if the caller gave the same data, whatever the type filled in."""

import json
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from quoral.core.encoding.codec import Codec, CodecError
from quoral.core.encoding.equality import is_same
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
    try:
        first, second = codec.decode(stored, variant), codec.decode(wanted, variant)
    except CodecError:
        return False
    return is_same(first, second, partial(_generated, knows_stored=is_exact(stored)))


def _generated(stored: BaseModel, wanted: BaseModel, *, knows_stored: bool) -> set[str]:
    """The attributes that a `default_factory` filled in both times. The plain form does not say which those were."""
    given = wanted.model_fields_set | (stored.model_fields_set if knows_stored else set())
    attributes: dict[str, Any] = {**wanted.__pydantic_fields__, **wanted.__private_attributes__}
    return {name for name, each in attributes.items() if is_generating(each.default_factory)} - given


def _digest(data: Any) -> str:
    return sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
