"""Finds the variant of a changed type that a stored value belongs to, and checks that it still validates.

A value is stored with the index of its variant, which moves when a union gains a member or a class is renamed. The
variant is found again by its name, or else by its fingerprint. Where that leaves a doubt, the value does not fit:
`Approved` and `Rejected` may well have the same fields.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from quoral.analysis.shape import VARIANTS_APART, fingerprint
from quoral.core.encoding.codec import Codec, CodecError
from quoral.core.encoding.stored import is_exact, plain_value
from quoral.core.error_records import describe_error
from quoral.engine.fit.losses import require_whole
from quoral.engine.variants import variant_names


class StoredValue(Struct, frozen=True):
    data: bytes
    variant: int
    """In `fingerprints`."""
    name: str
    """Of the variant, if that is known."""
    fingerprints: Sequence[str]
    """Of all the variants that its type had."""


class Variant(Struct, frozen=True):
    codec: Codec
    index: int
    fingerprint: str
    name: str


def fingerprints_in(fact: str) -> list[str]:
    return fact.split(VARIANTS_APART)


def variants_in(*codecs: Codec) -> list[Variant]:
    return [
        Variant(codec, index, own, name)
        for codec in codecs
        for index, (own, name) in enumerate(
            zip(fingerprints_in(fingerprint(codec)), variant_names(codec), strict=False)
        )
    ]


def find_variant(value: StoredValue, variants: Sequence[Variant]) -> Variant:
    """The one of `variants` that `value` now is. Raises `CodecError` if there is none, or no telling which."""
    candidates = _candidates(value, variants)
    fitting, problem = [], CodecError(f"its type no longer has {value.name or 'the variant that it was stored as'}")
    for candidate in candidates:
        try:
            if candidate.fingerprint != value.fingerprints[value.variant]:
                read_strictly(candidate.codec, value.data, candidate.index)
            fitting.append(candidate)
        except CodecError as error:
            problem = error
    if len(fitting) > 1:
        raise CodecError(f"it could be any of {', '.join(each.name for each in fitting)}")
    if not fitting:
        raise problem
    return fitting[0]


def read_strictly(codec: Codec, data: bytes, variant: int) -> Any:
    """The stored value, unless the type refuses it, drops a field of it, or converts it, as from text to a number."""
    try:
        value = codec.decode(data, variant)
        require_whole(data, value)
        if is_exact(data):
            codec.check(value, variant)
        elif not _has_same_kinds(plain_value(data), plain_value(codec.dump(value, by_alias=False))):
            raise CodecError(f"a stored value would be converted to become a {codec.name}")
    except CodecError:
        raise
    except Exception as error:  # A validator that the type has gained.
        raise CodecError(f"a stored {codec.name} cannot be read: {describe_error(error)}") from None
    return value


def _candidates(value: StoredValue, variants: Sequence[Variant]) -> Sequence[Variant]:
    if named := [each for each in variants if each.name == value.name]:
        return named if len(named) == 1 else _by_fingerprint(value, named) or named
    before, own = value.fingerprints, value.fingerprints[value.variant]
    is_same_size = len(variants) == len(before)
    if value.name and len(before) > 1 and not is_same_size:
        return ()
    if same := _by_fingerprint(value, variants):
        return same
    others = {*before} - {own}
    if is_same_size and variants[value.variant].fingerprint not in others:
        return [variants[value.variant]]
    return [each for each in variants if each.fingerprint not in others] if before.count(own) == 1 else ()


def _by_fingerprint(value: StoredValue, variants: Sequence[Variant]) -> Sequence[Variant]:
    """Variants that look alike keep their order, as long as there are as many of them."""
    own = value.fingerprints[value.variant]
    same = [each for each in variants if each.fingerprint == own]
    return [same[value.fingerprints[: value.variant].count(own)]] if len(same) == value.fingerprints.count(own) else ()


def _has_same_kinds(stored: Any, read: Any) -> bool:
    if isinstance(stored, dict) and isinstance(read, dict):
        return all(_has_same_kinds(stored[key], read[key]) for key in stored.keys() & read.keys())
    if isinstance(stored, list) and isinstance(read, list):
        return len(stored) == len(read) and all(map(_has_same_kinds, stored, read))
    return type(stored) is type(read) or {type(stored), type(read)} == {int, float}
