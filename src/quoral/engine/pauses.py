"""A pause: opened once, then answered, expired or withdrawn."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal

from msgspec import Raw, json

from quoral.analysis.plan import FinishNode, Plan, StepNode
from quoral.core.answer_schemas import answer_schema, schema_says_all
from quoral.core.encoding.codec import Codec, CodecError, codec_for
from quoral.core.error_records import message_of
from quoral.core.errors import QuestionExpiredError, StoreError
from quoral.core.paths import ROOT, StepPath, below, branches_above
from quoral.core.runtime import Suspended
from quoral.core.statuses import BranchStatus
from quoral.engine.environment import Environment
from quoral.engine.frame import Frame
from quoral.engine.variants import read_variant, variant_names
from quoral.journal.events import NOTHING, BranchEnded, PauseAnswered, PauseClosed, PauseOpened
from quoral.journal.replay import ReplayState


async def ask(
    frame: Frame,
    path: StepPath,
    name: str,
    question: bytes,
    answer: Codec,
    expires: timedelta | None,
    node: StepNode | None = None,
) -> Any:
    """The answer to the pause at `path`, of `node` or of a tool. Raises `Suspended` until there is one."""
    env = frame.env
    pause = env.replay.pauses.get(path)
    if pause is not None and pause.is_open and _has_expired(pause.opened, env.clock.time()):
        await _fetch_mail(frame)  # An answer given just in time may still be in the inbox.
        await close_pauses(frame, [path], "expired")
    env.wakeups.clear(path)
    refused_answer, refusal = NOTHING, None
    if pause is not None and pause.answered is not None:
        try:
            return read_answer(pause.answered, answer)
        except CodecError as error:  # A process without the code could check only the schema. Ask again.
            refused_answer, refusal = pause.answered.answer, message_of(error)
            env.journal.add(PauseClosed(env.clock.time(), path, id=pause.opened.id, reason="invalid"))
    if pause is not None and pause.closed is not None and pause.closed.reason == "expired":
        raise QuestionExpiredError(f"nobody answered within {expires}")
    if pause is not None and pause.is_open:
        raise Suspended([path], pause.opened.expires_at)
    frame.check_may_start()
    now, branch = env.clock.time(), frame.branch
    expires_at = None if expires is None else now + expires.total_seconds()
    if pause is not None and refusal is not None:
        expires_at = pause.opened.expires_at
    # In a tree, time in the queue can move a deadline, so only the owner can tell that it has passed.
    deadline = frame.deadline if env.tree is None else None
    nodes = () if branch is None else branch.nodes
    opened = PauseOpened(
        at=now,
        path=path,
        id=f"pause-{env.digest(path, len(env.journal.events))}",
        name=name,
        input=Raw(question),
        schema=Raw(json.encode(answer_schema(answer))),
        expires_at=expires_at,
        closes_at=min((time for time in (expires_at, deadline) if time is not None), default=None),
        refused_answer=refused_answer,
        refusal=refusal,
        is_required=any(each is node and not each.handlers for each in nodes),
        is_final=branch is not None and branch.nodes[-1] is node and not branch.is_judged and schema_says_all(answer),
    )
    env.journal.add(opened)
    raise Suspended([path], expires_at)


async def close_pauses(frame: Frame, paths: Iterable[StepPath], reason: Literal["expired", "withdrawn"]) -> None:
    """Close the open pauses at `paths`, then journal the answers that the store accepted before that."""
    journal, now = frame.env.journal, frame.env.clock.time()
    for path in paths:
        for pause_id in journal.replay.open_pause_ids(path):
            journal.add(PauseClosed(now, path, id=pause_id, reason=reason))
    await journal.flush()
    await _fetch_mail(frame)


def give_up_paused_losers(env: Environment) -> None:
    """As the execution pauses, cancel the losers whose child on another worker has paused since the decision.

    Their launch would have, but nothing drives one that was decided under an earlier claim in a branch that is done.
    """
    replay = env.replay
    for path, launch in replay.launches.items():
        if not launch.started.losers_finish or launch.decided is None:
            continue
        paused = (
            each for each in replay.open_below(path) if each in replay.children and replay.children[each].is_paused
        )
        for index in sorted({index for each in paused for _, index in branches_above({path: launch}, each)}):
            env.journal.add(BranchEnded(env.clock.time(), path, index, status=BranchStatus.CANCELLED))
            env.withdraw(below(path, index))


def final_pause(plan: Plan, replay: ReplayState, waits: Sequence[StepPath]) -> str | None:
    """The id of the pause that an execution waits for, if any answer that the store takes for it is its output."""
    match plan.starts[replay.start].nodes[-2:]:
        case (StepNode() as step, FinishNode() as finish) if tuple(waits) == (below(ROOT, step.key),):
            codec, is_output = step.output.codec, all(finish.slot in slots for slots in step.output.writes)
            if not is_output or plan.finishes[finish.index].codec is not codec:
                return None
            if step.kind == "question":
                return replay.pauses[waits[0]].opened.id if schema_says_all(codec) else None
            report = replay.children[waits[0]].report if step.kind == "workflow" else None
            return None if report is None else report.final_pause
    return None


def read_answer(answered: PauseAnswered, codec: Codec) -> Any:
    data = bytes(answered.answer)
    if answered.variant is None:
        members = dict(zip(variant_names(codec), codec.variants, strict=True))
        return (codec_for(members[answered.variant_name]) if answered.variant_name in members else codec).parse(data)
    return read_variant(codec, data, answered.variant, answered.variant_name)


async def _fetch_mail(frame: Frame) -> None:
    try:
        await frame.env.owner.fetch_mail()
    except StoreError as error:
        raise frame.env.journal.abort(error) from None
    frame.check_may_start()


def _has_expired(opened: PauseOpened, now: float) -> bool:
    return opened.expires_at is not None and now >= opened.expires_at
