"""An event loop on virtual time that holds several pretend processes, and can freeze any of them.

A callback belongs to the process named in its context. A frozen process gets no callbacks, so one that is never
thawed has died as by `kill -9`: no `finally` of its code runs.
"""

import asyncio
import heapq
from contextvars import ContextVar
from itertools import count

from quoral.core.clock import Clock

PROCESS = ContextVar("process", default=None)
START = 1_000_000.0
MAX_CALLBACKS = 300_000


class Violation(AssertionError):
    """A guarantee was broken."""


def require(condition, message):
    if not condition:
        raise Violation(message)


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = START
        self.tasks = []
        """Every task ever made. None may be collected during a run, which would run a dead process's code."""
        self._timers = []
        self._order = count()
        self._callbacks = 0
        self._frozen = {}

    def time(self):
        return self.now

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def create_task(self, coro, **options):
        if options.get("name") == "quoral detached":  # It drops the caller's variables, and stays in its process.
            options["context"].run(PROCESS.set, PROCESS.get())
        task = super().create_task(coro, **options)
        self.tasks.append((PROCESS.get() if options.get("context") is None else options["context"].get(PROCESS), task))
        return task

    def freeze(self, process):
        self._frozen.setdefault(process, [])

    def thaw(self, process):
        self._ready.extend(self._frozen.pop(process, ()))

    def unwind(self):
        """End every task, the dead processes' too."""
        self._callbacks = 0
        for process in list(self._frozen):
            self.thaw(process)
        while pending := [task for _, task in self.tasks if not task.done()]:
            for task in pending:
                task.cancel()
            self.run_until_complete(asyncio.wait(pending, timeout=1))

    def _run_once(self):
        ready, timers = self._ready, self._timers
        if not ready:
            require(timers, "nothing is left to run, and the run has not ended")
            self.now = max(self.now, timers[0][0])
        while timers and timers[0][0] <= self.now:
            ready.append(heapq.heappop(timers)[2])
        self._callbacks += len(ready)
        require(self._callbacks < MAX_CALLBACKS, "something is spinning")
        for _ in range(len(ready)):
            handle = ready.popleft()
            if handle._cancelled:
                continue
            held = self._frozen.get(handle._context.get(PROCESS))
            if held is None:
                handle._run()
            else:
                held.append(handle)

    def _write_to_self(self):
        pass


class LoopClock(Clock):
    def __init__(self, loop):
        self.time = self.monotonic = loop.time
        self.call_at = loop.call_at
