"""Types that a user may take for one another, although they bind apart."""

from collections.abc import Iterable, Iterator
from typing import Any, NewType, get_args, get_origin

from quoral.analysis.annotations import Variants, canonical, outcomes_of, variants_in


class Lookalikes:
    """Finds the given types that resemble a wanted one: a subclass or base, one of the same name, a list, an item."""

    def __init__(self, given: Iterable[Any]) -> None:
        self._by_key: dict[Any, Any] = {}
        self._by_base: dict[Any, Any] = {}
        for variant in sorted(given, key=repr):
            for item in _items_of(variant):
                self._by_key |= dict.fromkeys(_similarity_keys(item), variant)
                self._by_base |= dict.fromkeys(getattr(item, "__mro__", ()), variant)

    def of(self, wanted: Variants) -> Any | None:
        for item in (item for variant in sorted(wanted, key=repr) for item in _items_of(variant)):
            keys = (*_similarity_keys(item), *getattr(item, "__mro__", ()))
            if found := self._by_base.get(item) or next(filter(None, map(self._by_key.get, keys)), None):
                return found
        return None


def indistinct_variants(annotation: Any) -> tuple[Any, Any] | None:
    """Two variants of a union whose values are the same at run time."""
    first: dict[Any, Any] = {}
    for variant in sorted(variants_in(annotation), key=repr):
        if (other := first.setdefault(_unwrapped(variant), variant)) is not variant:
            return other, variant
    return None


def _unwrapped(variant: Any) -> Any:
    return _unwrapped(canonical(variant.__supertype__)) if isinstance(variant, NewType) else variant


def _items_of(variant: Any) -> Iterator[Any]:
    """What a collection holds, or else the type itself. Built-in types are too common to suggest a mistake."""
    origin = get_origin(variant)
    if isinstance(origin, type) and issubclass(origin, Iterable) and not hasattr(origin, "keys"):
        for argument in get_args(variant)[:1]:
            yield from (item for inner in variants_in(argument) for item in _items_of(inner))
    elif getattr(variant, "__module__", "") != "builtins":
        yield variant


def _similarity_keys(item: Any) -> tuple[Any, ...]:
    return (item, item.__name__) if isinstance(item, type) else tuple(outcomes_of(item))
