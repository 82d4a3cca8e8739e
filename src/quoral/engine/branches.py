"""The branches of one launch: what runs at each position, and the frame that it runs in."""

from collections.abc import Awaitable, Iterable
from math import inf
from typing import Any

from quoral.analysis.layout import lay_out, lay_out_items
from quoral.analysis.plan import LaunchNode, PlannedBranch
from quoral.core.encoding.codec import CodecError
from quoral.core.error_records import describe_error
from quoral.core.errors import (
    ArbiterError,
    InvalidOutputError,
)
from quoral.core.joins import JoinVote
from quoral.core.paths import StepPath, below
from quoral.engine.frame import Frame
from quoral.engine.revisions import Revisions, RunNodes
from quoral.engine.scope import Value, put, validated
from quoral.launch.driver import Driver
from quoral.rules.keys import vote_key


class Branches:
    def __init__(self, node: LaunchNode, parent: Frame, path: StepPath, run_nodes: RunNodes) -> None:
        self.node = node
        self.parent = parent
        self.path = path
        self.dropped_items = 0
        self.accepted: dict[int, Frame] = {}
        """The frames in which accepted branches ended."""
        self._run_nodes = run_nodes
        # Losers that finish late must still see the path as it was at the launch.
        self._scope, self._state, self._history = dict(parent.scope), parent.state, parent.history
        if node.items is None:
            self.layout = lay_out(node.branches, parent.chosen) if parent.chosen else node.layout
        else:
            items, most, size = self._scope[node.items.source].take(), node.items.max_items, node.items.batch_size
            if most is not None and len(items) > most:
                self.dropped_items, items = len(items) - most, items[:most]
            self._items = items if size is None else [items[at : at + size] for at in range(0, len(items), size)]
            self.layout = lay_out_items(node.branches[0], len(self._items))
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
        parent, items = self.parent, self.node.items
        state = None if self._state is None else self._state.fork()
        frame = Frame(parent.env, parent.plan, self._scope.copy(), state, needs)
        frame.parent, frame.driver, frame.history = parent, driver, self._history
        frame.branch, frame.index = self[index], index
        frame.may_cancel, frame.deadline = self._may_cancel, parent.deadline
        if self.node.join.deadline is not None:
            frame.deadline = min(parent.env.replay.launches[self.path].closes_at(index), parent.deadline or inf)
        if items is None:
            frame.copy_number, frame.item_index = self.layout.copies[index], parent.item_index
            return frame
        frame.copy_number, frame.item_index = parent.copy_number, index
        source = self._scope[items.source]
        try:
            item = items.output.codec.encode(validated(source, self._items[index]))
        except CodecError as error:
            raise InvalidOutputError(f"item {index}: {error}", step=source.producer, path=self.path) from None
        put(frame.scope, items.output, Value(items.output.codec, *item, source.producer, source.path, 1, index))
        return frame

    def run(self, frame: Frame) -> Awaitable[Any]:
        return self._run_nodes(self[frame.index].nodes, frame, below(self.path, frame.index))

    def revisions_of(self, frame: Frame) -> Revisions:
        return Revisions(self[frame.index], frame, below(self.path, frame.index), self._run_nodes)

    async def replay(self, indexes: Iterable[int]) -> None:
        """Rebuild the frames of branches that were accepted under an earlier owner. All their steps are on record."""
        for index in indexes:
            if index not in self.accepted:
                frame = self.new_frame(index)
                await (self.revisions_of(frame).run() if self[index].revisions else self.run(frame))
                self.accepted[index] = frame

    def key_of(self, index: int) -> tuple[object, str | None]:
        """What an accepted branch votes for, and that as JSON."""
        branch, join = self[index], self.node.join
        assert isinstance(join, JoinVote) and branch.answer is not None
        answer = self.accepted[index].scope.get(branch.answer)
        try:
            return vote_key(join, None if answer is None else answer.take())
        except Exception as error:
            message = f"the vote's key failed on the answer of {branch.name}: {describe_error(error)}"
            raise ArbiterError(message, arbiter="key", step=branch.name, path=below(self.path, index)) from error
