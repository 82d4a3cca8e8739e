"""Which paths of a journal a fork keeps.

The execution's own path and each branch of a launch is a *sequence*, in which things begin in the order of the flow. A
cut drops its place and the rest of its sequence, and the rest of every sequence around it. The launches in between are
decided again, and their other branches stay. A step that was undone is cut too, if the fork could build on it.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from math import inf

from quoral.core.paths import ROOT, StepPath, below, branches_above, nearest, prefixes, step_name
from quoral.journal import events as ev
from quoral.journal.replay import ReplayState


class Cut:
    """A journal, and what is dropped from it. Nothing is until `apply`."""

    def __init__(self, events: Sequence[ev.Event]) -> None:
        self.events = events
        self.replay = ReplayState(events)
        self.steps = {event.path: event for event in events if type(event) is ev.StepStarted}
        """The latest start of each."""
        self.reopened: set[StepPath] = set()
        """The places above a cut, such as launches and their branches. What was concluded there is void."""
        self._began: dict[StepPath, int] = {}
        self._ends: dict[StepPath, int] = {}
        """For each sequence that is cut, the position from which it is dropped."""
        for position, event in enumerate(events):
            if type(event) is ev.StepsReset:
                for path in event.paths:
                    self._began.pop(path, None)
            elif isinstance(event, ev.PathEvent):
                for path in prefixes(event.path):
                    self._began.setdefault(path, position)

    def names(self) -> dict[StepPath, str]:
        """The name of each step, launch and arbiter that has begun."""
        names = {path: step_name(path) for path in self.replay.launches}
        names |= {path: started.step for path, started in self.steps.items() if path in self._began}
        return names | {path: checked.arbiter for path, checked in self.replay.checks.items()}

    def find(self, wanted: str) -> list[StepPath]:
        """The places with this name or path. A part of a step stands for the step."""
        found = list(self._places_by_name.get(wanted, ()))
        if wanted and wanted in self._began:
            found.append(nearest(self._leaves, StepPath(wanted)) or StepPath(wanted))
        return found

    def apply(self, places: Iterable[StepPath], *, after: Iterable[StepPath] = ()) -> None:
        """Drop `places` and what follows them, and what follows the steps in `after`."""
        for place in places:
            self._cut(place, self._began[place])
        for step in after:
            self._cut(step, 1 + self._last_began[step])
            self.reopened.add(step)
        effects, leaves = self.replay.effects, self._leaves
        gone = effects.undone | {effect.started.path for effect in effects.pending.values()}
        undone = {nearest(leaves, path) or path for path in gone}
        while needed := [path for path in undone if self.keeps(path) and self.may_build_on(path)]:
            for path in needed:
                self._cut(path, self._began[path])

    def keeps(self, path: StepPath) -> bool:
        """Whether the records at `path` stay."""
        if path == ROOT or path not in self._began:
            return False
        return all(self._began[place] < self._ends.get(sequence, inf) for sequence, place in self._sequences(path))

    def _cut(self, place: StepPath, position: int) -> None:
        for sequence, inner in self._sequences(place):
            end = position if inner == place else self._began[inner] + 1
            self._ends[sequence] = min(end, self._ends.get(sequence, end))
        self.reopened.update(prefixes(place))

    def _sequences(self, path: StepPath) -> Iterable[tuple[StepPath, StepPath]]:
        """Each sequence around `path`, innermost first, with `path` or the launch in it that holds `path`."""
        for launch, index in branches_above(self.replay.launches, path):
            yield below(launch.started.path, index), path
            path = launch.started.path
        yield ROOT, path

    def may_build_on(self, step: StepPath) -> bool:
        """Not if the path went on without it: as a loser of a launch that stays decided, or a handled failure."""
        if any(path in self.replay.handled and path not in self.reopened for path in prefixes(step)):
            return False
        kept = self.replay.effects.kept
        return not any(
            launch.decided is not None
            and launch.decided.is_reached
            and launch.started.path not in self.reopened
            and index not in kept.get(launch.started.path, (index,))
            for launch, index in branches_above(self.replay.launches, step)
        )

    @cached_property
    def _places_by_name(self) -> dict[str, list[StepPath]]:
        places: dict[str, list[StepPath]] = {}
        for path, name in self.names().items():
            places.setdefault(name, []).append(path)
        return places

    @cached_property
    def _last_began(self) -> dict[StepPath, int]:
        """For each place, the position at which the last thing in it began."""
        in_order = sorted(self._began, key=self._began.__getitem__)
        return {place: self._began[path] for path in in_order for place in prefixes(path)}

    @cached_property
    def _leaves(self) -> dict[StepPath, StepPath]:
        """The steps that hold only their own parts. A router's path holds its route too."""
        return {path: path for path, started in self.steps.items() if started.kind != "router"}

    def is_sealed(self, path: StepPath) -> bool:
        """Whether the fork goes on from an outcome at or above `path`, so that nothing there runs again."""
        replay = self.replay
        for place in prefixes(path):
            launch = replay.launches.get(place)
            is_reached = launch is not None and launch.decided is not None and launch.decided.is_reached
            is_finished = type(replay.steps.get(place)) is ev.StepFinished and self.steps[place].kind != "router"
            if (is_reached or is_finished or place in replay.handled) and place not in self.reopened:
                return True
        return False


def paths_above(paths: Collection[StepPath]) -> set[StepPath]:
    """`paths`, and every path that holds one of them."""
    return {prefix for path in paths for prefix in prefixes(path)}
