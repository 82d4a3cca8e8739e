"""The fold of a journal's effects: the steps that have an undo, and how far each undo has come.

An effect *stands* from its `EffectStarted`, is *pending* from the request for its undo, and is *settled* once that undo
has finished or has used up its attempts. One that failed is pending again if its undo is requested again. Its key names
it, because a retry may put another effect at the same path.
"""

from collections.abc import Sequence

from quoral.core.paths import ROOT, StepPath, prefixes
from quoral.core.statuses import ExecutionStatus
from quoral.journal import events as ev


class Effect:
    __slots__ = ("failed_attempts", "failure", "finished", "position", "started")

    def __init__(self, started: ev.EffectStarted, position: int) -> None:
        self.started = started
        self.position = position
        """How many effects started before it."""
        self.finished: ev.EffectFinished | None = None
        self.failure: ev.UndoFailed | None = None
        """Of its undo's latest attempt."""
        self.failed_attempts = 0

    @property
    def order(self) -> tuple[float, tuple[int, ...]]:
        """Sorts the effects of a tree from oldest to newest."""
        origin = self.started.origin
        return (self.started.at, (self.position,)) if origin is None else (origin.started_at, origin.positions)


class Effects:
    __slots__ = (
        "_count",
        "_generations",
        "_standing_below",
        "ending",
        "failed",
        "is_retried",
        "kept",
        "keys",
        "open",
        "pending",
        "undone",
    )

    def __init__(self) -> None:
        self.open: dict[str, Effect] = {}
        """Those that stand or are pending, by key."""
        self.pending: dict[str, Effect] = {}
        self.failed: dict[str, Effect] = {}
        """Those whose undo has used up its attempts, so that they may still be there."""
        self.keys: set[str] = set()
        """Of every effect that has started here, or has been taken over from a child."""
        self.undone: set[StepPath] = set()
        """Where an undo has been settled, until that place is reset."""
        self.kept: dict[StepPath, frozenset[int]] = {}
        """The branches whose answers were used, of each launch that has discarded the others."""
        self.ending: ev.ExecutionStopped | None = None
        """How the execution ends once everything is undone."""
        self.is_retried = False
        """Whether a retry has yet to reset the steps that were undone."""
        self._standing_below: dict[StepPath, dict[str, Effect]] = {}
        self._generations: dict[StepPath, int] = {}
        self._count = 0

    @property
    def has_any(self) -> bool:
        """Whether an effect has ever started."""
        return self._count > 0

    def standing_below(self, path: StepPath) -> list[Effect]:
        return list(self._standing_below.get(path, {}).values())

    def generation(self, path: StepPath) -> int:
        """Grows each time that `path`, or a place above it, is reset."""
        return sum(self._generations.get(prefix, 0) for prefix in prefixes(path)) if self._generations else 0

    def retry(self) -> None:
        self.ending, self.is_retried = None, self.has_any

    def apply(self, event: ev.Event) -> None:
        if isinstance(event, ev.EffectStarted):
            self._start(event)
        elif isinstance(event, ev.UndoRequested) and event.key in self.failed:
            effect = self.open[event.key] = self.pending[event.key] = self.failed.pop(event.key)
            effect.failure, effect.failed_attempts = None, 0
        elif isinstance(event, ev.EffectEvent):
            self._advance(self.open[event.key], event)
        elif isinstance(event, ev.BranchesDiscarded):
            self.kept[event.path] = frozenset(event.kept)
        elif isinstance(event, ev.UndoAllRequested):
            self.ending = event.stop
            for effect in () if event.stop.status is ExecutionStatus.FINISHED else self.standing_below(ROOT):
                self._request(effect)
        elif isinstance(event, ev.StepsReset):
            self.is_retried = False
            self.undone.difference_update(event.paths)
            for path in event.paths:
                self._generations[path] = self._generations.get(path, 0) + 1

    def _start(self, event: ev.EffectStarted) -> None:
        effect = self.open[event.key] = Effect(event, self._count)
        self._count += 1
        self.keys.add(event.key)
        if event.origin is not None:
            self.pending[event.key] = effect
            return
        for prefix in prefixes(event.path):
            self._standing_below.setdefault(prefix, {})[event.key] = effect

    def _advance(self, effect: Effect, event: ev.EffectEvent) -> None:
        if isinstance(event, ev.EffectFinished):
            effect.finished = event
        elif isinstance(event, ev.UndoRequested):
            self._request(effect)
        elif isinstance(event, ev.UndoFailed) and event.retry_at is not None:
            effect.failure = event
            effect.failed_attempts += 1
        elif not isinstance(event, ev.UndoStarted):
            self._request(effect)
            del self.open[event.key], self.pending[event.key]
            # After a finish, only failed undos run. One from a child that stands says nothing about the rest of it.
            is_after_finish = self.ending is not None and self.ending.status is ExecutionStatus.FINISHED
            does_child_stand = effect.started.origin is not None and bool(self._standing_below.get(event.path))
            if not (isinstance(event, ev.EffectDropped) or is_after_finish or does_child_stand):
                self.undone.add(event.path)
            if isinstance(event, ev.UndoFailed):
                effect.failure, self.failed[event.key] = event, effect

    def _request(self, effect: Effect) -> None:
        key = effect.started.key
        self.pending[key] = effect
        for prefix in prefixes(effect.started.path):
            self._standing_below.get(prefix, {}).pop(key, None)


def beginnings(events: Sequence[ev.Event]) -> dict[StepPath, int]:
    """The position of the first event at each path since it was last reset, in that order."""
    began: dict[StepPath, int] = {}
    for position, event in enumerate(events):
        if isinstance(event, ev.PathEvent) and event.path != ROOT:
            began.setdefault(event.path, position)
        elif isinstance(event, ev.StepsReset):
            for path in event.paths:
                del began[path]
    return began
