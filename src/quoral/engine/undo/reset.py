"""What a retry must run again because it was undone.

That is each undone step, and all that followed it on its path, since that was built on an effect which is gone. The
launches around it are decided again, and their other branches are kept. An undone step that the path went on without,
a loser, a rejected branch or a failure that was handled, stays as it is.
"""

import asyncio
from collections.abc import Sequence
from math import inf

from msgspec.structs import replace

from quoral.core.clock import Clock
from quoral.core.errors import BudgetExceededError, StepFailedError
from quoral.core.paths import StepPath, branches_above, nearest, prefixes
from quoral.engine.undo.undos import Undos
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev
from quoral.journal.effects import beginnings
from quoral.journal.replay import ReplayState

Branch = tuple[StepPath, int]
_STARTS_OVER = "With undo_on_failure, a retry starts over from the first undone step, and pays for those calls again"


async def reset_undone(journal: JournalWriter, undos: Undos, clock: Clock) -> StepFailedError | None:
    """Reopening a launch brings its losers and failures back into play, so this repeats until nothing is left.

    Gives the error that ends the retry if a step would run again while its first effect may still be there.
    """
    effects = journal.replay.effects
    undos.request_failed()
    await undos.take_over_failed()
    while effects.is_retried and journal.failure is None:
        await undos.finish()
        if effects.pending:  # The execution is being let go.
            raise asyncio.CancelledError
        reset = _next_reset(journal.events, journal.replay, now := clock.time())
        for path in reset.paths:  # What was kept on a path that is forgotten must be undone too.
            undos.request_below(path)
        if effects.pending:
            continue
        if (error := _refusal(journal.replay, reset)) is not None:
            return error
        journal.add(reset)
        if reset.paths:
            journal.add(ev.ExecutionContinued(now, is_retry=True))
    return None


def with_cost_of_retry(stop: ev.ExecutionStopped) -> ev.ExecutionStopped | None:
    """For a budget stop that undoes everything: `stop`, saying that a retry does not go on from there."""
    if stop.error is None or stop.error.find(BudgetExceededError) is None or _STARTS_OVER in stop.error.message:
        return None
    return replace(stop, error=replace(stop.error, message=f"{stop.error.message.rstrip('.')}. {_STARTS_OVER}"))


def _refusal(replay: ReplayState, reset: ev.StepsReset) -> StepFailedError | None:
    forgotten = set(reset.paths)
    for effect in replay.effects.failed.values():
        step, path = effect.started.step, effect.started.path
        if effect.failure is not None and not forgotten.isdisjoint(prefixes(path)):
            cause = effect.failure.error
            message = f"{step} at {path} cannot run again until it is undone: {cause.message}"
            error = StepFailedError(f"{message}. Retry once its undo can succeed", step=step, path=path)
            error.__cause__ = cause.restore()
            return error
    return None


def _goes_on(replay: ReplayState, loser: Branch) -> bool:
    """Whether it may finish and has not, so that it is started again though its launch stays decided."""
    launch = replay.launches[loser[0]]
    has_ended = any(isinstance(event, ev.BranchEnded) and event.index == loser[1] for event in launch.history)
    return launch.started.losers_finish and not has_ended


def _next_reset(events: Sequence[ev.Event], replay: ReplayState, now: float) -> ev.StepsReset:
    def branches_around(path: StepPath) -> list[Branch]:
        return [(launch.started.path, index) for launch, index in branches_above(replay.launches, path)]

    began = beginnings(events)
    steps = {event.path: event.path for event in events if isinstance(event, ev.StepStarted)}
    kept = replay.effects.kept
    rejected = {
        (event.path, event.index)
        for position, event in enumerate(events)
        if isinstance(event, ev.BranchEnded) and event.rejected_by and position > began.get(event.path, inf)
    }
    losers: set[Branch] = set()
    cuts: dict[Branch | None, int] = {}
    """For each branch, and with `None` for the execution's own path, the position from which it is forgotten."""
    for undone in replay.effects.undone:
        step = nearest(steps, undone) or undone
        around, record = branches_around(step), replay.steps.get(step)
        has_failed = isinstance(record, ev.StepFailed) and record.retry_at is None
        lost = [line for line in around if line[1] not in kept.get(line[0], line[1:])]
        if all(_goes_on(replay, line) for line in lost) and rejected.isdisjoint(around) and not has_failed:
            losers.update(lost)
            starts = [began[step], *(began[launch] + 1 for launch, _ in around)]
            for line, start in zip([*around, None], starts, strict=True):
                cuts[line] = min(start, cuts.get(line, start))
                if line in lost:  # Nothing further out was built on it.
                    break
    forgotten: dict[StepPath, None] = {}
    for path, position in began.items() if cuts else ():
        line = next(iter(branches_around(path)), None)
        if position >= cuts.get(line, inf) or (line is not None and line[0] in forgotten):
            forgotten[path] = None
    branches = sorted(line for line in cuts.keys() - losers if line is not None and line[0] not in forgotten)
    return ev.StepsReset(now, paths=tuple(forgotten), branches=tuple(branches))
