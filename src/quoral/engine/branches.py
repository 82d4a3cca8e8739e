"""The branches of one launch: what runs at each position, and the frame that it runs in."""

from collections.abc import Awaitable, Iterable, Sequence
from math import inf

from quoral.analysis.layout import lay_out, lay_out_items
from quoral.analysis.plan import LaunchNode, Node, PlannedBranch, StepNode
from quoral.core.encoding.codec import CodecError
from quoral.core.error_records import describe_error
from quoral.core.errors import (
    ArbiterError,
    InvalidOutputError,
)
from quoral.core.joins import JoinVote
from quoral.core.paths import StepPath, below
from quoral.engine.frame import Frame, History
from quoral.engine.items import DividedList
from quoral.engine.revisions import Revisions, RunNodes
from quoral.engine.scope import Scope, put
from quoral.engine.state.state import State
from quoral.engine.steps import run_step
from quoral.launch.driver import Driver
from quoral.rules.keys import vote_key


class Branches:
    def __init__(self, node: LaunchNode, parent: Frame, path: StepPath, run_nodes: RunNodes) -> None:
        self.node = node
        self.parent = parent
        self.path = path
        self.accepted: dict[int, Scope] = {}
        """The scopes with which accepted branches ended. Their frames are let go."""
        self.changes: dict[int, tuple[State | None, History]] = {}
        """Of those that have a state, or added to the conversation."""
        self._run_nodes = run_nodes
        # Losers that finish late must still see the path as it was at the launch.
        self._scope, self._state, self._history = parent.scope.copy(), parent.state, parent.history
        self.items: DividedList | None = None
        if node.items is None:
            self.layout = lay_out(node.branches, parent.chosen) if parent.chosen else node.layout
        else:
            self.items = DividedList(self._scope[node.items.source], node.items)
            self.layout = lay_out_items(node.branches[0], len(self.items))
        # Only a join that skips failures is sure to let every branch end.
        may_end_early = node.join.kind != "all" or not node.join.skips_failures
        has_rivals = may_end_early and len(self.layout.kinds) > 1
        self._may_cancel = parent.may_cancel or has_rivals or node.join.deadline is not None

    def __getitem__(self, index: int) -> PlannedBranch:
        return self.node.branches[self.layout.kinds[index]]

    def label(self, index: int) -> str:
        name = self[index].name
        if self.node.items is not None:
            return f"{name} (item {index})"
        return f"{name} (copy {self.layout.copies[index]})" if self.layout.copies[index] > 1 else name

    def new_frame(self, index: int, driver: Driver | None = None, needs: int = 0) -> Frame:
        """Raises `InvalidOutputError` if the branch's item cannot be stored."""
        parent, node, scope = self.parent, self.node, self._scope.copy()
        deadline = parent.deadline
        if node.join.deadline is not None:
            deadline = min(parent.env.replay.launches[self.path].closes_at(index), deadline or inf)
        if self.items is None or node.items is None:
            copy_number, item_index = self.layout.copies[index], parent.item_index
        else:
            copy_number, item_index = parent.copy_number, index
            try:
                put(scope, node.items.output, self.items.value_at(index))
            except CodecError as error:
                producer = scope[node.items.source].producer
                raise InvalidOutputError(f"item {index}: {error}", step=producer, path=self.path) from None
        return Frame(
            parent.env,
            parent.plan,
            scope,
            None if self._state is None else self._state.fork(),
            needs,
            self._history,
            parent,
            driver,
            node.branches[self.layout.kinds[index]],
            index,
            copy_number,
            item_index,
            self._may_cancel,
            deadline,
        )

    def run(self, nodes: Sequence[Node], frame: Frame, path: StepPath) -> Awaitable[object]:
        """Most branches are one step, and keep a coroutine less alive this way."""
        if len(nodes) == 1 and type(step := nodes[0]) is StepNode and not step.handlers:
            return run_step(step, frame, below(path, step.key))
        return self._run_nodes(nodes, frame, path)

    def revisions_of(self, frame: Frame) -> Revisions:
        return Revisions(self[frame.index], frame, below(self.path, frame.index), self._run_nodes)

    def accept(self, frame: Frame) -> None:
        self.accepted[frame.index] = frame.scope
        if frame.state is not None or frame.history is not self._history:
            self.changes[frame.index] = frame.state, frame.history

    async def replay(self, indexes: Iterable[int]) -> None:
        """Run again the branches that were accepted under an earlier owner. All their steps are on record."""
        for index in indexes:
            if index not in self.accepted:
                frame, branch = self.new_frame(index), self[index]
                if branch.revisions:
                    await self.revisions_of(frame).run()
                else:
                    await self.run(branch.nodes, frame, below(self.path, index))
                self.accept(frame)

    def key_of(self, index: int) -> tuple[object, str | None]:
        """What an accepted branch votes for, and that as JSON."""
        branch, join = self[index], self.node.join
        assert isinstance(join, JoinVote) and branch.answer is not None
        answer = self.accepted[index].get(branch.answer)
        try:
            return vote_key(join, None if answer is None else answer.take())
        except Exception as error:
            message = f"the vote's key failed on the answer of {branch.name}: {describe_error(error)}"
            raise ArbiterError(message, arbiter="key", step=branch.name, path=below(self.path, index)) from error
