"""Runs a workflow under every finishing order and single failure of its launches."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from inspect import isawaitable
from random import Random
from typing import Any, TypeVar

from quoral.analysis.workflow import Workflow
from quoral.app.app import App
from quoral.app.inputs import check_workflow
from quoral.core.checks import check_count
from quoral.core.durations import check_duration, seconds
from quoral.core.error_records import describe_error
from quoral.core.errors import QuoralError, UsageError
from quoral.results.result import Result
from quoral.stores.memory.store import MemoryStore
from quoral.testing.clock import VirtualClock
from quoral.testing.offline import blocking, model_or_empty_script
from quoral.testing.scheduler import Scheduler, steps_to_order
from quoral.testing.schedules import Orders, Schedule, shrink
from quoral.testing.script import ScriptedModel, ScriptError

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")

_PATIENCE = seconds(30)


class ScheduleError(AssertionError):
    """A check failed under some schedule. What it raised is the `__cause__`.

    Args:
        schedule: The smallest schedule found that breaks the check.
        problem: The message.
        result: The result of the run under that schedule.
    """

    def __init__(self, schedule: Schedule, problem: str, result: Result[Any]) -> None:
        super().__init__(f"{problem}\nTo run only this schedule, pass:\n    schedule={schedule!r}")
        self.schedule = schedule
        self.result = result


@dataclass(frozen=True)
class Exploration:
    """What `explore` covered.

    Args:
        runs: How many schedules it ran.
        is_exhaustive: False if there are schedules that it did not run.
    """

    runs: int
    is_exhaustive: bool


async def explore(
    workflow: Workflow[InputT, OutputT],
    input: InputT,
    check: Callable[[Result[OutputT]], object],
    *,
    model: Any = None,
    deps: Any = None,
    setup: Callable[[], Mapping[str, Any]] = dict,
    failures: bool = True,
    max_runs: int = 500,
    seed: int = 0,
    schedule: Schedule | None = None,
    patience: timedelta = _PATIENCE,
) -> Exploration:
    """Run a workflow under every finishing order and single failure of the steps in its launches.

    Args:
        workflow: The workflow under test.
        input: Its input.
        check: Gets each `Result`, failed ones too. It fails by raising or by returning `False`.
        model: Shared by all runs. Without one, any model call is an error.
        deps: Shared by all runs.
        setup: Called before each run, and gives options for its `App`. Make there whatever a run uses up.
        failures: Whether each step is also made to fail.
        max_runs: Past this many, the schedules are a random sample.
        seed: Fixes that sample.
        schedule: Run only this one.
        patience: The real time that one run may take.

    Raises:
        ScheduleError: The check failed. It has the smallest schedule that makes it fail.
        ScriptError: A model call had no scripted reply.
        UsageError: A run took longer than `patience`, or `schedule` names a step that did not run.
    """
    __tracebackhide__ = True
    check_workflow(workflow)
    check_count("max_runs", max_runs)
    check_duration("patience", patience)
    shared = {"model": model, "deps": deps}
    runner = _ScheduleRunner(workflow, input, check, lambda: {**shared, **setup()}, patience.total_seconds())
    if schedule is None:
        outcome = await _search(runner, failures, max_runs, Random(seed))
        if isinstance(outcome, Exploration):
            return outcome
        await shrink(outcome, list(runner.paths), runner.breaks, max_runs)
    elif not await runner.breaks(schedule):
        _check_used(schedule, runner.paths)
        return Exploration(1, is_exhaustive=False)
    raise runner.report()


explore_sync = blocking(explore)


@dataclass
class _ScheduleRunner:
    """Runs the workflow afresh under one schedule after another, and remembers the last that broke the check."""

    _workflow: Workflow[Any, Any]
    _input: Any
    _check: Callable[[Result[Any]], object]
    _options: Callable[[], dict[str, Any]]
    _patience: float
    _broken: tuple[Schedule, BaseException, Result[Any]] = field(init=False)

    def __post_init__(self) -> None:
        self.paths: dict[str, None] = {}
        """Every step that any run has started in a branch."""
        self._steps = steps_to_order(self._workflow.plan)

    async def breaks(self, schedule: Schedule) -> bool:
        return (await self.run(schedule.pick, schedule.fail, schedule))[1] is not None

    async def run(
        self, pick: Callable[[Sequence[str]], str], fail: str | None, given: Schedule | None = None
    ) -> tuple[list[str], Schedule | None]:
        """The steps that started in branches, and the schedule if it broke the check."""
        store, clock, options = MemoryStore(), VirtualClock(autojump=True), self._options()
        model = options["model"] = model_or_empty_script(options["model"])
        scheduler = Scheduler(self._steps, store, clock, pick, fail)
        async with App(store=store, clock=clock, intercept=scheduler.intercept, **options) as app:
            result = await self._execute(app, scheduler)
        self.paths |= scheduler.paths
        schedule = given or Schedule(order=scheduler.order, fail=fail)
        if result is None:
            raise UsageError(
                f"{self._workflow.name} did not end within {self._patience:g} real seconds under {schedule!r}. "
                "Every step must be able to finish first: let a slow one sleep on `context.clock`"
            )
        _check_script(model)
        problem = await self._problem_with(result)
        if problem is not None:
            self._broken = schedule, problem, result
        return list(scheduler.paths), None if problem is None else schedule

    def report(self) -> ScheduleError:
        schedule, problem, result = self._broken
        first = [f"{path} finishes {'next' if at else 'first'}" for at, path in enumerate(schedule.order)]
        fails = [f"{schedule.fail} fails"] if schedule.fail else []
        when = " and ".join(fails + first) or "the steps finish in listed order"
        error = ScheduleError(schedule, f"the check breaks when {when}: {describe_error(problem)}", result)
        error.__cause__ = problem
        return error

    async def _execute(self, app: App, scheduler: Scheduler) -> Result[Any] | None:
        scheduling = asyncio.create_task(scheduler.run())
        try:
            async with asyncio.timeout(self._patience):
                return await app.execute(self._workflow, self._input, id="explored")
        except TimeoutError:
            return None
        except QuoralError as error:
            if isinstance(error.result, Result):
                return error.result
            raise
        finally:
            scheduling.cancel()
            await asyncio.wait([scheduling])

    async def _problem_with(self, result: Result[Any]) -> BaseException | None:
        try:
            verdict = self._check(result)
            if (await verdict if isawaitable(verdict) else verdict) is False:
                return AssertionError("it returned False")
        except (KeyboardInterrupt, SystemExit, asyncio.CancelledError):
            raise
        except BaseException as problem:  # `pytest.fail` and `pytest.raises` raise no `Exception`.
            return problem
        return None


async def _search(runner: _ScheduleRunner, failures: bool, max_runs: int, random: Random) -> Exploration | Schedule:
    """Runs alternate between no failure and one failure. The steps seen in the former fail in rotation."""
    unfailing, failing, known = Orders(None, random), deque[Orders](), set[str]()
    runs = 0
    while failing or not unfailing.is_exhausted:
        if runs == max_runs:
            return Exploration(runs, is_exhaustive=False)
        orders = failing.popleft() if failing and (runs % 2 or unfailing.is_exhausted) else unfailing
        paths, broken = await runner.run(orders.pick, orders.fail)
        if broken is not None:
            return broken
        runs += 1
        orders.end_run()
        if orders is not unfailing and not orders.is_exhausted:
            failing.append(orders)
        if orders is unfailing and failures:
            new = [path for path in paths if path not in known]
            random.shuffle(new)
            known.update(new)
            failing.extend(Orders(path, random) for path in new)
    return Exploration(runs, is_exhaustive=True)


def _check_script(model: object) -> None:
    """A quorum would absorb a call that the script cannot answer, and the run would show nothing."""
    if isinstance(model, ScriptedModel):
        try:
            model.verify(allow_unused=True)
        except ScriptError as error:
            hint = 'A list of replies is used up by one run: pass setup=lambda: {"model": ScriptedModel(...)}'
            raise ScriptError(f"{error}\n{hint}" if "list of replies" in str(error) else str(error)) from None


def _check_used(schedule: Schedule, paths: Mapping[str, None]) -> None:
    """A schedule that was pasted before the flow changed must not pass by naming nothing."""
    for path in (*schedule.order, *filter(None, [schedule.fail])):
        if path not in paths and path.rpartition("@")[0] not in paths:
            raise UsageError(f"the schedule names {path}, which did not run. These did: {', '.join(paths) or 'none'}")
