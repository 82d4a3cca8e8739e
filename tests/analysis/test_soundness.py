"""Random flows: whatever the analyser lets a step ask for, the engine gives it a value of that type."""

import contextlib
from itertools import count
from random import Random
from typing import Annotated

import pytest
from pydantic import TypeAdapter

from quoral import (
    Answer,
    Choice,
    Failure,
    From,
    StepFailedError,
    Vote,
    case_of,
    group,
    optional,
    parallel,
    route,
    router,
    start,
    to,
)
from tests.support.flows import Doc, Note, Probe, Risk, Score, execute, problems, step

OUTPUTS = [(Score,), (Score,), (Risk,), (Note,), (Score, Risk), (Score, None), (None,)]
ASKED = [
    *(Score, Risk, Note, Score | Risk, Score | None, Answer[Score], Vote[Score], list[Failure]),
    *(list[Score], list[Risk], list[Score | Risk], list[Score | None], list[list[Score]], list[Answer[Score]]),
]


def union(variants):
    return variants[0] if len(variants) == 1 else variants[0] | variants[1]


class Maker:
    """Makes the same flow from the same seed, with a probe wherever one is asked for."""

    def __init__(self, seed, asked):
        self.random, self.luck, self.asked = Random(seed), Random(seed), asked
        self.numbers = count()
        self.steps, self.probes = [], {}
        self.flow = self.path(start(Doc), 3).finish(None)

    def step(self, variants=None, fails=0.0):
        variants = variants or self.random.choice(OUTPUTS)

        def run():
            if self.luck.random() < fails:
                raise KeyError
            kind = self.luck.choice(variants)
            return kind and kind()

        self.steps.append(step(f"s{next(self.numbers)}", gives=union(variants), does=run))
        return self.steps[-1]

    def probe(self, path):
        place = next(self.numbers)
        annotations = [
            Annotated[asked, From(self.steps[-1])] if is_from and self.steps else asked
            for asked, is_from in self.asked(place)
        ]
        for annotation in annotations:
            probe = Probe(annotation, name=f"probe {place} {len(self.probes)}")
            self.probes[probe.step.name] = annotation, probe
            path = path.to(probe.step)
        return path

    def path(self, path, depth):
        for _ in range(self.random.randint(1, 2)):
            path = self.probe(path)
            kinds = [self.switch, self.routes, self.loop, self.risky, self.launch, self.launch, self.groups]
            is_leaf = not depth or self.random.random() < 0.3
            path = path.to(self.step()) if is_leaf else self.random.choice(kinds)(path, depth - 1)
        return self.probe(path)

    def inner(self, depth):
        return self.path(to(self.step(fails=0.05)), depth) if self.random.random() < 0.6 else self.step(fails=0.05)

    def switch(self, path, depth):
        variants = self.random.choice([(Score, Risk), (Score, None)])
        return path.to(self.step(variants)).switch(*(self.path(case_of(one), depth) for one in variants))

    def routes(self, path, depth):
        extra = self.step()
        choices = [Choice("one"), Choice("many"), Choice("many", [extra.name])]
        pick = router(lambda: self.luck.choice(choices), name=f"r{next(self.numbers)}")
        many = route("many").parallel(self.inner(depth), optional(extra)).join()
        return path.route(pick, self.path(route("one"), depth), self.probe(many))

    def loop(self, path, depth):
        return path.loop(self.path(to(self.step((None,))), depth), max_iterations=self.random.randint(1, 3))

    def risky(self, path, depth):
        return path.to(self.step(fails=0.5)).on_error(KeyError, self.inner(depth))

    def launch(self, path, depth):
        if self.random.random() < 0.3:
            items = step(f"s{next(self.numbers)}", gives=list[int], does=lambda: [0] * self.luck.randint(0, 2))
            launch = path.to(items).for_each(self.inner(depth))
        else:
            branches = [self.inner(depth) for _ in range(self.random.randint(1, 2))]
            launch = path.parallel(*branches, *branches[: self.random.randint(0, 1)])
        joins = [
            launch.join(),
            launch.join(failures="skip"),
            launch.join_quorum(min=1),
            launch.join_quorum(min=1, max=2),
            path.parallel(self.step(self.random.choice(OUTPUTS[:-1])).times(3)).join_vote(),
        ]
        joined = self.random.choice(joins)
        return joined.on_join_error(StepFailedError, self.inner(depth)) if self.random.random() < 0.4 else joined

    def groups(self, path, depth):
        first, second = self.step(fails=0.5), self.inner(depth)
        groups = [self.path(group(member), depth) for member in (first, second)]
        return path.to(parallel(first, second).join_quorum_groups(*groups))


@pytest.mark.parametrize("seed", [*range(40), 87, 272])
async def test_an_accepted_parameter_always_gets_its_type(seed):
    def everything(place):
        picker = Random(seed * 1000 + place)
        return [(asked, picker.random() < 0.2) for asked in picker.sample(ASKED, 4)]

    trial = Maker(seed, everything)
    refused = {found.path.rpartition("/")[2] for found in problems(trial.flow)}
    assert refused <= trial.probes.keys()
    names = iter(trial.probes)
    maker = Maker(seed, lambda place: [asked for asked in everything(place) if next(names) not in refused])
    for _ in range(4):
        with contextlib.suppress(StepFailedError):
            await execute(maker.flow)
    for annotation, probe in maker.probes.values():
        for (value,) in probe.runs:
            assert TypeAdapter(annotation).validate_python(value) == value
