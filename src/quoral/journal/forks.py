"""The journals with which a fork begins: copies of what still stands on the kept side of a cut.

They are ordinary journals that end in a retry, so the engine goes on with them as with any other. They hold no calls,
which were paid for once, and no effects, which stay the original's. So a fork may keep only effects that the original
will never undo. All is dated at the moment of the fork.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import json
from msgspec.structs import replace

from quoral.core.encoding.ropes import Shared
from quoral.core.errors import ExecutionConflictError, NotFoundError
from quoral.core.paths import ROOT, StepPath, below, nearest, relative_to
from quoral.core.statuses import BranchStatus, ExecutionStatus
from quoral.journal import events as ev
from quoral.journal.cuts import Cut, paths_above
from quoral.journal.requests import MessageRecord, content_digest

Journals = Mapping[str, Sequence[ev.Event]]
_MOST_NAMES = 20
_STEP_RECORDS = (ev.StepNoted, ev.StateSaved, ev.PartRecorded, ev.RequestMade, ev.RecordReused)


class ForkedTree:
    """An execution and its descendants, cut at a step. Raises `NotFoundError` if none of them has begun it."""

    def __init__(self, journals: Journals, source_id: str, from_step: str) -> None:
        self._cuts = {id: Cut(events) for id, events in journals.items()}
        self._source_id = source_id
        self._identity = repr((source_id, from_step, [(each[0].at, len(each)) for each in journals.values()]))
        self._changed: set[str] = set()
        """The executions that have a cut in them or below them."""
        self._apply(source_id, from_step, by_name=True)
        if source_id not in self._changed:
            names = list(dict.fromkeys(name for cut in self._cuts.values() for name in cut.names().values()))
            shown = ", ".join(names[:_MOST_NAMES]) + ", …" * (len(names) > _MOST_NAMES) or "none"
            raise NotFoundError(f"execution {source_id!r} has not begun a step {from_step!r}. It has begun: {shown}")

    def repeated_actions(self) -> tuple[str, ...]:
        """The paths of the actions and tools that have begun, and whose results are not kept."""
        return tuple(dict.fromkeys(self._repeated(self._source_id, ROOT, is_dropped=False)))

    def check_effects(self) -> None:
        """Raises `ExecutionConflictError` if the fork would share an effect, or repeat one that awaits its undo."""
        id, replay = self._source_id, self._cuts[self._source_id].replay
        stop = replay.effects.ending or replay.stop
        is_final = stop is not None and stop.status is ExecutionStatus.FINISHED
        for path, is_unwanted, is_kept in self._effects(id, ROOT, set(), is_unwanted=False, is_kept=True):
            if is_unwanted and not is_kept:
                raise ExecutionConflictError(
                    f"cannot fork {id!r}: {path} would run again, and its undo has not succeeded. "
                    f"Cancel {id!r}, which tries the undo again, and fork it once that is done"
                )
            if is_kept and not is_unwanted and not is_final:
                raise ExecutionConflictError(
                    f"cannot fork {id!r}: the fork would rely on {path}, which {id!r} may still undo. "
                    f"Cancel {id!r} first, so that the step is undone and runs again in the fork, or let it finish"
                )

    def _effects(
        self, id: str, above: StepPath, undone: set[str], *, is_unwanted: bool, is_kept: bool
    ) -> Iterator[tuple[str, bool, bool]]:
        """The path of each effect that may be there, whether its undo was requested, and whether its step is kept.

        It leaves out those that the fork goes on without. `undone` has the keys that an ancestor has settled.
        """
        cut = self._cuts[id]
        effects = cut.replay.effects
        left = effects.open | effects.failed
        undone.update(event.key for event in cut.events if type(event) is ev.EffectStarted and event.key not in left)
        for key, effect in left.items():
            path = effect.started.path
            keeps = is_kept and cut.keeps(path)
            if key in undone or (keeps and not cut.may_build_on(path)):
                continue
            is_asked = is_unwanted or key in effects.pending or key in effects.failed
            if effect.started.step:
                yield below(above, path), is_asked, keeps
            elif key in self._cuts:
                yield from self._effects(key, below(above, path), undone, is_unwanted=is_asked, is_kept=keeps)

    def copy(self, new_id: str, started: ev.ExecutionStarted) -> dict[str, list[ev.Event]]:
        """The new journals by id, parents first. `started` has the fork's own time, terms and origin."""
        journals: dict[str, list[ev.Event]] = {}
        pending = [(self._source_id, new_id, started, False)]
        for old_id, id, start, has_ended in pending:
            copy = _JournalCopy(self._cuts[old_id], old_id, id, start)
            for path, child in copy.cut.replay.children.items():
                source = self._cuts.get(child_id := child.started.child_id)
                if source is None or not copy.cut.keeps(path):
                    continue
                is_finished = child.report is not None and child.report.status is ExecutionStatus.FINISHED
                is_over = child_id not in self._changed and (has_ended or is_finished or copy.cut.is_sealed(path))
                if not is_over or source.replay.has_ended:
                    pending.append((child_id, *copy.add_child(path, source, self._identity, is_over=is_over), is_over))
            journals[id] = copy.events(has_ended=has_ended)
        return journals

    def _apply(self, id: str, wanted: str, *, by_name: bool) -> None:
        """A path into a child goes on from the child's step. A child that is a tool runs again with its agent."""
        cut = self._cuts[id]
        places, after = cut.find(wanted), []
        for path, child in cut.replay.children.items():
            child_id, inner = child.started.child_id, relative_to(StepPath(wanted), path)
            if child_id not in self._cuts:
                continue
            if inner is None:
                self._apply(child_id, wanted if by_name else "", by_name=by_name)
            else:
                self._apply(child_id, inner, by_name=False)
            if child_id in self._changed and path in cut.steps:
                after.append(path)
            elif child_id in self._changed:
                places += cut.find(path)
        cut.apply(places, after=after)
        if places or after:
            self._changed.add(id)

    def _repeated(self, id: str, above: StepPath, *, is_dropped: bool) -> Iterator[str]:
        cut = self._cuts[id]
        for event in cut.events:
            if not isinstance(event, ev.StepStarted | ev.PartRecorded | ev.ChildStarted):
                continue
            is_gone = is_dropped or not cut.keeps(event.path)
            may_run = is_gone or not cut.is_sealed(event.path)
            if type(event) is ev.StepStarted and event.kind == "action" and may_run:
                yield below(above, event.path)
            elif type(event) is ev.PartRecorded and event.kind == "tool" and is_gone:
                step = nearest(cut.steps, event.path)
                yield below(below(above, step.path if step else event.path), json.decode(bytes(event.data))["name"])
            elif type(event) is ev.ChildStarted and event.round == 1 and event.child_id in self._cuts and may_run:
                yield from self._repeated(event.child_id, below(above, event.path), is_dropped=is_gone)


class _JournalCopy:
    def __init__(self, cut: Cut, old_id: str, id: str, started: ev.ExecutionStarted) -> None:
        replay = cut.replay
        self.cut = cut
        self._old_id, self._id, self._now = old_id, id, started.at
        self._started = replace(
            started,
            flow=replay.flow,
            start=replay.start,
            input=replay.input,
            variant=replay.variant,
            variant_name=replay.variant_name,
        )
        self._children: dict[StepPath, list[ev.Event]] = {}
        self._contents: set[str] = set()
        self._branch_events = {_branch_key(each): each for one in replay.launches.values() for each in one.history}
        self._ends = {each.path: each for each in cut.events if isinstance(each, ev.StepFinished | ev.StepFailed)}
        self._requests = {each.path: each for each in cut.events if type(each) is ev.RequestMade}
        results = [*replay.steps, *replay.parts, *replay.checks, *replay.children, *replay.pauses]
        held = paths_above([path for path in results if cut.keeps(path)])
        self._launches = {path for path in replay.launches if cut.keeps(path) and (path in held or cut.is_sealed(path))}
        self._held = held
        self._begun: set[StepPath] = set()

    def add_child(self, path: StepPath, source: Cut, fork: str, *, is_over: bool) -> tuple[str, ev.ExecutionStarted]:
        """Keep the child at `path`, and give its new id and start. One that is not over is told to go on.

        The id is the same whenever the same `fork` is made, so a copy that a crash left behind is found again.
        """
        record, old, parent, now = self.cut.replay.children[path], source.events[0], self._started, self._now
        assert isinstance(old, ev.ExecutionStarted)
        root_id, old_id = parent.ancestors[0].execution_id if parent.ancestors else self._id, record.started.child_id
        id = f"{root_id}.{content_digest(repr((self._id, fork, parent.terms, path)).encode())[:16]}"
        events: list[ev.Event] = [
            ev.RecordReused(now, path, execution_id=self._old_id, source=path, child_id=old_id),
            replace(record.started, at=now, child_id=id, round=1, is_retry=False),
        ]
        if not is_over:
            events.append(ev.ChildWoken(now, path))
        elif record.report is not None and record.has_ended:
            events.append(ev.ChildReported(now, path, round=1, stop=replace(record.report, at=now)))
        else:
            events.append(ev.ChildCancelled(now, path))
        self._children[path] = events
        ancestors = (*parent.ancestors, replace(old.ancestors[-1], execution_id=self._id))
        terms = replace(parent.terms, reuse=old_id)
        return id, replace(old, at=now, ancestors=ancestors, terms=terms, map_id=None, tags=parent.tags)

    def events(self, *, has_ended: bool) -> list[ev.Event]:
        cut, events = self.cut, list[ev.Event]([self._started])
        for event in cut.events:
            if isinstance(event, ev.PathEvent) and cut.keeps(event.path):
                events += (replace(each, at=self._now) for each in self._standing(event))
        if has_ended and cut.replay.stop is not None:
            events.append(replace(cut.replay.stop, at=self._now))
        elif len(events) > 1:
            events.append(ev.ExecutionContinued(self._now, is_retry=True))
        return events

    def _standing(self, event: ev.PathEvent) -> Iterator[ev.Event]:
        """What the fork has in place of `event`: its latest form, once, unless it has been superseded."""
        cut, replay, path = self.cut, self.cut.replay, event.path
        if type(event) is ev.StepStarted:
            if path in self._held and self._is_first(path):
                yield cut.steps[path]
        elif isinstance(event, ev.StepFinished | ev.StepFailed):
            is_void = path in cut.reopened and cut.steps[path].kind != "router"
            if event is self._ends[path] and path in replay.steps and not is_void:
                yield replay.steps[path]
        elif isinstance(event, _STEP_RECORDS):
            yield from self._step_record(event)
        elif type(event) is ev.ArbiterChecked and replay.checks.get(path) is event:
            yield replace(event, started_at=self._now)
        elif type(event) is ev.ErrorHandled and path in replay.handled and path not in cut.reopened:
            yield event
        elif type(event) is ev.PauseOpened:
            yield from self._pause(event)
        elif type(event) is ev.ChildStarted:
            yield from self._children.pop(path, ())
        elif path in self._launches:
            yield from self._launch_record(event)

    def _step_record(self, event: ev.PathEvent) -> Iterator[ev.Event]:
        replay, path = self.cut.replay, event.path
        if type(event) is ev.PartRecorded and replay.parts.get(path) is event:
            if (request := self._requests.get(path)) is not None:  # Its answer must serve no second request.
                yield ev.RecordReused(0, path, execution_id=self._old_id, source=path)
                yield replace(request, contents=self._new_contents(request))
            yield event
        elif type(event) is ev.RecordReused and event.question:
            yield replace(event, execution_id=self._old_id, source=path)
        elif type(event) is ev.StepNoted or replay.states.get(path) is event:
            yield event

    def _pause(self, opened: ev.PauseOpened) -> Iterator[ev.Event]:
        """A question that is still open is asked again, under an id of the fork's own."""
        pause = self.cut.replay.pauses.get(opened.path)
        if pause is not None and pause.opened is opened and (end := pause.answered or pause.closed) is not None:
            id = f"pause-{content_digest(repr((self._id, self._now, opened.id)).encode())[:20]}"
            yield ev.RecordReused(0, opened.path, execution_id=self._old_id, source=opened.path)
            yield replace(opened, id=id)
            yield replace(end, id=id)

    def _launch_record(self, event: ev.PathEvent) -> Iterator[ev.Event]:
        cut, path = self.cut, event.path
        launch = cut.replay.launches[path]
        if type(event) is ev.LaunchStarted and self._is_first(path):
            deadline = launch.started.deadline
            yield replace(launch.started, deadline=deadline and deadline - launch.started.at + self._now)
        elif type(event) is ev.LaunchItemsTruncated:
            yield event
        elif isinstance(event, ev.BranchEvent) and below(path, event.index) not in cut.reopened:
            if (standing := self._branch_events.pop(_branch_key(event), None)) is not None:
                yield standing
        elif event is launch.decided and path not in cut.reopened:
            yield event
            if launch.started.losers_finish:  # Those that had not finished would start again, and be paid for again.
                ended = {each.index for each in launch.history if type(each) is ev.BranchEnded}
                for index in sorted({each.index for each in launch.history} - ended):
                    yield ev.BranchEnded(0, path, index, status=BranchStatus.CANCELLED)

    def _is_first(self, path: StepPath) -> bool:
        is_first = path not in self._begun
        self._begun.add(path)
        return is_first

    def _new_contents(self, request: ev.RequestMade) -> dict[str, Shared]:
        """The records of `request` that no earlier kept one holds. A dropped one may have held them."""
        stored, digests, message = self.cut.replay.contents, [], request.messages
        while message in stored and message not in self._contents:
            digests.append(message)
            message = json.decode(bytes(stored[message]), type=MessageRecord).previous
        digests += {request.setup, request.framing, request.model_options} - self._contents - {""}
        self._contents.update(digests)
        return {digest: stored[digest] for digest in sorted(digests)}


def _branch_key(event: ev.BranchEvent) -> tuple[Any, ...]:
    return type(event), event.path, event.index, event.at
