"""One store that several apps open in turn or at once, and steps that keep count of their runs."""

import asyncio
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

from quoral import App, Context, seconds
from quoral.stores.memory.database import MemoryDatabase
from quoral.stores.memory.store import MemoryStore
from quoral.testing import VirtualClock
from tests.support.flows import Doc, Score, step


class Site:
    """Each `app()` is another owner of the same store, as another process would be."""

    def __init__(self, kind, folder):
        self.clock = VirtualClock(autojump=True)
        self.runs = Counter()
        """How often each step has started."""
        self.cancelled = []
        self.running = self.peak = 0
        self.started = defaultdict(asyncio.Event)
        self.gates = defaultdict(asyncio.Event)
        self._database = MemoryDatabase(self.clock)
        self._address = f"sqlite:///{folder / 'quoral.db'}" if kind == "sqlite" else None
        self._began = self.clock.time()

    @property
    def elapsed(self):
        return self.clock.time() - self._began

    def app(self, **options):
        return App(store=self._address or MemoryStore(self._database), clock=self.clock, **options)

    def step(self, name, input=Doc, output=Score, *, does=None, takes=0, is_gated=False, fails=0):
        """An action that waits `takes` virtual seconds or for its gate, and fails its first `fails` runs."""

        async def run(value, context):
            self.runs[name] += 1
            is_failing = self.runs[name] <= fails
            self.started[name].set()
            self.running += 1
            self.peak = max(self.peak, self.running)
            try:
                if takes:
                    await context.clock.sleep(seconds(takes))
                if is_gated:
                    await self.gates[name].wait()
            except asyncio.CancelledError:
                self.cancelled.append(name)
                raise
            finally:
                self.running -= 1
            if is_failing:
                raise ValueError(f"{name} broke")
            return does(value) if does else output()

        return step(name, input, Context, gives=output, does=run)


async def until(read, is_met=bool):
    """Look at the store until it shows what another owner is about to write."""
    async with asyncio.timeout(20):
        while not is_met(value := await read()):
            await asyncio.sleep(0.005)
    return value


async def settled(app, id):
    """The execution once some other owner has ended it."""
    return await until(lambda: app.get(id), lambda result: result.status.has_ended)


def states(result, launch=0):
    return [branch.state for branch in result.launches[launch].branches]


@asynccontextmanager
async def serving(site, *workflows, deps=None, **options):
    """A worker, which is stopped gracefully on the way out."""
    stop = asyncio.Event()
    async with site.app(workflows=workflows, deps=deps) as app:
        worker = asyncio.create_task(app.serve(stop=stop, **options))
        try:
            yield app
        finally:
            stop.set()
            await worker
