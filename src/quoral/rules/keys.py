"""What an answer votes for: one definition for live votes, recovered ones and `quoral tune`.

Keys are compared as JSON. Text, at any depth, is compared without its outer whitespace and in Unicode form NFC.
"""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Set
from dataclasses import fields, is_dataclass
from decimal import MAX_PREC, Context, Decimal

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from quoral.core.encoding.codec import CodecError
from quoral.core.joins import JoinVote

_dump = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode


def vote_key(join: JoinVote, answer: object) -> tuple[object, str | None]:
    """The answer's key and its JSON, which is `None` if it abstains, as an answer of `None` does.

    Blank text abstains too, unless a `key=` function gave it. Raises `CodecError` for a key that has no JSON form.
    """
    key = answer if join.key is None or answer is None else join.key(answer)
    if key is None or (join.key is None and isinstance(key, str) and not key.strip()):
        return None, None
    try:
        return _trimmed(key), _dump(_canonical(key))
    except ValueError:
        raise CodecError(
            f"cannot vote on this {type(key).__name__}, since it has no JSON form. "
            "Pass a key= that gives text, a finite number or a tuple of them"
        ) from None


def recorded_key(text: str | bytes) -> str:
    """The JSON of a key from a journal, as `vote_key` gives it. Format 1 recorded text just as it was said."""
    return _dump(_canonical(json.loads(text)))


def recorded_tally(tally: Iterable[tuple[str, float]]) -> tuple[tuple[str, float], ...]:
    """A tally from a journal under its `recorded_key`s, with the winner still first."""
    weights: dict[str, float] = {}
    for text, weight in tally:
        key = recorded_key(text)
        weights[key] = weights.get(key, 0) + weight
    return tuple(weights.items())


def tally_by_key(tally: Iterable[tuple[str, float]], keys: Mapping[str, object]) -> dict[object, float]:
    """A decision's tally under the keys themselves.

    One that a dict cannot hold stays as its JSON: a list, say, or `True` beside `1`.
    """
    weights: dict[object, float] = {}
    for text, weight in tally:
        try:
            weights[text if keys[text] in weights else keys[text]] = weight
        except TypeError:
            weights[text] = weight
    return weights


def _trimmed(key: object) -> object:
    """Plain text as it is compared, so that a tally has "A" whichever spelling came first."""
    if type(key) is str:
        return _canonical(key)
    return tuple(map(_trimmed, key)) if type(key) is tuple else key


def _canonical(value: object) -> object:
    """One JSON form for values that are equal but print differently, such as 1 and 1.0, or two sets."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).strip()
    if value is None or type(value) in (int, bool):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, Decimal):
        return str(value.normalize(Context(prec=MAX_PREC)))
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, Set):
        return sorted(map(_canonical, value), key=_dump)
    if isinstance(value, Mapping):
        items = to_jsonable_python({name: _canonical(item) for name, item in value.items()})
        renamed = {_canonical(name): item for name, item in items.items()}
        return renamed if len(renamed) == len(items) else items
    if isinstance(value, BaseModel):
        return _canonical(value.model_dump())
    if is_dataclass(value):
        return {field.name: _canonical(getattr(value, field.name)) for field in fields(value)}
    plain = to_jsonable_python(value, bytes_mode="base64")
    return plain if isinstance(plain, int) else _canonical(plain)
