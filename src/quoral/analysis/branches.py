"""Reads the branches of a launch. A branch's answer is whatever it gives last."""

from functools import cached_property
from types import NoneType
from typing import Any

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.annotations import NONE, Need, Variants, is_generic, union_of
from quoral.analysis.scope import NOTHING, Offer, Place, Scope, answer_of
from quoral.analysis.slots import Slot
from quoral.core.values import Ranking, Vote
from quoral.flow import segments as s
from quoral.flow.steps import Step


class AnalysedBranch:
    """One distinct step or sub-path of a launch, with all of its copies."""

    def __init__(self, pass_: AnalysisPass, member: s.Listed, name: str, scope: Scope, place: Place) -> None:
        self.target = pass_.identify(member.target)
        self.name = name
        self.copies: int | None = 0
        """`None` when it runs for each item of an unbounded list."""
        self.is_repeated = False
        """Whether its answers come as a list, even if there is one."""
        self.is_per_item = False
        self.is_optional = member.when is not None
        self.checks: tuple[tuple[plan.Check, ...], ...] = ()
        self.scorer: plan.StepNode | None = None
        first_site, first_step = pass_.site(), len(pass_.step_needs)
        self.entry = scope
        self.end = scope.fork()
        self.nodes = pass_.read_path(self.target, self.end, place)
        self.reader = pass_.site()
        self.inputs: list[Need] = next(iter(pass_.step_needs[first_step : first_step + 1]), [])
        self.origins = [
            one if first_site < max(one.site, one.switched_at) < self.reader else NOTHING for one in self.end.last
        ]
        for origin in self.origins:
            pass_.slots.connect(origin.site, self.reader)

    def add_copies(self, member: s.Listed, fanout: s.Fanout) -> None:
        if fanout.is_per_item:
            self.is_per_item = self.is_repeated = True
            self.copies = fanout.max_items and -(-fanout.max_items // (fanout.batch_size or 1))
        else:
            self.copies = (self.copies or 0) + (member.copies or 1)
            self.is_repeated |= member.copies is not None or self.copies > 1

    @property
    def is_many(self) -> bool:
        return self.is_per_item or self.copies != 1

    @cached_property
    def offers(self) -> dict[Any, Offer]:
        """What may pass from it to the join."""
        merged: dict[Any, Offer] = {}
        for origin in self.origins:
            for variant, offer in origin.offers.items():
                if offer.passes_out:
                    other = merged.get(variant, offer)
                    is_gathered = offer.is_gathered or other.is_gathered
                    merged[variant] = Offer(offer.annotation, offer.steps | other.steps, False, is_gathered)
        return merged

    @cached_property
    def answer(self) -> Variants:
        """The variants of its one answer, or nothing if it gives none or several values."""
        giving = [origin for origin in self.origins if origin is not NOTHING]
        variants = frozenset(answer_of(giving))
        return variants | NONE if variants and len(giving) < len(self.origins) else variants

    @property
    def annotation(self) -> Any:
        """The type of its answer. Only for a branch that has one."""
        return union_of(self.offers[one].annotation if one in self.offers else one for one in self.answer)

    @cached_property
    def steps(self) -> frozenset[Step]:
        """The steps that may give its answer."""
        return frozenset().union(*(offer.steps for offer in self.offers.values()))

    def covers(self, variants: Variants, producer: Step | None = None) -> bool:
        return all(origin.covers(variants, producer) for origin in self.origins)

    def gives_several(self, variants: Variants) -> bool:
        """Whether it may end in a join that gives more than one of `variants` at once."""
        return any(
            len(own := (variants & origin.offers.keys()) - NONE) > 1
            and not any(own <= union for union in (origin.answer, *origin.unions))
            for origin in self.origins
        )

    def has_gathered(self, variant: Any) -> bool:
        return variant in self.offers and self.offers[variant].is_gathered

    def slot(self, variants: Variants, producer: Step | None = None) -> Slot:
        """Where the scope that it ends with holds its answer, if that is one of `variants`."""
        if all(map(is_outcome, variants)):
            return Slot(variants)  # A join writes its outcome to this slot alone.
        return Slot(variants, producer, self.reader)

    @property
    def answer_slot(self) -> Slot:
        return self.slot(self.answer - {NoneType})


class BranchIndex:
    """Finds the branches that a group, a weight or an arbiter means: by themselves, their last step or a name."""

    def __init__(self, pass_: AnalysisPass, branches: list[AnalysedBranch]) -> None:
        self._pass = pass_
        self._listed = {key: branch for branch in branches for key in (id(branch.target), branch.name)}
        self._answering: dict[int | str, list[AnalysedBranch]] = {}
        for branch in branches:
            names = {branch.name, *(step.name for step in branch.steps)}
            keys: list[int | str] = [*names, *map(id, {branch.target, *branch.steps})]
            for key in keys:
                self._answering.setdefault(key, []).append(branch)

    def every(self, given: Any) -> list[AnalysedBranch]:
        return self._answering.get(self._key(given), [])

    def one(self, given: Any) -> AnalysedBranch | None:
        found = self.every(given)
        return self._listed.get(self._key(given)) or (found[0] if len(found) == 1 else None)

    def _key(self, given: Any) -> int | str:
        return given if isinstance(given, str) else id(self._pass.identify(given))


def is_outcome(variant: Any) -> bool:
    """Whether it is what a join says of how it chose its one answer."""
    return is_generic(variant, Vote) or is_generic(variant, Ranking)


def name_of(pass_: AnalysisPass, given: Any) -> str:
    """A step's name. A sub-path goes by its last step, unless it was named."""
    target = pass_.identify(given)
    if not isinstance(target, s.Chain):
        return target.name if isinstance(target, Step) else str(target)
    if target.name:
        return target.name
    for segment in reversed(target.segments()):
        if isinstance(segment, s.To):
            return name_of(pass_, segment.target)
        if isinstance(segment, s.Loop):
            return name_of(pass_, segment.body)
        if isinstance(segment, s.Joined):
            return segment.fanout.key
    return "path"
