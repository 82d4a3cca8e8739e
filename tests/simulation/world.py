"""One seeded run: processes that share a database, the people who use them, and the checks on what is stored."""

import asyncio
from contextlib import aclosing, contextmanager
from contextvars import Context
from functools import partial
from math import inf
from random import Random
from unittest.mock import patch

from msgspec import json

from quoral import App, Budget, FlowChangedError, PauseClosedError, QuoralError, StoreError, seconds
from quoral.app.reading import make_result
from quoral.core.clock import resolve
from quoral.dispatch.catalog import Catalog
from quoral.engine.tree import keep_alive
from quoral.journal import cache
from quoral.journal import events as ev
from quoral.journal.index import map_pool
from quoral.results.export import archive_json
from tests.simulation.dataflow import arriving_at
from tests.simulation.faults import Faults
from tests.simulation.flows import MAX_DEPTH, random_workflow
from tests.simulation.ledger import Ledger
from tests.simulation.loop import PROCESS, START, Loop, LoopClock, Violation, require
from tests.simulation.store import Database, FaultyStore
from tests.simulation.versions import changed_version, rollback_version
from tests.simulation.work import Work

BATCH_CALLS = 6
SEEDS_PER_FLOW = 10
PATIENCE = 5000
"""Virtual seconds, far more than the longest flow needs."""
TICK = 100
MAX_DELAY = 4
"""How late a worker may act on a deadline, through a slow store."""


class Process:
    def __init__(self, world, *, serves, versions):
        self.world = world
        self.serves, self.versions = serves, versions
        self.is_dead = self.is_frozen = self.has_frozen = False
        self.context = Context()
        self.context.run(PROCESS.set, self)
        self.store = FaultyStore(self)
        options = world.work.model_options() if any(plan.model_steps for plan in world.plans.every()) else {}
        self.app = App(store=self.store, clock=world.clock, workflows=versions, deps=world.work, **options)
        self.opened, self.gone = world.loop.create_future(), world.loop.create_future()
        self.stop = asyncio.Event()
        self.main = self.spawn(self._live())
        self.main.add_done_callback(world.check_task, context=Context())

    def spawn(self, work):
        return self.world.loop.create_task(work, context=self.context.copy())

    async def _live(self):
        async with self.app:
            resolve(self.opened)
            await (
                self.app.serve(max_executions=3, stop=self.stop, grace=seconds(1)) if self.serves else self.stop.wait()
            )
        resolve(self.gone)

    def crash(self):
        self.is_dead = True
        self.world.loop.freeze(self)
        self.store.kill()
        resolve(self.gone)
        self.world.replace(self)

    def freeze(self):
        if not self.is_frozen:
            self.is_frozen = self.has_frozen = True
            self.world.loop.freeze(self)
            Context().run(self.store.stall)
            self.world.loop.call_later(self.world.rng.choice((1, 4, 8, 20)), self._thaw, context=Context())

    def _thaw(self):
        self.is_frozen = False
        if not self.is_dead:
            self.store.revive()
            self.world.loop.thaw(self)


class World:
    command = "python -m tests.simulation"

    @classmethod
    def simulate(cls, seed, crash_at=None):
        """The world after its run. An error has a note with the command that repeats it."""
        world = cls(seed, crash_at)
        try:
            world.run()
        except Exception as error:
            crash = "" if crash_at is None else f" --crash-at {crash_at}"
            error.add_note(f"{cls.command} --seeds 1 --from {seed}{crash} --show")
            raise
        return world

    def __init__(self, seed, crash_at=None):
        self.rng = rng = Random(f"world {seed}")
        self.loop = Loop()
        self.clock = LoopClock(self.loop)
        self.database = Database(self.clock)
        self.workflow = random_workflow(seed // SEEDS_PER_FLOW)
        self.is_batch = seed % 5 == 4
        self.versions = [self.workflow]
        if seed % 5 == 2:
            self.workflow = rollback_version(self.workflow)
            self.versions = [self.workflow, changed_version(self.workflow, seed)]
        self.plans = Catalog(each.plan for each in self.versions)
        self._passing = (StoreError, FlowChangedError) if len(self.versions) > 1 else StoreError
        """The errors after which a caller tries again, perhaps with another version."""
        self.roots = ["run:0", "run:1", "run:2"] if self.is_batch else ["run"]
        self.faults = Faults(seed, crash_at)
        self.work = Work(self, seed)
        self.ledgers = {}
        self.history = []
        """Every commit, as `(time, write)`."""
        self.processes = []
        self._everyone = []
        self._has_workers = rng.random() < 0.5
        """With workers, nobody asks twice for a run to go on, so a lost wake-up shows as a hang."""
        self._keep_alive = {"MIN_EVENTS": 0, "SECONDS_PER_EVENT": 0.02} if seed % 4 == 3 else {"MIN_EVENTS": inf}
        """These flows are too small to be kept alive by themselves."""
        self._cache = {"MIN_EVENTS": 0 if seed % 3 == 1 else cache.MIN_EVENTS}
        """Most are also too small to be kept in memory while they are paused."""
        self._has_retried = False
        self._people = []
        self._answered_in_time = set()
        self._root_stopped = asyncio.Event()
        self._verdict = self.loop.create_future()

    def run(self):
        self.loop.set_exception_handler(lambda _, context: self._fail(context.get("exception") or Violation(context)))
        self.loop.call_at(START + PATIENCE, self._fail, Violation("the run never ended"))
        self.loop.call_later(TICK, self._tick)
        self.loop.create_task(self._direct(), context=Context()).add_done_callback(self.check_task)
        try:
            with patch.multiple(keep_alive, **self._keep_alive), patch.multiple(cache, **self._cache):
                self.loop.run_until_complete(self._verdict)
        finally:
            resolve(self._verdict)
            for process in self._everyone:
                process.is_dead = False
            self.faults.stop()
            self.loop.unwind()
            self.loop.close()

    def _tick(self):
        """A shared store calls its watchers every second. Only a caller without workers may rely on that."""
        if len(self._everyone) > 1 and not self._has_workers:
            self.database.notify(("mail", "work"))
        self.loop.call_later(TICK, self._tick)

    def _fail(self, error):
        if not self._verdict.done():
            self._verdict.set_exception(error)

    def check_task(self, task):
        if not task.cancelled() and task.exception() is not None:
            self._fail(task.exception())

    @contextmanager
    def checking(self):
        """A check runs inside the engine, which would take its failure for the step's or the store's."""
        try:
            yield
        except Exception as error:
            self._fail(error)

    def replace(self, process):
        if process in self.processes:
            self.processes.remove(process)
            self._start_process(process.serves, process.versions)

    def _start_process(self, serves, versions):
        self.processes.append(Process(self, serves=serves, versions=versions))
        self._everyone.append(self.processes[-1])

    def committed(self, write):
        if self._verdict.done():
            return
        self.history.append((self.loop.now, write))
        with self.checking():
            if write.position == 0:
                self.ledgers[write.execution_id] = Ledger(write.events[0], self._plan_of(write.events[0]))
            ledger = self.ledgers[write.execution_id]
            for event in write.events:
                ledger.add(event)
                self._notice(write.execution_id, ledger, event)
            for child in write.children:
                self._check_child(ledger, child)

    def _plan_of(self, started, flow=None):
        return self.plans.versions(started.workflow, flow or started.flow)[0]

    def _any_version(self):
        return self.rng.choice(self.versions) if len(self.versions) > 1 else self.workflow

    def _notice(self, execution_id, ledger, event):
        if type(event) is ev.ExecutionContinued and event.migration is not None:
            ledger.plan = self._plan_of(ledger.started, event.migration.flow)
        elif type(event) is ev.PauseOpened:
            is_approval, shown = event.path.endswith("/approval"), json.decode(event.input)
            value = shown["arguments"]["input"] if is_approval else shown
            require(value == arriving_at(ledger, event.path)[0], f"{event} shows the wrong value")
            if event.expires_at is None or self.rng.random() < 0.7:
                self._meanwhile(self._answer(event.id, True if is_approval else self.work.number()))
        elif type(event) is ev.PauseClosed:
            require(event.reason == "withdrawn" or event.id not in self._answered_in_time, f"{event} loses an answer")
        elif (
            type(event) is ev.JoinDecided
            and execution_id in self.roots
            and "/" not in event.path
            and self._is_attended()
        ):
            require(event.at < ledger.launches[event.path].latest_deadline + MAX_DELAY, f"{event} is overdue")
        elif type(event) is ev.CallEnded and self.is_batch:
            spent = self.database.spend.get(map_pool("run"))
            require(spent is None or spent.calls <= BATCH_CALLS, f"{event} passes the budget of the batch")
        elif type(event) is ev.ChildReported and event.stop.status == "finished":
            path_of = (each for each in self.ledgers.values() if each.started.ancestors)
            child = next(each for each in path_of if _link(each) == (execution_id, event.path))
            require(child.stop == event.stop, f"{event} is not what the child stored")
        elif type(event) is ev.ExecutionStopped:
            if event.status in ("finished", "failed"):
                expected = arriving_at(ledger, None)
                output = json.decode(event.output) if event.status == "finished" else None
                require(output == (expected and expected[0]), f"{event} should give {expected}")
            if execution_id in self.roots:
                self._root_stopped.set()

    def _is_attended(self):
        return self._has_workers and not self.faults.staged and len(self._everyone) == len(self.processes)

    def _check_child(self, parent, child):
        started, path = child.started, child.started.ancestors[-1].path
        require(child.id not in self.ledgers, f"{child.id} was created twice")
        require(json.decode(started.input) == arriving_at(parent, path)[0], f"{path} starts from the wrong value")
        require(started.workflow != self.workflow.name or len(started.ancestors) < MAX_DEPTH, "max_depth was passed")
        self.ledgers[child.id] = Ledger(started, self._plan_of(started))

    def _meanwhile(self, work):
        self._people.append(self.loop.create_task(work, context=Context()))
        self._people[-1].add_done_callback(self.check_task)

    async def _call(self, use, *, patience=None):
        """Use the app of some process, and again after each fault. Past `patience`, the caller leaves."""
        while True:
            process = self.rng.choice(self.processes)
            await asyncio.wait([process.opened, process.gone], return_when="FIRST_COMPLETED")
            task = process.spawn(_outcome(use, process.app))
            await asyncio.wait([task, process.gone], timeout=patience, return_when="FIRST_COMPLETED")
            if not task.done():
                task.cancel()
                patience = None
            elif not task.cancelled() and not isinstance(task.result(), self._passing) and not process.stop.is_set():
                return task.result()
            await asyncio.sleep(self.rng.choice((1 / 64, 1, 5)))

    async def _answer(self, pause_id, answer):
        await asyncio.sleep(self.rng.choice((0, 0.5, 1, 3, 12)))
        method = self.rng.choice(("answer", "resume"))
        outcome = await self._call(lambda app: getattr(app, method)(pause_id, answer))
        require(not isinstance(outcome, Exception) or isinstance(outcome, PauseClosedError), repr(outcome))
        if not isinstance(outcome, Exception) and self.loop.now < (self.database.pauses[pause_id].closes_at or inf):
            self._answered_in_time.add(pause_id)

    async def _cancel(self):
        await asyncio.sleep(self.rng.randrange(40) / 4)
        if self.ledgers:
            target = self.rng.choice((next(iter(self.ledgers)), *self.ledgers))
            outcome = await self._call(lambda app: app.cancel(target))
            require(not isinstance(outcome, Exception), repr(outcome))
            if target in self.roots and not self._has_retried and not self.ledgers[target].retries:
                tree = (row for row in self.database.rows.values() if row.root_id == target)
                require(all(row.outcome.status.has_ended for row in tree), "cancel left work")

    async def _redeploy(self):
        await asyncio.sleep(self.rng.randrange(40) / 4)
        process = self.rng.choice(self.processes)
        self.replace(process)
        process.stop.set()

    async def _direct(self):
        rng = self.rng
        for number in range(rng.randint(1, 3)):
            versions = [self._any_version()] if number else self.versions
            self._start_process(self._has_workers and (number == 0 or rng.random() < 0.6), versions)
        for odds, meddle in ((0.2, self._cancel), (0.2, self._redeploy), (0.1, self._execute)):
            if rng.random() < odds:
                self._meanwhile(meddle())
        await self._see_through(retry=False)
        for _ in range(rng.choice((0, 1, 2))):
            if self._unsuccessful():
                await self._see_through(retry=True)
        await self._wind_down()
        resolve(self._verdict)

    def _status(self, root):
        stop = self.ledgers[root].stop if root in self.ledgers else None
        return stop and stop.status

    def _unsuccessful(self):
        return [root for root in self.roots if self._status(root) in ("failed", "cancelled")]

    async def _run(self, app, retry):
        if not self.is_batch:
            return [await app.execute(self._any_version(), 1, id="run", retry=retry)]
        budget = Budget(calls=BATCH_CALLS)
        rows = app.map(self.workflow, [1, 2, 3], id="run", max_concurrency=2, budget=budget, retry=retry)
        async with aclosing(rows):
            results = [result async for result in rows]
        ids, is_whole = sorted(result.id for result in results), all(each.status != "interrupted" for each in results)
        require(ids == (self.roots if is_whole else self.roots[: len(ids)]), f"the batch gave the rows {ids}")
        return results

    async def _execute(self, retry=False):
        patience = self.rng.choice((None, None, None, 0, 2))
        outcome = await self._call(lambda app: self._run(app, retry), patience=patience)
        for result in [outcome.result] if isinstance(outcome, Exception) else outcome:
            require(result is not None, f"execute raised {outcome!r}")
            if result.status == "finished":
                require(result.output == json.decode(self.ledgers[result.id].stop.output), "output")
            if self.rng.random() < 0.1:
                _look_at(result)

    async def _see_through(self, *, retry):
        retries = {root: self.ledgers[root].retries for root in self._unsuccessful() if retry}
        self._has_retried = retry
        if retry and self._has_workers:
            for root in retries:
                await self._call(partial(App.retry, id=root))
        else:
            await self._execute(retry)

        def is_over(root):
            return (
                self._status(root)
                and self._status(root).has_ended
                and self.ledgers[root].retries > retries.get(root, -1)
            )

        while not all(map(is_over, self.roots)):
            if self._has_workers and self.ledgers.keys() >= set(self.roots):
                self._root_stopped.clear()
                await self._root_stopped.wait()
            else:
                await asyncio.sleep(self.rng.choice((1, 4, 10)))
                await self._execute(any(self.ledgers[root].retries == count for root, count in retries.items()))

    async def _wind_down(self):
        """With the faults over, a worker has time to tidy up. Then nothing may be left."""
        self.faults.stop()
        if not self._has_workers and (self.faults.staged or len(self._everyone) > len(self.processes)):
            self._start_process(True, self.versions)
        await asyncio.sleep(200)
        database = self.database
        require(all(task.done() for task in self._people), "a call never returned")
        for row in database.rows.values():
            require(row.outcome.status.has_ended, f"{row.id} is left {row.outcome.status}")
            require(not database.is_live(row.owner), f"{row.id} is still held")
        require(all(pause.state != "open" for pause in database.pauses.values()), "a pause is left open")
        require(not database.holds and not database.inboxes, f"{database.holds} and {database.inboxes} are left")
        if self.rng.random() < 0.3:
            _look_at(make_result(self.roots[0], {row.id: row.events for row in database.rows.values()}, self.plans))
        for process in self.processes:
            process.stop.set()
        await asyncio.wait([process.gone for process in self._everyone])
        await asyncio.sleep(1 / 64)
        left = [task for process, task in self.loop.tasks if process and not process.is_dead and not task.done()]
        require(not left, f"tasks outlived their app: {left}")


def _link(ledger):
    return ledger.started.ancestors[-1].execution_id, ledger.started.ancestors[-1].path


async def _outcome(use, app):
    try:
        return await use(app)
    except QuoralError as error:
        return error


def _look_at(result):
    json.encode(archive_json(result), enc_hook=str)
    str(result)
    result._repr_html_()
