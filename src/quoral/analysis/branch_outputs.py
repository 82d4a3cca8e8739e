"""Which branches of a launch give which types, and the lists that a join could make of them."""

from collections import defaultdict
from collections.abc import Iterable
from types import NoneType
from typing import Any

from quoral.analysis.annotations import NONE, Variants, element_of, list_of, union_of, variants_in
from quoral.analysis.branches import AnalysedBranch
from quoral.core.values import Vote
from quoral.flow.steps import Step


class BranchOutputs:
    """The types that a launch's branches give, whatever its join."""

    def __init__(self, branches: list[AnalysedBranch], listed: list[AnalysedBranch], *, is_vote: bool) -> None:
        self.branches = branches
        voted = frozenset().union(*(branch.answer for branch in branches)) - NONE
        self.vote: Any = Vote[union_of(voted)] if is_vote and voted else None  # type: ignore[misc]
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
