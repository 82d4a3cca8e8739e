"""Wakes what waits: a branch when its pause or child has changed, and a task when the store has."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import inf

from quoral.core.clock import Clock, resolve
from quoral.core.paths import StepPath, nearest, prefixes, split
from quoral.journal import events as ev

_WAKING = frozenset((ev.PauseAnswered, ev.ChildReported, ev.ChildWoken, ev.QueueLeft))
"""A branch around a child that leaves the queue must work out its deadline again."""


class Wakeups:
    """The pauses and children of one execution that have changed since their branch last looked.

    A launch that has rested stands for all that is below it, so that whoever waits for it names only its path.
    """

    __slots__ = ("_changed_at", "_deferred", "_launches", "_watchers")

    def __init__(self, history: Iterable[ev.Event]) -> None:
        self._changed_at: dict[StepPath, float] = {}
        self._watchers: dict[StepPath, Callable[[], None]] = {}
        self._launches: dict[StepPath, bool] = {}
        """Whether each has been waited for as a whole."""
        self._deferred: dict[StepPath, list[StepPath]] = {}
        """For each resting launch, what has changed in it."""
        for event in history:
            if type(event) is ev.LaunchStarted:
                self._launches.setdefault(event.path, False)
            elif type(event) is ev.BranchPaused:
                for path in event.waits:
                    self.clear(path)
                    if path in self._launches:
                        self._launches[path] = True
            elif type(event) in _WAKING and isinstance(event, ev.PathEvent):
                self.notify(event)

    def notify(self, event: ev.PathEvent) -> None:
        """Take note of an event that has been journalled."""
        if type(event) in _WAKING:
            above = [path for path in prefixes(event.path) if self._launches.get(path)] if self._launches else ()
            for path in (event.path, *above):
                self._changed_at.setdefault(path, event.at)
                if path in self._watchers:
                    self._wake(path)

    @contextmanager
    def resting(self, launch: StepPath) -> Iterator[None]:
        """Wake no branch of `launch` until the block ends without an error, and then in the order of the changes."""
        self._launches[launch] = True
        self.clear(launch)
        changed = self._deferred[launch] = []
        try:
            yield
        finally:
            del self._deferred[launch]
        for path in sorted(changed, key=lambda path: self.changed_at([path])):
            if path in self._watchers:
                self._watchers[path]()

    def _wake(self, path: StepPath) -> None:
        deferred = nearest(self._deferred, split(path)[0]) if self._deferred else None
        if deferred is None:
            self._watchers[path]()
        else:
            deferred.append(path)

    def clear(self, path: StepPath) -> None:
        """The step at `path` is looking now."""
        self._changed_at.pop(path, None)

    def changed_at(self, paths: Sequence[StepPath]) -> float:
        """When the first of `paths` changed. Infinite if none has."""
        return min((self._changed_at[path] for path in paths if path in self._changed_at), default=inf)

    def watch(self, paths: Sequence[StepPath], wake: Callable[[], None]) -> Callable[[], None]:
        """Call `wake` when any of `paths` changes. Gives the way to stop."""
        self._watchers.update(dict.fromkeys(paths, wake))

        def stop() -> None:
            for path in paths:
                if self._watchers.get(path) is wake:
                    del self._watchers[path]

        return stop


class StoreChanges:
    """Lets a task wait for the store to change without missing a change that came just before."""

    def __init__(self, clock: Clock) -> None:
        self.version = 0
        """Read it before looking at the store, and pass it to `wait`."""
        self._clock = clock
        self._waiters: dict[asyncio.Future[None], None] = {}

    def bump(self) -> None:
        self.version += 1
        for waiter in self._waiters:
            resolve(waiter)

    async def wait(self, version: int, until: float | None = None) -> None:
        """Return once there has been a change since `version`, or at `until` on the app's clock."""
        if version != self.version:
            await asyncio.sleep(0)
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        timer = None if until is None else self._clock.call_at(until, lambda: resolve(waiter))
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            if timer is not None:
                timer.cancel()
