"""Scores a branch's answer. The scorer is a step, so it is recorded, retried and metered like any other."""

from typing import Any

from quoral.analysis.plan import StepNode
from quoral.core.error_records import describe_error
from quoral.core.errors import ArbiterError, StepFailedError
from quoral.core.paths import StepPath, below
from quoral.engine.context import StepContext
from quoral.engine.frame import Frame
from quoral.engine.steps import BODIES, run_step
from quoral.rules.best import checked_score


async def score(scorer: StepNode, frame: Frame, parent: StepPath, branch: str) -> float:
    """Raises `ArbiterError`, or a limit. Like an arbiter, a scorer changes neither the state nor the history."""
    path, before = below(parent, scorer.key), (frame.state, frame.history)
    try:
        value = await run_step(scorer, frame, path, _call_scorer)
        return checked_score(value.take())
    except (StepFailedError, TypeError, ValueError, OverflowError) as error:
        problem = describe_error(error).removeprefix(f"{scorer.name} failed: ")
        message = f"scorer {scorer.name} failed on the answer of {branch}: {problem}"
        raise ArbiterError(message, arbiter=scorer.name, step=branch, path=path) from error
    finally:
        frame.state, frame.history = before


async def _call_scorer(node: StepNode, frame: Frame, path: StepPath, context: StepContext) -> Any:
    """Checked before it is stored, which would convert text or a bool, and keep a NaN from a retry."""
    given = await BODIES[node.kind](node, frame, path, context)
    if node.function:
        return checked_score(given)
    try:
        checked_score(given)
    except (TypeError, ValueError, OverflowError) as error:
        frame.env.services.models.abandon_answer(context, str(error))
        raise
    return given
