"""Sends a branch's rejected answers back to the agent that gave them.

Each revision is a step of its own, beside the agent's first run, and each verdict has its own record. So a replay is
the same loop, and nothing in it runs twice. A revision has the inputs and the history that the first run had, and
keeps what earlier runs changed in the state, as it keeps their tool results.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from quoral.analysis.plan import Node, PlannedBranch, StepNode
from quoral.core.paths import StepPath, below, revision_beside
from quoral.core.revisions import RejectedAnswer
from quoral.core.runtime import Input
from quoral.engine.arbiters import judge
from quoral.engine.context import StepContext
from quoral.engine.frame import Frame
from quoral.engine.steps import call_agent, run_step
from quoral.launch.runner import BranchOutcome

RunNodes = Callable[[Sequence[Node], Frame, StepPath], Awaitable[Any]]


class Revisions:
    """One run of a branch whose arbiters may send its answer back."""

    def __init__(self, branch: PlannedBranch, frame: Frame, path: StepPath, run_nodes: RunNodes) -> None:
        self.rejected: list[RejectedAnswer] = []
        """The answers that were sent back so far."""
        self._branch = branch
        self._frame = frame
        self._path = path
        self._run_nodes = run_nodes

    async def run(self) -> BranchOutcome | None:
        """The last rejection, or `None` once an answer is accepted."""
        branch, frame = self._branch, self._frame
        *before, agent = branch.nodes
        assert isinstance(agent, StepNode)
        await self._run_nodes(before, frame, self._path)
        scope, history, left = frame.scope, frame.history, list(branch.revisions)
        while True:
            frame.scope, frame.history = scope.copy(), history
            path = revision_beside(below(self._path, agent.key), len(self.rejected))
            value = await run_step(agent, frame, path, partial(call_agent, rejected=tuple(self.rejected)))
            if (found := await judge(branch, frame, self._path, len(self.rejected))) is None:
                return None
            link, rejection = found
            if rejection.is_veto or not left[link]:
                return rejection
            left[link] -= 1
            answer = Input(agent.output.codec, value.take())
            self.rejected.append(RejectedAnswer(StepContext(frame, agent.name, path), answer, rejection.reason))
