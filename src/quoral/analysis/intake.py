"""What a join gives, and how it enters the scope.

A type that one branch gives enters as that value. A type that several branches, copies or items give enters
as a list, and its single slot is ambiguous. The shape comes from the launch, never from which answers count;
a group in which only one branch gives a type has that value as well as the list.
A list that a nested join made adds its items to the outer list.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import NoneType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.annotations import NONE, Variants, element_of, list_of, names_of, union_of, variants_in
from quoral.analysis.branches import AnalysedBranch
from quoral.analysis.scope import Ambiguity, Fact, Offer, Origin, Place, Producer, Scope
from quoral.analysis.slots import Slot
from quoral.core.joins import JoinKind
from quoral.core.values import Failure, Ranking, Vote
from quoral.flow.steps import Step

FAILURES = list[Failure]


def _outcome_type(kind: JoinKind, answers: Variants) -> Any:
    if kind == "vote" and answers - NONE:  # `None` abstains, so it never wins.
        return Vote[union_of(answers - NONE)]  # type: ignore[misc]
    return Ranking[union_of(answers)] if kind == "best" and answers else None  # type: ignore[misc]


class BranchOutputs:
    """The types that a launch's branches give, whatever its join."""

    def __init__(self, branches: list[AnalysedBranch], listed: list[AnalysedBranch], kind: JoinKind) -> None:
        self.branches = branches
        self.outcome = _outcome_type(kind, frozenset().union(*(branch.answer for branch in branches)))
        """The `Vote[T]` or `Ranking[T]` that the join gives beside its answer."""
        self.listed = listed
        """One for each of the plan's branches."""
        self.annotations: dict[Any, Any] = {NoneType: NoneType}
        self.givers: defaultdict[tuple[Any, Step | None], list[AnalysedBranch]] = defaultdict(list)
        self.steps: defaultdict[Any, set[Step]] = defaultdict(set)
        for branch in branches:
            for variant, offer in branch.offers.items():
                self.annotations[variant] = offer.annotation
                self.steps[variant] |= offer.steps
                for producer in (None, *offer.steps):
                    self.givers[variant, producer].append(branch)
        self.nested = {
            variant: variants_in(element_of(variant))
            for branch in branches
            for variant, offer in branch.offers.items()
            if offer.is_gathered
        }
        self.in_nested = frozenset().union(*self.nested.values())
        self.lists = self.nested | {list_of(items): items for items in self._listed_items() if items - NONE}
        """The variants of the items of each list that a join can make."""

    def givers_of(self, variants: Iterable[Any], producer: Step | None = None) -> list[AnalysedBranch]:
        return list(dict.fromkeys(one for variant in variants for one in self.givers.get((variant, producer), ())))

    def sources_of(self, gathered: Any, producer: Step | None = None) -> list[AnalysedBranch]:
        """The branches that add to a list, with an answer or with a list of their own."""
        items = self.lists[gathered] - NONE
        inner = [gathered, *(list_of([item]) for item in items & self.in_nested)]
        nested = [one for own in inner for one in self.givers_of([own], producer) if one.has_gathered(own)]
        return list(dict.fromkeys([*nested, *self.givers_of(items, producer)]))

    def is_in_nested_list(self, variants: Variants, producer: Step | None) -> bool:
        return any(
            producer is None or producer in self.steps[gathered]
            for gathered, items in (self.nested.items() if variants & self.in_nested else ())
            if variants & items
        )

    def list_annotation(self, gathered: Any) -> Any:
        if gathered in self.nested:
            return self.annotations[gathered]
        return list_of(self.annotations[item] for item in self.lists[gathered])

    def _listed_items(self) -> Iterable[Variants]:
        answers = [branch.answer for branch in self.branches]
        alone = [frozenset({variant}) for variant in self.steps]
        unions = [*answers, frozenset().union(*answers)]
        for items in dict.fromkeys([*alone, *unions, *(union - NONE for union in unions)]):
            givers = self.givers_of(items - NONE)
            if len(self.branches) == 1 or len(givers) > 1 or any(branch.is_repeated for branch in givers):
                yield items


class CountedAnswers(Struct, frozen=True, kw_only=True):
    """Which answers a join, one of its groups or its error handlers receive."""

    name: str
    least: Mapping[AnalysedBranch, int]
    """The branches whose answers it may receive, each with how many it surely does."""
    picks_one: bool = False
    has_outcome: bool = False
    """Whether a `Vote` or a `Ranking` takes the place of the lists."""
    is_vote: bool = False
    has_failures: bool = True


class _IntakeBuilder:
    def __init__(
        self, pass_: AnalysisPass, given: BranchOutputs, counting: CountedAnswers, scope: Scope, place: Place
    ) -> None:
        self.pass_, self.given, self.counting, self.scope, self.place = pass_, given, counting, scope, place
        self.site = pass_.site()
        self.lists = {} if counting.has_outcome else given.lists
        self.gives: defaultdict[AnalysedBranch, dict[int, plan.Give]] = defaultdict(dict)
        """By the number of the source slot."""
        self.started: list[tuple[int, ...]] = []

    def touched(self) -> list[Slot]:
        steps = {variant: set(steps) for variant, steps in self.given.steps.items()}
        for gathered, items in self.given.lists.items():
            behind = set().union(*(self.given.steps.get(variant, ()) for variant in (gathered, *items)))
            if gathered in self.lists:
                steps.setdefault(gathered, set()).update(behind)
            for item in items if gathered in self.given.nested else ():
                steps.setdefault(item, set()).update(behind)
        if self.given.outcome:
            steps[self.given.outcome] = set()
        slots = self.pass_.slots
        plain = (slot for variant, by in steps.items() for slot in slots.holding(variant, by, self.place.launches))
        return list(dict.fromkeys([*plain, *slots.watching(self.site)]))

    def fill(self, slot: Slot) -> Fact:
        """Arrange for the slot to get what belongs in it, and say what is then known of it."""
        lists = [
            variant for variant in slot.variants & self.lists.keys() if self.given.sources_of(variant, slot.producer)
        ]
        singles = self.singles(slot.variants, slot.producer)
        is_mixed = len(lists) + bool(singles) > 1 and not (self.counting.picks_one and singles)
        if is_mixed or any(branch.gives_several(slot.variants) for branch in self.counted(singles)):
            return Fact(ambiguity=Ambiguity(False, f"{self.counting.name} gives several values of that type"))
        if self.counting.picks_one and singles:
            return self._fill_single(slot, singles)
        if lists:
            return self._fill_list(slot, lists[0])
        if self.is_several(slot.variants, slot.producer):
            return self._ambiguous(slot)
        return self._fill_single(slot, singles)

    def singles(self, variants: Variants, producer: Step | None = None) -> list[AnalysedBranch]:
        """The branches that give one of `variants` as one value."""
        if self.counting.picks_one:
            return self.given.givers_of(variants, producer)
        return [
            branch
            for branch in self.given.givers_of(_without_none(variants), producer)
            if not all(map(branch.has_gathered, variants & branch.offers.keys()))
        ]

    def is_several(self, variants: Variants, producer: Step | None = None) -> bool:
        givers = self.counted(self.given.givers_of(_without_none(variants), producer))
        return len(givers) > 1 or any(one.is_many for one in givers) or self.given.is_in_nested_list(variants, producer)

    def is_sure(self, variants: Variants, producer: Step | None, givers: list[AnalysedBranch]) -> bool:
        if not self.counting.picks_one:
            return any(self.counting.least.get(branch) and branch.covers(variants, producer) for branch in givers)
        winning = variants | NONE if self.counting.is_vote else variants
        return len(givers) == len(self.given.branches) and all(branch.covers(winning, producer) for branch in givers)

    def counted(self, branches: list[AnalysedBranch]) -> list[AnalysedBranch]:
        return [branch for branch in branches if branch in self.counting.least]

    def _fill_single(self, slot: Slot, givers: list[AnalysedBranch]) -> Fact:
        counted = self.counted(givers)
        for branch in counted:
            self._give(branch, branch.slot(slot.variants, slot.producer), "singles", slot)
        gap = "" if self.is_sure(slot.variants, slot.producer, givers) else f"{self.counting.name} may go on without it"
        return Fact(frozenset(Producer(branch.name) for branch in counted), gap) if counted else self._left_out()

    def _fill_list(self, slot: Slot, gathered: Any) -> Fact:
        items, producers = self.lists[gathered], set()
        for branch in self.counted(self.given.sources_of(gathered, slot.producer)):
            apart = (list_of([item]) for item in items & self.given.in_nested)
            nested = (
                [gathered] if branch.has_gathered(gathered) else sorted(filter(branch.has_gathered, apart), key=repr)
            )
            for own in nested:
                self._give(branch, branch.slot(frozenset({own}), slot.producer), "extends", slot)
            for item in branch.offers:
                if item in items and (item is not NoneType or item in branch.answer):
                    self._give(branch, branch.slot(frozenset({item}), slot.producer), "lists", slot)
            least = self.counting.least[branch] if branch.covers(items, slot.producer) else 0
            producers.add(Producer(branch.name, least, None if nested else branch.copies, is_listed=True))
        if not producers:
            return self._left_out()
        self.started.append((self.pass_.slots.number(slot),))
        return Fact(frozenset(producers))

    def _ambiguous(self, slot: Slot) -> Fact:
        older = sorted({producer.name for producer in self.scope.fact(slot).producers})
        reason = f"{self.counting.name} gives list[{names_of(slot.variants)}]"
        if older and slot.producer is None:
            return Fact(ambiguity=Ambiguity(True, f"{reason}, which is newer than the one from {older[0]}"))
        return Fact(ambiguity=Ambiguity(False, reason))

    def _left_out(self) -> Fact:
        return Fact(gap=f"{self.counting.name} does not count the branch that gives it")

    def _give(self, branch: AnalysedBranch, source: Slot, how: str, target: Slot) -> None:
        number, gives = self.pass_.slots.number(source), self.gives[branch]
        give = gives.get(number) or plan.Give(number)
        gives[number] = replace(give, **{how: (*getattr(give, how), self.pass_.slots.number(target))})

    def offers(self) -> dict[Any, Offer]:
        given, offers = self.given, {}
        for variant in given.steps:
            alone = frozenset({variant})
            givers = self.singles(alone)
            if self.counted(givers) and (self.counting.picks_one or not self.is_several(alone)):
                is_gathered = any(branch.has_gathered(variant) for branch in givers)
                annotation, steps = given.annotations[variant], frozenset(given.steps[variant])
                offers[variant] = Offer(annotation, steps, self.is_sure(alone, None, givers), is_gathered)
        for gathered, items in self.lists.items():
            if self.counted(given.sources_of(gathered)):
                steps = frozenset().union(*(given.steps.get(variant, ()) for variant in (gathered, *items)))
                passes_out = gathered in given.nested or not (self.counting.picks_one or items & offers.keys())
                offers.setdefault(gathered, Offer(given.list_annotation(gathered), steps, True, True, passes_out))
        return offers

    def answer(self, offers: dict[Any, Offer]) -> Variants:
        """The one value that the join is taken to give, if there is one."""
        counted = list(self.counting.least)
        answers = frozenset().union(*(branch.answer for branch in counted))
        if not all(branch.answer for branch in counted):
            return frozenset()
        single = answers - NONE if self.counting.is_vote else answers
        is_one = self.counting.picks_one or (len(counted) == 1 and not counted[0].is_repeated)
        if is_one and single <= offers.keys() and self.is_sure(single, None, counted):
            return single
        passing = [variant for variant, offer in offers.items() if offer.passes_out]
        if answers and all(branch.answer == answers for branch in counted) and list_of(answers) in passing:
            return frozenset({list_of(answers)})
        return frozenset(passing) if len(passing) == 1 and offers[passing[0]].is_sure else frozenset()

    def unions(self, offers: dict[Any, Offer]) -> dict[Variants, bool]:
        """The unions of which at most one variant enters the scope, each with whether one surely does."""
        origins = [origin for branch in self.counting.least for origin in branch.origins]
        unions = dict.fromkeys(union for origin in origins for union in (origin.answer, *origin.unions))
        return {
            union: self.is_sure(union, None, self.singles(union))
            for union in unions
            if len(union) > 1 and union <= offers.keys() and (self.counting.picks_one or not self.is_several(union))
            if not any(branch.gives_several(union) for branch in self.singles(union))
        }

    def own_slot(self, offers: dict[Any, Offer], variant: Any, *, passes_out: bool) -> int | None:
        """Offer a value that the join makes itself. Gives its slot, if anything reads it."""
        offers[variant] = Offer(variant, frozenset(), True, passes_out=passes_out)
        slot = Slot(frozenset({variant}))
        if slot not in self.pass_.slots.holding(variant, (), self.place.launches):
            return None
        self.scope.learn(slot, Fact(frozenset({Producer(self.counting.name)})))
        return self.pass_.slots.number(slot)


def _without_none(variants: Variants) -> Variants:
    """A `None` belongs to the branch that gives the other variants, and not to any that may also give `None`."""
    return variants - NONE or variants


def take_in(
    pass_: AnalysisPass, given: BranchOutputs, counting: CountedAnswers, scope: Scope, place: Place
) -> plan.Intake:
    """Put the answers that `counting` receives into `scope`, and say how the engine must do the same."""
    intake = _IntakeBuilder(pass_, given, counting, scope, place)
    touched = intake.touched()
    for slot in touched:
        fact = intake.fill(slot)
        if slot.reader is None:
            scope.learn(slot, fact)
    pass_.note_writes(touched)
    offers = intake.offers()
    answer, unions = intake.answer(offers), intake.unions(offers)
    failures = intake.own_slot(offers, FAILURES, passes_out=False) if counting.has_failures else None
    has_outcome = counting.has_outcome and given.outcome
    outcome = intake.own_slot(offers, given.outcome, passes_out=True) if has_outcome else None
    scope.last = (Origin(intake.site, counting.name, offers, answer, is_join=True, unions=unions),)
    return plan.Intake(
        clears=pass_.slots.numbers(touched),
        lists=tuple(intake.started),
        gives=tuple(tuple(intake.gives[branch].values()) for branch in given.listed),
        failures=failures,
        outcome=outcome,
    )
