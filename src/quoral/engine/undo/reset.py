"""What a retry must run again because it was undone.

That is each undone step, and all that followed it on its path, since that was built on an effect which is gone. The
launches around it are decided again, and their other branches are kept. An undone step that the path went on without,
a loser or a failure that was handled, stays as it is.
"""

from collections.abc import Sequence
from math import inf

from quoral.core.paths import StepPath, branches_above, nearest
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev
from quoral.journal.effects import beginnings
from quoral.journal.replay import ReplayState

Branch = tuple[StepPath, int]


def reset_undone(journal: JournalWriter, now: float) -> None:
    """Reopening a launch brings its losers and failures back into play, so this repeats until nothing is left."""
    while journal.replay.effects.is_retried and journal.failure is None:
        reset = _next_reset(journal.events, journal.replay, now)
        journal.add(reset)
        if reset.paths:
            journal.add(ev.ExecutionContinued(now, is_retry=True))


def _next_reset(events: Sequence[ev.Event], replay: ReplayState, now: float) -> ev.StepsReset:
    def branches_around(path: StepPath) -> list[Branch]:
        return [(launch.started.path, index) for launch, index in branches_above(replay.launches, path)]

    began = beginnings(events)
    steps = {event.path: event.path for event in events if isinstance(event, ev.StepStarted)}
    kept = replay.effects.kept
    cuts: dict[Branch | None, int] = {}
    """For each branch, and with `None` for the execution's own path, the position from which it is forgotten."""
    for undone in replay.effects.undone:
        step = nearest(steps, undone) or undone
        around, record = branches_around(step), replay.steps.get(step)
        has_failed = isinstance(record, ev.StepFailed) and record.retry_at is None
        if not has_failed and all(index in kept.get(launch, (index,)) for launch, index in around):
            starts = [began[step], *(began[launch] + 1 for launch, _ in around)]
            for line, start in zip([*around, None], starts, strict=True):
                cuts[line] = min(start, cuts.get(line, start))
    forgotten: dict[StepPath, None] = {}
    for path, position in began.items() if cuts else ():
        line = next(iter(branches_around(path)), None)
        if position >= cuts.get(line, inf) or (line is not None and line[0] in forgotten):
            forgotten[path] = None
    branches = sorted(line for line in cuts if line is not None and line[0] not in forgotten)
    return ev.StepsReset(now, paths=tuple(forgotten), branches=tuple(branches))
