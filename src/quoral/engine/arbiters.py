"""Passes a branch's answer through its arbiters. Each arbiter's word is recorded, and never asked for twice."""

import asyncio
from functools import partial
from typing import Any

from quoral.analysis.plan import Check, PlannedBranch
from quoral.core.error_records import describe_error
from quoral.core.errors import ArbiterError, LimitError
from quoral.core.paths import StepPath, arbiter_below
from quoral.core.redaction import redact
from quoral.core.values import Reject, Veto
from quoral.engine.context import StepContext
from quoral.engine.frame import Frame
from quoral.engine.steps import bind, model_inputs
from quoral.journal.events import ArbiterChecked
from quoral.launch.runner import BranchOutcome


async def judge(
    branch: PlannedBranch, frame: Frame, parent: StepPath, revision: int = 0
) -> tuple[int, BranchOutcome] | None:
    """The link of the chain that rejects the answer, and how, if any does. Raises `ArbiterError`, or a limit."""
    position = revision and revision * sum(map(len, branch.checks))
    for link, alternatives in enumerate(branch.checks):
        refusals: list[ArbiterChecked] = []
        for offset, check in enumerate(alternatives, position):
            path = arbiter_below(parent, offset)
            word = frame.env.replay.checks.get(path) or await _check(check, frame, path, branch.name)
            if word.is_accepted:
                break
            refusals.append(word)
            if word.is_veto:
                return link, BranchOutcome(None, tuple(each.arbiter for each in refusals), word.reason, is_veto=True)
        else:
            reason = "; ".join(each.reason for each in refusals if each.reason) or None
            return link, BranchOutcome(None, tuple(each.arbiter for each in refusals), reason)
        position += len(alternatives)
    return None


async def _check(check: Check, frame: Frame, path: StepPath, branch: str) -> ArbiterChecked:
    env = frame.env
    frame.check_may_start()
    started_at = env.clock.time()
    try:
        async with env.share_permit(path):
            if (waiting := frame.until_ready(env.clock.time())) is not None:
                await waiting
            context, intercept = StepContext(frame, branch, path), env.services.intercept_check
            ask = partial(_ask, check, frame, context)
            verdict = await (ask() if intercept is None else intercept(context, ask))
        if not isinstance(verdict, bool | Reject | Veto):
            raise TypeError(f"it returned {type(verdict).__name__}, not a bool, Reject or Veto")
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if frame.is_cancellation(error):
            raise asyncio.CancelledError from None
        if isinstance(error, LimitError):
            raise
        message = f"arbiter {check.name} failed on the answer of {branch}: {describe_error(error)}"
        raise ArbiterError(message, arbiter=check.name, step=branch, path=path) from error
    if frame.is_cut_off():
        raise asyncio.CancelledError
    reason = None if isinstance(verdict, bool) else redact(str(verdict.reason))
    word = ArbiterChecked(
        env.clock.time(),
        path,
        arbiter=check.name,
        started_at=started_at,
        is_accepted=verdict is True,
        reason=reason,
        is_veto=isinstance(verdict, Veto),
    )
    frame.needs = env.journal.add(word)
    return word


async def _ask(check: Check, frame: Frame, context: StepContext) -> Any:
    services = frame.env.services
    if check.function is not None:
        return await services.threads.call(check.function, *bind(check.params, frame.scope, context))
    answer, *inputs = model_inputs(check.params, frame.scope)
    return await services.models.judge(check.arbiter, check.criterion, answer, inputs, context)
