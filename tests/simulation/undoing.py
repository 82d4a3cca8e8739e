"""The same random runs with an undo on most actions and tools, and the checks on what is taken back.

To look at a seed: `python -m tests.simulation --undo --seeds 1 --from SEED --show`.
"""

import asyncio
from functools import lru_cache
from random import Random

from msgspec import json
from msgspec.structs import replace

from quoral import Context, action
from quoral.dispatch.catalog import Catalog
from quoral.flow.steps import undo_action
from quoral.journal import events as ev
from tests.simulation.flows import FEATURES, _Generator, plain, rate
from tests.simulation.loop import PROCESS, require
from tests.simulation.work import Work
from tests.simulation.world import SEEDS_PER_FLOW, World


async def take_back(value: int, output: int | None, ctx: Context) -> None:
    await ctx.deps.undo(ctx, value, output)


async def take_back_call(input: int, output: int | None, ctx: Context) -> None:
    await ctx.deps.undo(ctx, input, output)


async def take_back_score(answer: int, output: int | None, ctx: Context) -> None:
    await ctx.deps.undo(ctx, answer, output)


class _UndoGenerator(_Generator):
    def action(self, function):
        has_undo = function in (plain, rate) and self.chance(0.7)
        undo = take_back if function is plain else take_back_score
        return action(function, name=self.name(function.__name__), undo=undo if has_undo else None, **self.policy())

    def agent(self, depth):
        agent, undo = super().agent(depth), undo_action(take_back_call)
        agent.tools = tuple(replace(each, undo=undo) if each.kind == "function" else each for each in agent.tools)
        return agent

    def workflow(self, depth, *, is_root=False):
        workflow = super().workflow(depth, is_root=is_root)
        workflow.plan = replace(workflow.plan, undo_on_failure=self.chance(0.5))
        return workflow


@lru_cache(maxsize=64)
def _random_workflow(seed):
    rng = Random(f"flow with undos {seed}")
    features = {feature for feature in FEATURES if rng.random() < 0.6}
    if seed % 2:
        features |= {"best", "revisions"}
    return _UndoGenerator(rng, features).workflow(2, is_root=True)


class UndoWork(Work):
    def __init__(self, world, seed):
        super().__init__(world, seed)
        self.began = {}
        """By idempotency key: the execution, path and input of each step with an undo that has run."""

    def forget_key(self, execution_id, path):
        self._keys.pop((execution_id, path), None)

    def _check_start(self, task, ctx, value, kind):
        world, key, plan = self._world, ctx.idempotency_key, ctx._frame.plan
        if kind == "tool" or f"{plan.name}/{ctx.step.name}" in plan.undos:
            require(key in world.effects, f"{ctx.step.path} ran before it was stored as begun")
            self.began[key] = ctx.execution_id, ctx.step.path, value
            require(key not in world.settled or not self._counts(task), f"{ctx.step.path} ran under an undone key")
        if self._counts(task):
            super()._check_start(task, ctx, value, kind)

    async def undo(self, ctx, value, output):
        with self._world.checking():
            self._check_undo(ctx, value, output)
        await asyncio.sleep(self._rng.choice((0, 0, 0.5, 2)))
        if self._rng.random() < self._failure_odds * 2:
            raise RuntimeError("a staged failure of an undo")

    def _check_undo(self, ctx, value, output):
        world, key = self._world, ctx.idempotency_key.removesuffix("-undo")
        if PROCESS.get().is_dead or world.database.rows[ctx._env.id].epoch != ctx._env.journal.epoch:
            return
        path = world.effects[key][1]
        require(key not in world.settled, f"the undo of {path} ran again after it was recorded")
        require(key in world.requested, f"{path} is undone, and nothing stored asks for that")
        require(self.began.get(key, (0, 0, value))[2] == value, f"the undo of {path} was given another input")
        require(output == world.outputs.get(key, output), f"the undo of {path} was given {output}")
        here = [other for process, other in self._running.values() if other._env is ctx._env]
        require(all(other.idempotency_key != key for other in here), f"{path} is undone while it runs")


class UndoWorld(World):
    command = f"{World.command} --undo"

    def __init__(self, seed, crash_at=None):
        super().__init__(seed, crash_at)
        self.workflow = _random_workflow(seed // SEEDS_PER_FLOW)
        self.versions, self.plans = [self.workflow], Catalog([self.workflow.plan])
        self.work = UndoWork(self, seed)
        self.effects = {}
        """By key: the execution and the path where each was stored as begun."""
        self.outputs = {}
        self.settled = set()
        self.requested = set()
        """The keys whose undo was asked for, each checked against what was stored at that moment."""
        self._failed = set()
        self._latest = {}
        """By execution and path: the key of the effect or child that is there now."""
        self._abandoned = set()
        """The children that their parents have cancelled and not retried."""

    def _request(self, execution_id, event):
        key, child = event.key, self.ledgers.get(event.key)
        has_failed = child is not None and child.stop is not None and child.stop.status == "failed"
        is_unused = has_failed or key in self._abandoned or self._is_unused(execution_id, event.path)
        require(is_unused or key in self._failed, f"{event.path} is undone, and nothing stored says that it is unused")
        self._reopen(key)

    def _reopen(self, key):
        self.requested.add(key)
        if key in self._failed:
            self._failed.remove(key)
            self.settled.remove(key)

    def _way_up(self, execution_id, path):
        yield execution_id, path
        yield from ((link.execution_id, link.path) for link in self.ledgers[execution_id].started.ancestors[::-1])

    def _is_unused(self, execution_id, path, *, may_retry=False):
        """With `may_retry`, a failed launch that no side path took over still has a use for its branches."""
        ledger = self.ledgers[execution_id]
        for at, launch in ledger.launches.items():
            if launch.decided is not None and path.startswith(f"{at}/"):
                is_handled = any(f"{at}/".startswith(f"{above}/") for above in ledger.handled)
                if may_retry and not launch.decided.is_reached and not is_handled:
                    continue
                used = launch.answers if launch.decided.is_reached or at in ledger.handled else ()
                if int(path.removeprefix(f"{at}/").partition("/")[0]) not in used:
                    return True
        return False

    def _notice(self, execution_id, ledger, event):
        match event:
            case ev.EffectStarted(origin=None):
                self.effects[event.key] = execution_id, event.path
                self._latest[execution_id, event.path] = event.key
            case ev.EffectStarted():
                require(self._latest[execution_id, event.path] in self.requested, f"{event} was not asked for")
                self._reopen(event.key)
            case ev.UndoRequested():
                self._request(execution_id, event)
            case ev.StepFinished() if (execution_id, event.path) in self._latest:
                self.outputs[self._latest[execution_id, event.path]] = json.decode(event.output)
            case ev.UndoFinished() | ev.UndoFailed(retry_at=None):
                require(event.key not in self.settled, f"{event} settles an undo twice")
                self.settled.add(event.key)
                if type(event) is ev.UndoFailed:
                    self._failed.add(event.key)
            case ev.UndoAllRequested() if event.stop.status != "finished":
                self.requested.update(key for key, (id, _) in self.effects.items() if id == execution_id)
            case ev.ChildStarted(is_retry=True):
                self._abandoned.discard(event.child_id)
            case ev.ChildCancelled() if (execution_id, event.path) in self._latest:
                self._abandoned.add(self._latest[execution_id, event.path])
            case ev.StepsReset():
                self._reset(execution_id, ledger, event)
            case ev.ChildReported() if ledger.retries:
                return  # A reset may have put another child at its path.
            case ev.ExecutionStopped() if execution_id in self.roots and event.status.has_ended:
                self._check_undone(execution_id)
        if type(event) is ev.ExecutionStopped and event.error and "until it is undone" in event.error.message:
            require(self._failed, f"{event} blames an undo, and none has failed")
            self._root_stopped.set()
            return  # A retry that is refused walks no step.
        super()._notice(execution_id, ledger, event)

    def _reset(self, execution_id, ledger, event):
        for path in event.paths:
            self.work.forget_key(execution_id, path)
            self._latest.pop((execution_id, path), None)
            for inner in [at for id, at in self.work._keys if id == execution_id and at.startswith(f"{path}/")]:
                self.work.forget_key(execution_id, inner)
            for records in (ledger.outputs, ledger.turns, ledger.launches, ledger.given, ledger.verdicts):
                records.pop(path, None)
            for paths in (ledger.failures, ledger.handled, ledger.working, ledger._queued):
                paths.discard(path)
        for path, index in event.branches:
            launch = ledger.launches[path]
            launch.ended, launch.decided = [each for each in launch.ended if each.index != index], None
            ledger.handled.discard(path)

    def _check_undone(self, root):
        """At the end of a root, whatever began is undone if it was not used, and still there if it was."""
        may_retry = self.ledgers[root].stop.status == "failed"
        for key, (execution_id, path, _) in self.work.began.items():
            places = list(self._way_up(execution_id, path))
            if places[-1][0] != root:
                continue
            keys = [key, *(id for id, _ in places[:-1])]
            is_replaced = any(self._latest.get(place) != each for place, each in zip(places, keys, strict=True))
            is_unused = any(self._is_unused(*place, may_retry=may_retry) for place in places)
            if is_replaced:
                require(key in self.settled, f"{path} of {execution_id} was replaced, and was not undone")
                require(key not in self._failed, f"{path} of {execution_id} was replaced though its undo failed")
            elif is_unused or any(self._has_given_up(id, may_retry) for id, _ in places):
                require(key in self.settled, f"{path} of {execution_id} was not used, and was not undone")
            elif all(self._has_finished(*place) for place in places):
                require(key not in self.settled, f"{path} of {execution_id} was used, and was undone")

    def _has_given_up(self, execution_id, may_retry):
        ledger = self.ledgers[execution_id]
        status = ledger.stop and ledger.stop.status
        if status == "cancelled" and may_retry and execution_id in self._abandoned:
            return False  # A launch that failed has stopped it, and a retry goes on with it.
        return status == "cancelled" or (status == "failed" and ledger.plan.undo_on_failure)

    def _has_finished(self, execution_id, path):
        ledger = self.ledgers[execution_id]
        return (
            ledger.stop is not None
            and ledger.stop.status == "finished"
            and path.partition("/tool.")[0] in ledger.outputs
        )
