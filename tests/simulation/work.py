"""What the steps of a random flow do, and the checks at the moment when one starts."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from random import Random

from quoral import Reject, Veto
from quoral.core.paths import split_revision
from quoral.models.exchange import Prompt, ToolResult
from quoral.testing import CallTool, Reply, ScriptedModel
from tests.simulation.dataflow import arriving_at
from tests.simulation.loop import PROCESS, require

DURATIONS = (None, 0, 0.25, 0.5, 0.5, 1, 1, 2, 3, 6)
_ACTIONS = ("number", "numbers", "variant")
_JUDGING = ("verdict", "criticism", "score")
_STEP = ContextVar("step")


def _check_conversation(request):
    """A revision is sent each earlier rejection, and the results of the tools that each earlier run called."""
    if revision := split_revision(request.step.path)[1]:
        prompts = [message for message in request.messages if isinstance(message, Prompt)]
        has_results = len(request.tool_results) >= revision * len(request.tools)
        require(len(prompts) == revision + 1 and has_results, f"{request.step.path} lost its conversation")


class Work:
    """The `deps` of every process."""

    def __init__(self, world, seed):
        self._world = world
        self._rng = rng = Random(f"work {seed}")
        self._failure_odds = rng.choice((0, 0.05, 0.2))
        self._stubborn_odds = rng.choice((0, 0, 0.2))
        self._durations = DURATIONS[: rng.choice((2, 7, 10, 10))]
        self._refusals = rng.choice((0, 0, 2))
        """How many more times the provider may refuse the key."""
        self._numbers = count(100)
        self._running = {}
        self._keys = {}
        self.runs = 0

    def number(self):
        return next(self._numbers)

    def model_options(self):
        """A script is not told whose request it answers, so an interceptor says."""

        async def intercept(runtime, call):
            _STEP.set(runtime)
            return await call()

        async def reply(request):
            has_results = isinstance(request.messages[-1], ToolResult)
            with self._world.checking():
                _check_conversation(request)
            answer = await self.run(_STEP.get(), request.input, "second turn" if has_results else "turn")
            if self._refusals and self._rng.random() < 0.3:
                self._refusals -= 1
                return Reply(status=401)
            if request.tools and not has_results:
                return Reply(calls=[CallTool(name, input=request.input) for name in request.tools])
            return answer

        return {"model": ScriptedModel({}, default=reply), "intercept": intercept}

    async def run(self, ctx, value, kind):
        rng, task = self._rng, asyncio.current_task()
        self.runs += 1
        self._running[task] = PROCESS.get(), ctx
        try:
            with self._world.checking():
                self._check_start(task, ctx, value, kind)
            await self._take_time()
        finally:
            del self._running[task]
        if rng.random() < (self._failure_odds / 4 if kind in _JUDGING else self._failure_odds):
            raise RuntimeError("a staged failure of a step")
        output = self._output(kind)
        if kind in _ACTIONS and ctx._frame.plan.state is not None:
            ctx.state.log.append(str(output))
        return output

    async def _take_time(self):
        duration = self._rng.choice(self._durations)
        if self._rng.random() < self._stubborn_odds:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(1)
        if duration is not None:
            await asyncio.sleep(duration)

    def _output(self, kind):
        rng = self._rng
        match kind:
            case "numbers":
                return [self.number() for _ in range(rng.choice((0, 2, 3, 3, 3, 3, 4)))]
            case "variant":
                return rng.choice((float, str))(self.number())
            case "route":
                return rng.choice(("left", "left", "right"))
            case "flag":
                return rng.random() < 0.4
            case "score":
                return rng.randrange(4)
            case "criticism":
                return rng.choices((True, False, Reject("again"), Veto("never")), (12, 4, 8, 1))[0]
            case "verdict":
                return rng.choices((True, False, Reject("no"), Veto("never")), (16, 2, 2, 1))[0]
        return self.number() + rng.randrange(2) * 1_000_001

    def _check_start(self, task, ctx, value, kind):
        path = ctx.step.path
        require(ctx.execution_id in self._world.ledgers, f"{path} came before its execution was stored")
        ledger = self._world.ledgers[ctx.execution_id]
        key = self._keys.setdefault((ctx.execution_id, path), ctx.idempotency_key)
        require(key == ctx.idempotency_key, f"the idempotency key of {path} changed")
        if not self._counts(task):
            return
        is_paid = kind.endswith("turn") and ledger.turns[path] > (kind == "second turn")
        require(not ledger.is_settled(path) and not is_paid, f"{path} ran again after it was recorded")
        require(kind != "tool" or ledger.turns[path.rpartition("/")[0]], f"{path} came before its turn was stored")
        expected, state = arriving_at(ledger, path)
        require(value == expected, f"{path} was given {value}, and the stored events give {expected}")
        if ledger.plan.state is not None and kind in _ACTIONS:
            require(ctx.state.log == state, f"{path} saw the state {ctx.state.log}, not {state}")
        self._check_limits(ctx, ledger)

    def _counts(self, task):
        """An owner that was cut off or replaced cannot know it yet, and may start a step whose result goes nowhere."""
        process, ctx = self._running[task]
        row = self._world.database.rows[ctx.execution_id]
        return not (process.is_dead or task.cancelling()) and row.epoch == ctx._env.journal.epoch

    def _check_limits(self, ctx, ledger):
        # A cancellation takes a turn of the loop for each level of tasks that it passes.
        running = [run for task, run in self._running.items() if self._counts(task) and not run[1]._frame.is_cut_off()]
        busy = {
            other.execution_id
            for process, other in running
            if not process.has_frozen and other._env.root_id == ctx._env.root_id
        }
        limit = self._world.workflow.plan.max_concurrent_executions
        require(len(busy) <= limit, f"{sorted(busy)} run at once, and max_concurrent_executions is {limit}")
        paths = [other.step.path for _, other in running if other.execution_id == ctx.execution_id]
        require(paths.count(ctx.step.path) <= 1, f"{ctx.step.path} runs twice at once")
        losers = tuple(f"{path}/" for path, launch in ledger.launches.items() if launch.decided)
        for path, launch in ledger.launches.items():
            below = [each for each in paths if each.startswith(f"{path}/") and not each.startswith(losers)]
            branches = {each.removeprefix(f"{path}/").partition("/")[0] for each in below}
            require(len(branches) <= (launch.node.max_concurrency or 99), f"{below} pass max_concurrency")
