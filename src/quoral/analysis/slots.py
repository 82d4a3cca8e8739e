"""The slots of a plan. One exists only because something reads it, so a scope stays small to copy."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from quoral.analysis.annotations import Variants
from quoral.flow.steps import Step


class Slot(Struct, frozen=True, cache_hash=True):
    """The latest value that is one of `variants`."""

    variants: Variants
    producer: Step | None = None
    """Set if only this step writes it."""
    reader: int | None = None
    """Set for the slot in which one switch, or the end of one branch, finds the value produced just before it."""
    kept_at: int | None = None
    """Set if no step inside more launches than this writes it, so that a branch's input outlives its answer."""


class Slots:
    def __init__(self) -> None:
        self._numbers: dict[Slot, int] = {}
        self._by_type: defaultdict[tuple[Any, Step | None], list[Slot]] = defaultdict(list)
        self._by_reader: defaultdict[int, list[Slot]] = defaultdict(list)
        self._readers: defaultdict[int, dict[int, None]] = defaultdict(dict)
        self.errors: list[Slot] = []
        """Those that hold an exception."""
        self.changes = 0

    def number(self, slot: Slot) -> int:
        """The slot's number. The first call makes the slot exist."""
        if slot not in self._numbers:
            self._numbers[slot] = len(self._numbers)
            self.changes += 1
            if slot.reader is not None:
                self._by_reader[slot.reader].append(slot)
            elif slot.variants and slot == Slot(slot.variants) and all(map(_is_error, slot.variants)):
                self.errors.append(slot)
            else:
                for variant in slot.variants:
                    self._by_type[variant, slot.producer].append(slot)
        return self._numbers[slot]

    def numbers(self, slots: Iterable[Slot]) -> tuple[int, ...]:
        return tuple(sorted(map(self.number, slots)))

    def connect(self, site: int, reader: int) -> None:
        """Note that what `site` gives may be the value just before `reader`."""
        if reader not in self._readers[site]:
            self._readers[site][reader] = None
            self.changes += 1

    def holding(self, variant: Any, producers: Iterable[Step], launches: int) -> list[Slot]:
        """The slots that a value of this variant, from one of these steps, inside this many launches, replaces."""
        return [
            slot
            for producer in (None, *producers)
            for slot in self._by_type.get((variant, producer), ())
            if slot.kept_at is None or launches <= slot.kept_at
        ]

    def watching(self, site: int) -> list[Slot]:
        """The slots of every reader that `site` is connected to."""
        return [slot for reader in self._readers.get(site, ()) for slot in self._by_reader.get(reader, ())]


def _is_error(variant: Any) -> bool:
    return isinstance(variant, type) and issubclass(variant, Exception)
