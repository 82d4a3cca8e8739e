"""The engine as one running step sees it: its `Context`, and the runtime behind a model step."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from datetime import timedelta
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any, Self, TypeVar

from msgspec import Raw, json
from msgspec.structs import replace
from pydantic_core import to_json

from quoral.analysis.guards import has_lost_guard
from quoral.analysis.plan import Plan
from quoral.core.budgets import booking_of, limits_at
from quoral.core.clock import Clock
from quoral.core.context import StepInfo
from quoral.core.encoding.codec import Codec
from quoral.core.errors import DepthLimitExceededError, StoreError, UsageError
from quoral.core.money import NO_USAGE, Amount, Booking, PoolLimit, Refusal, Usage
from quoral.core.paths import StepPath, below
from quoral.core.redaction import redact_json
from quoral.core.runtime import CallConditions, CallOutcome, Input, PartKind, Placement, RequestRecord
from quoral.engine import charges, pauses, requests
from quoral.engine.budget_wait import BudgetWait
from quoral.engine.countdown import Countdown
from quoral.engine.frame import Frame, turns_since
from quoral.engine.starts import input_codec, new_start, pick_start
from quoral.engine.state.state import Draft
from quoral.engine.tree.permits import PermitShare
from quoral.engine.undo.recording import run_tool
from quoral.flow.steps import ThisWorkflow
from quoral.journal import events as ev

T = TypeVar("T")


class StepContext:
    """One attempt of a step, or one part of it, such as a tool call."""

    # Most steps touch none of this, so it stays on the class until it is set.
    is_abandoned = False
    """Set when the attempt has timed out, while its code may still be running."""
    turns: bytes | None = None
    _whole: "StepContext | None" = None
    _draft: Draft | None = None
    _notes: dict[str, Any] | None = None
    _share: AbstractAsyncContextManager[None] | None = None
    _last_event = 0
    _awaited_children = 0
    _calls_begun = 0
    _countdown: Countdown | None = None
    _budget_wait: BudgetWait | None = None

    def __init__(
        self, frame: Frame, name: str, path: StepPath, attempt: int = 1, whole: "StepContext | None" = None
    ) -> None:
        self._frame = frame
        self._env = frame.env
        self._name = name
        self._path = path
        self._attempt = attempt
        if whole is not None:
            self._whole = whole
        elif frame.env.reuse is not None:
            frame.env.reuse.order.note_work(path, partial(_has_ended, frame, path))

    @property
    def step(self) -> StepInfo:
        return StepInfo(self._name, self._path, self._frame.copy_number, self._frame.item_index, self._attempt)

    @property
    def execution_id(self) -> str:
        return self._env.id

    @property
    def depth(self) -> int:
        return self._env.depth

    @property
    def tags(self) -> Mapping[str, str]:
        return MappingProxyType(self._env.started.tags)

    @property
    def clock(self) -> Clock:
        return self._env.clock

    @property
    def deps(self) -> Any:
        return self._env.services.deps

    @property
    def state(self) -> Any:
        return (self._whole or self)._open_state().value

    @property
    def idempotency_key(self) -> str:
        return self._env.key_of(self._path)

    def meta(self, **notes: object) -> None:
        whole = self._whole or self
        stored = json.decode(to_json(notes, fallback=repr, inf_nan_mode="strings", bytes_mode="base64"))
        whole._notes = {**(whole._notes or {}), **redact_json(stored)}

    async def charge(
        self, *, model: str, input_tokens: int = 0, output_tokens: int = 0, usd: Decimal | float | str | None = None
    ) -> None:
        await charges.charge(self._env, self._name, self._path, model, input_tokens, output_tokens, usd)

    def write_notes(self) -> None:
        """Journal what `meta` was given. It is kept until now because a plain function calls it from a thread."""
        if self._notes:
            self._env.journal.add_lazily(ev.StepNoted(self.clock.time(), self._path, self._notes))
            self._notes = None

    def state_changes(self) -> bytes | None:
        """All that the step has changed in the state, in this run and in earlier ones that recorded parts."""
        if self._draft is None and self._path not in self._env.replay.states:
            return None
        return self._open_state().changes()

    def _open_state(self) -> Draft:
        if self._draft is None:
            if self._frame.state is None:
                raise UsageError(f"{self._frame.plan.name} has no state: declare it with Workflow(state=...)")
            saved = self._env.replay.states.get(self._path)
            self._draft = self._frame.state.open(None if saved is None else bytes(saved.state))
        return self._draft

    @property
    def can_recurse(self) -> bool:
        return self._frame.plan.max_depth is None or self._env.depth < self._frame.plan.max_depth

    @property
    def has_budget(self) -> bool:
        return bool(self._env.replay.terms.budgets)

    def began_guarded(self, tool: str) -> bool:
        plan = self._frame.plan
        return has_lost_guard(self._env.started.guarded_tools, plan.guarded_tools, plan.name, self._name, tool)

    def start_timeout(self, timeout: timedelta, on_end: Callable[[], None]) -> Countdown:
        self._countdown = Countdown(self.clock, timeout.total_seconds(), on_end)
        return self._countdown

    def model_call(self, outage: Callable[[], str | None]) -> "_JournalledCall":
        return _JournalledCall(self, outage)

    def part(self, key: str) -> "StepContext":
        return StepContext(self._frame, self._name, below(self._path, key), self._attempt, self._whole or self)

    @property
    def has_asked(self) -> bool:
        return self._path in self._env.replay.pauses

    def recorded(self, key: str) -> bytes | None:
        part = self._env.replay.parts.get(below(self._path, key))
        return None if part is None else bytes(part.data)

    def record(self, key: str, kind: PartKind, data: bytes) -> None:
        whole, journal = self._whole or self, self._env.journal
        if whole.is_abandoned or self._frame.is_cut_off():
            return
        changes, saved = whole.state_changes(), self._env.replay.states.get(whole._path)
        if changes is not None and (saved is None or bytes(saved.state) != changes):
            journal.add(ev.StateSaved(self.clock.time(), whole._path, Raw(changes)))
        whole._last_event = journal.add(
            ev.PartRecorded(self.clock.time(), below(self._path, key), kind=kind, data=Raw(data))
        )

    def record_request(self, key: str, request: RequestRecord, framing: bytes, max_tokens: int | None) -> None:
        if not (self._whole or self).is_abandoned and not self._frame.is_cut_off():
            requests.record_sent(self._frame, below(self._path, key), request, framing, max_tokens)

    @property
    def is_reusing(self) -> bool:
        return self._env.reuse is not None

    async def reuse_turn(self, key: str, request: RequestRecord, account: str) -> bytes | None:
        frame, path = self._frame, below(self._path, key)
        found = await requests.reuse_turn(frame, self._path, path, request, account, is_racing=_is_racing(frame))
        if found is None:
            return None
        self.record(key, "turn", data := bytes(found.turn.data))
        return data

    async def reused_answer(self, shown: bytes, answer: Codec) -> Input | None:
        """What a person answered to this question in the reused execution, unless it has been asked again since."""
        if self._env.reuse is None or self._path in self._env.replay.pauses:
            return None
        return await self._env.reuse.answer(self._path, self._name, shown, answer)

    def interrupt(self, error: Exception) -> BaseException:
        return self._env.journal.abort(error)

    async def durable(self) -> None:
        whole = self._whole or self
        if whole._last_event > self._env.journal.committed:
            await self._env.journal.flush(whole._last_event)
        self._check()

    def _check(self) -> None:
        self._frame.check_may_start()
        if (self._whole or self).is_abandoned:
            raise asyncio.CancelledError

    async def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        async with self._env.share_permit(self._path):  # A sibling tool that waits for a child gives back the step's.
            return await self._env.services.threads.call(function, args, kwargs)

    async def run_undoable(self, tool: str, arguments: Mapping[str, Any], call: Callable[[], Awaitable[Any]]) -> Any:
        return await run_tool(self._frame, self._path, self._name, tool, arguments, call)

    def take_share(self) -> AbstractAsyncContextManager[None]:
        """The step's use of the execution's slot, for as long as it runs."""
        self._share = self._env.share_permit(self._path)
        return self._share

    async def ask(self, name: str, question: Input, answer: Codec, expires: timedelta | None = None) -> Any:
        self._check()
        return await pauses.ask(
            self._frame,
            self._path,
            name,
            question.codec.encode(question.codec.validated(question.value))[1],
            answer,
            expires,
        )

    def input_of(self, workflow: Any) -> Codec:
        return input_codec(self.plan_of(workflow))

    def plan_of(self, workflow: Any) -> Plan:
        return self._frame.plan if workflow is ThisWorkflow else self._frame.plan.children[workflow]

    async def run_child(self, workflow: Any, value: object, placement: Placement = "same_instance") -> Input:
        self._check()
        plan, whole = self.plan_of(workflow), self._whole or self
        start, variant, data, _ = pick_start(plan, value)
        share = whole._share
        assert isinstance(share, PermitShare)
        whole._awaited_children += 1
        share.give_back()
        is_cancelled = False
        try:
            return await self.start_child(plan, start, (variant, data), placement)
        except asyncio.CancelledError:
            is_cancelled = True
            raise
        finally:
            whole._awaited_children -= 1
            if whole._awaited_children == 0 and not is_cancelled:
                await share.take()

    async def start_child(self, plan: Plan, start: int, value: tuple[int, bytes], placement: Placement) -> Input:
        """Create the child at this path unless it exists, and give its output. May raise `Suspended`."""
        env, frame, path = self._env, self._frame, self._path
        assert env.tree is not None
        child_id, terms = f"{env.root_id}.{env.key_of(path)[:16]}", env.replay.terms
        if path in env.replay.children:  # A fork's copy of a child has an id of another form.
            child_id = env.replay.children[path].started.child_id
        if plan.budget is not None and plan is not frame.plan:
            terms = replace(terms, budgets=(*terms.budgets, plan.budget.in_pool(child_id)))
        if env.reuse is not None:
            if path not in env.replay.children:
                await env.reuse.pair_child(path, plan.name, value[1])
            terms = env.reuse.child_terms(path, terms)
        if path not in env.replay.children:
            frame.check_may_start()
            if plan is frame.plan and not self.can_recurse:
                raise DepthLimitExceededError(
                    f"{plan.name} launched itself at depth {env.depth}, and its max_depth is {plan.max_depth}"
                )
            link = ev.Link(env.id, path, placement == "any_instance", frame.deadline is not None, frame.may_cancel)
            ancestors, map_id = (*env.started.ancestors, link), env.started.map_id
            started = new_start(
                env.services, plan, start, Raw(value[1]), value[0], terms, ancestors=ancestors, map_id=map_id
            )
            guarded = tuple(dict.fromkeys((*env.started.guarded_tools, *started.guarded_tools)))
            env.tree.children.create(child_id, replace(started, tags=env.started.tags, guarded_tools=guarded), plan)
        return await env.tree.children.output(path, plan, terms, frame.check_may_start)

    def history(self) -> list[bytes]:
        return turns_since(self._frame.history)

    def fold_history(self, add: Callable[[T | None, bytes], T]) -> T | None:
        return self._env.histories.fold(self._frame.history, add)

    def add_history(self, turns: bytes) -> None:
        (self._whole or self).turns = turns


def _has_ended(frame: Frame, path: StepPath) -> bool:
    """Whether the step or arbiter at `path` has ended, was cut off or waits for a person."""
    replay = frame.env.replay
    if frame.is_cut_off():
        return True
    if path in replay.steps or path in replay.checks:  # An arbiter begins only when what it judges is on disk.
        return frame.branch is None or not frame.branch.checks or frame.needs <= frame.env.journal.committed
    return any(inner in replay.pauses for inner in replay.open_below(path))


def _is_racing(frame: Frame | None) -> bool:
    while frame is not None and frame.may_cancel:
        if frame.deadline is not None or (frame.driver is not None and frame.driver.join.kind != "all"):
            return True
        frame = frame.parent
    return False


class _JournalledCall:
    """The engine's `ModelCall`."""

    def __init__(self, context: StepContext, outage: Callable[[], str | None]) -> None:
        self._context = context
        self._env = context._env
        self._key = self._env.calls.new_key()
        self._seen_version = self._number = 0
        self._outage = outage
        self._booking: Booking | None = None
        frame, ancestors, whole = context._frame, self._env.started.ancestors, context._whole or context
        if whole._budget_wait is None and context.has_budget:
            whole._budget_wait = BudgetWait(self._env, whole._path, whole._countdown)
        self._wait = whole._budget_wait
        self.conditions = CallConditions(
            budgets=self._env.replay.terms.budgets,
            may_be_cancelled=frame.may_cancel or any(link.may_cancel for link in ancestors),
            is_racing=_is_racing(frame) or any(link.has_deadline for link in ancestors),
            is_in_batch=self._env.started.map_id is not None,
        )

    async def __aenter__(self) -> Self:
        self._env.calls.watch(self._outage, self._context._path)
        if self._wait is not None:
            self._wait.count_open(1)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._env.calls.unwatch(self._outage)
        # An attempt that began and has not ended was cancelled before it was sent.
        self._env.calls.end(self._key, "cancelled", NO_USAGE)
        if self._wait is not None:
            self._wait.count_open(-1)

    @property
    def has_listeners(self) -> bool:
        return self._env.services.listeners.has_listeners(self._env.root_id)

    def current_budgets(self) -> tuple[PoolLimit, ...]:
        limits = limits_at(self.conditions.budgets, self._env.clock.time()) if self.conditions.budgets else ()
        self._booking = booking_of(limits) if limits else None
        return limits

    async def reserve(self, amount: Amount, limits: Sequence[PoolLimit]) -> Refusal | None:
        self._seen_version = self._env.services.changes.version
        return await self._env.calls.reserve(self._key, amount, limits)

    def note_budget_wait(self, budget: PoolLimit) -> AbstractContextManager[None]:
        self._env.launches.note_budget_wait(self._context._path, budget)
        return nullcontext() if self._wait is None else self._wait.waiting()

    async def wait_for_release(self) -> None:
        await self._env.services.changes.wait(self._seen_version)

    async def pace(self, pool: str, amount: float, per_minute: float) -> float:
        try:
            return await self._env.services.store.pace(pool, amount, per_minute, now=self._env.clock.time())
        except StoreError as error:
            raise self._env.journal.abort(error) from None

    async def begin(self, *, account: str, model: str, estimate: Usage, provider: str, address: str) -> None:
        context, now = self._context, self._env.clock.time()
        context._check()
        whole = context._whole or context
        self._number = whole._calls_begun = whole._calls_begun + 1
        whole._last_event = self._env.journal.add(
            ev.CallStarted(
                now,
                context._path,
                key=self._key,
                account=account,
                model=model,
                estimate=estimate,
                provider=provider,
                address=address,
                booking=self._booking,
            )
        )
        await context.durable()

    def token(self, text: str) -> None:
        context, env = self._context, self._env
        token = ev.Token(
            env.clock.time(),
            context._path,
            step=context._name,
            text=text,
            call=self._key,
            copy_number=context._frame.copy_number,
            item_index=context._frame.item_index,
            attempt=self._number,
        )
        env.services.listeners.token(env.id, env.root_id, token)

    def end(self, outcome: CallOutcome, usage: Usage) -> None:
        self._env.calls.end(self._key, outcome, usage)
        self._key = self._env.calls.new_key()
