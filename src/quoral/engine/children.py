"""A child workflow, as its parent sees it.

The child is created in the commit that records its start. The parent then either drives it in this process,
or leaves it to a worker and waits for its report. Each start, nudge or retry has the next round number, which
tells a report that still holds from one that crossed a nudge on its way.
"""

from contextvars import copy_context

from msgspec import Raw
from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.core.errors import ChildFailedError, DepthLimitExceededError, LeaseLostError, LimitError, StoreError
from quoral.core.money import Line
from quoral.core.runtime import Input, Suspended
from quoral.core.statuses import ExecutionStatus
from quoral.engine.frame import Frame
from quoral.engine.lingering import Lingering
from quoral.engine.session import Session
from quoral.engine.starts import new_start
from quoral.journal import events as ev
from quoral.journal.records import ChildRecord
from quoral.stores.contract import Child, Flow, Message


def can_recurse(session: Session) -> bool:
    return session.plan.max_depth is None or session.depth < session.plan.max_depth


async def run_child(
    frame: Frame, path: str, plan: Plan, start: int, value: tuple[int, bytes], is_queued: bool
) -> Input:
    """The output of the child at `path`, which starts from `value`. Raises `Suspended` while it is elsewhere."""
    session = frame.session
    if path not in session.records.children:
        frame.check_may_start()
        _create(frame, path, plan, start, value, is_queued)
    while True:
        session.records.news.pop(path, None)
        child = session.records.children[path]
        if child.report is not None and child.report.status.has_ended and not child.needs_retry:
            return _output(child, plan)
        frame.check_may_start()
        if _must_nudge(child, session.clock.time()):
            _nudge(session, path, child, plan)
        elif child.report is not None:
            raise Suspended([path], child.report.wake_at, is_paused=child.report.status is ExecutionStatus.PAUSED)
        elif is_queued:
            if not await _lingers_for_news(session, path):
                raise Suspended([path], is_paused=False)
        else:
            await _drive(session, path, plan)


def _must_nudge(child: ChildRecord, now: float) -> bool:
    is_due = child.report is not None and child.report.wake_at is not None and child.report.wake_at <= now
    return is_due or child.is_woken or child.needs_retry or child.is_cancelled


def _terms(session: Session, child_id: str, plan: Plan) -> ev.Terms:
    terms = session.records.terms
    if plan.budget is None or plan is session.plan:
        return terms
    return replace(terms, budgets=(*terms.budgets, Line(child_id, plan.budget.limit)))


def _create(frame: Frame, path: str, plan: Plan, start: int, value: tuple[int, bytes], is_queued: bool) -> None:
    session = frame.session
    if plan is session.plan and not can_recurse(session):
        raise DepthLimitExceededError(
            f"{plan.name} launched itself at depth {session.depth}, and its max_depth is {plan.max_depth}"
        )
    child_id = f"{session.root_id}.{session.digest(path)[:16]}"
    link = ev.Link(session.id, path, is_queued, frame.deadline is not None, frame.may_cancel)
    started = new_start(
        session.services,
        plan,
        start,
        Raw(value[1]),
        value[0],
        _terms(session, child_id, plan),
        ancestors=(*session.started.ancestors, link),
        map_id=session.started.map_id,
    )
    session.log.add(ev.ChildStarted(started.at, path, child_id, plan.name, is_queued=is_queued))
    session.log.spawn(Child(child_id, started, Flow(plan.digest, plan.shape)))
    if not is_queued:
        session.unborn[child_id] = plan, copy_context()
    elif any(each.has_deadline for each in started.ancestors):  # It queues until a worker takes it.
        session.log.add(ev.QueueEntered(started.at, path, child_id))


def _nudge(session: Session, path: str, child: ChildRecord, plan: Plan) -> None:
    now, is_retry = session.clock.time(), child.needs_retry or child.is_cancelled
    started = replace(child.started, at=now, round=child.started.round + 1, is_retry=is_retry)
    session.log.add(started)
    event = ev.ExecutionContinued(now, is_retry, started.round, _terms(session, started.child_id, plan))
    session.log.send(Message(started.child_id, f"round:{started.round}", event, wakes=started.is_queued))


async def _lingers_for_news(session: Session, path: str) -> bool:
    assert session.slot is not None
    if session.lingering is None:
        lounge = session.services.lounge
        session.lingering = Lingering(lounge, session.clock, session.root_id, session.log.events, session.watchers)
    if session.lingering.pays:
        with session.slot.awaiting_child():
            await session.lingering.wait(path)
    return session.has_news([path])


async def _drive(session: Session, path: str, plan: Plan) -> None:
    """Run the child in this process until it stops, and record how."""
    child_id = session.records.children[path].started.child_id
    assert session.slot is not None
    try:
        with session.slot.awaiting_child():
            await session.log.reach(session.log.added)
            # A replaced parent would take the child from its successor.
            if session.clock.time() > session.trusted_until:
                await session.confirm_lease()
            running = session.attached.get(child_id) or await session.owner.attach(child_id, plan)
            session.attached[child_id] = running
            ending = await running.await_ending()
            session.attached.pop(child_id, None)
    except StoreError as error:
        raise session.store_failed(error) from None
    if ending.stop.status is ExecutionStatus.INTERRUPTED:
        if ending.error is not None and not isinstance(ending.error, LeaseLostError):
            session.abort(ending.error)
        return
    reported = ev.ChildReported(ending.stop.at, path, ending.round, ending.stop)
    if session.records.children[path].accepts(reported):
        session.log.add(reported)


def _output(child: ChildRecord, plan: Plan) -> Input:
    stop, child_id = child.report, child.started.child_id
    assert stop is not None
    if stop.status is ExecutionStatus.FINISHED:
        codec = plan.finishes[stop.finish_index].codec
        return Input(codec, codec.decode(bytes(stop.output), stop.variant))
    assert stop.error is not None
    cause = stop.error.restore()
    if isinstance(cause, LimitError):
        raise cause
    raise ChildFailedError(stop.error.message, child_id=child_id) from cause
