"""What the analyser knows of a path's scope: a fact for each slot, and where the latest value came from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from quoral.analysis.annotations import Variants
from quoral.analysis.slots import Slot
from quoral.core.paths import StepPath, below
from quoral.flow.steps import Location, Step


class Place(Struct, frozen=True):
    """Where in a flow the analyser is."""

    path: StepPath
    location: Location
    launches: int = 0
    """How many launches it is inside."""
    placement: Any = None
    """The `placement=` of the nearest such launch that has one."""

    def at(self, location: Location, key: str = "") -> "Place":
        return Place(below(self.path, key) if key else self.path, location, self.launches, self.placement)


class Producer(Struct, frozen=True):
    """A step that fills a slot, and with how many answers if the slot is a join's list."""

    name: str
    least: int = 1
    most: int | None = 1
    is_listed: bool = False


class Ambiguity(Struct, frozen=True):
    """Why binding a slot would be a guess."""

    is_stale: bool
    reason: str


class Fact(Struct, frozen=True):
    producers: frozenset[Producer] = frozenset()
    gap: str = ""
    """Why the slot may be empty. Without one it is surely filled."""
    ambiguity: Ambiguity | None = None


UNKNOWN = Fact(gap="a path to here does not produce one")


class Offer(Struct, frozen=True):
    """One variant that a step or a join gives."""

    annotation: Any
    steps: frozenset[Step]
    is_sure: bool
    is_gathered: bool = False
    """Whether it is a list that a join made."""
    passes_out: bool = True
    """Whether an enclosing join takes it, if it is the last thing that a branch gives."""


class Origin(Struct, frozen=True):
    """A step or a join that may have been the last to give a value."""

    site: int
    name: str
    offers: dict[Any, Offer]
    answer: Variants
    """If it gives one value: the variants of which that is surely one."""
    is_join: bool = False
    is_model: bool = False
    unions: dict[Variants, bool] = {}
    """Further sets of variants of which it gives at most one, each with whether it surely does."""
    switched_at: int = -1
    """The site of the latest switch on it. A branch whose case gives nothing new answers with it."""

    def covers(self, variants: Variants, producer: Step | None = None) -> bool:
        """Whether it surely gives one of `variants`."""
        own = {
            variant
            for variant in variants & self.offers.keys()
            if producer is None or self.offers[variant].steps == {producer}
        }
        is_sure = any(self.offers[variant].is_sure for variant in own)
        sure_unions = (self.answer, *(union for union, is_certain in self.unions.items() if is_certain))
        return is_sure or any(union and union <= own for union in sure_unions)


NOTHING = Origin(-1, "nothing", {}, frozenset())


class Scope:
    """Holds only what differs from its parent, so that forking and merging cost no more than the changes."""

    def __init__(self, place: Place, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.place = place
        """Of the latest node on the path."""
        self.has_finished = False
        """Whether every way through the path so far ends in a finish."""
        self.facts: dict[Slot, Fact] = {}
        self.last: tuple[Origin, ...] = parent.last if parent else (NOTHING,)
        self.choices: frozenset[Any] = parent.choices if parent else frozenset()
        """The choices by a model that lead here."""

    def fork(self) -> "Scope":
        return Scope(self.place, self)

    def copy(self) -> "Scope":
        """Another fork of the same parent, which knows what this one does."""
        copied = Scope(self.place, self.parent)
        copied.facts, copied.last = dict(self.facts), self.last
        return copied

    def fact(self, slot: Slot) -> Fact:
        scope: Scope | None = self
        while scope:
            if slot in scope.facts:
                return scope.facts[slot]
            scope = scope.parent
        return UNKNOWN

    def learn(self, slot: Slot, fact: Fact) -> None:
        self.facts[slot] = fact

    def finish(self) -> None:
        self.has_finished = True

    def merge(self, forks: Sequence["Scope"]) -> None:
        """Go on from any of these forks that has not finished. If all have, so has this scope."""
        if not (ends := [fork for fork in forks if not fork.has_finished]):
            self.finish()
            return
        seen: defaultdict[Slot, list[Fact]] = defaultdict(list)
        for end in ends:
            for slot, fact in end.facts.items():
                seen[slot].append(fact)
        for slot, facts in seen.items():
            self.learn(slot, either(facts if len(facts) == len(ends) else [*facts, self.fact(slot)]))
        self.last = tuple({(one.site, one.answer): one for end in ends for one in end.last}.values())
        self.choices = frozenset().union(*(end.choices for end in ends))
        self.place = ends[0].place


def either(facts: Sequence[Fact]) -> Fact:
    """What is true whichever of `facts` holds."""
    return Fact(
        frozenset().union(*(fact.producers for fact in facts)),
        next((fact.gap for fact in facts if fact.gap), ""),
        next((fact.ambiguity for fact in facts if fact.ambiguity), None),
    )


def answer_of(origins: Iterable[Origin]) -> dict[Any, Any]:
    """The variants of the one value that these give, with their annotations. Empty if any gives none or several."""
    found: dict[Any, Any] = {}
    for origin in origins:
        if not origin.answer:
            return {}
        found |= {variant: offer.annotation for variant, offer in origin.offers.items() if variant in origin.answer}
    return found
