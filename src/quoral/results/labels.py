"""The name, copy number and item of each branch of a launch."""

from bisect import bisect_right

from msgspec import Struct

from quoral.core.paths import StepPath, below
from quoral.journal.events import LaunchStarted


class BranchLabel(Struct, frozen=True, gc=False):
    """Tells one branch from its siblings."""

    name: str
    path: StepPath
    index: int
    """Its position in the launch, from 0."""
    copy_number: int = 1
    item_index: int | None = None
    has_copies: bool = False

    def __str__(self) -> str:
        if self.item_index is not None:
            return f"{self.name}[{self.item_index}]"
        return f"{self.name} #{self.copy_number}" if self.has_copies else self.name


class BranchLabels:
    """Labels branches on demand, so that a launch of 100,000 items costs nothing until it is read."""

    def __init__(self, launch: LaunchStarted) -> None:
        self.launch = launch
        self.size = 0
        self._first_indexes: list[int] = []
        self._first_copies: list[int] = []
        self._copies: dict[str, int] = {}
        for name, count in launch.branches:
            self._first_indexes.append(self.size)
            self._first_copies.append(self._copies.get(name, 0) + 1)
            self._copies[name] = self._copies.get(name, 0) + count
            self.size += count

    def label(self, index: int) -> BranchLabel:
        run = bisect_right(self._first_indexes, index) - 1
        name, path = self.launch.branches[run][0], below(self.launch.path, index)
        if self.launch.is_per_item:
            return BranchLabel(name, path, index, 1, index)
        copy_number = self._first_copies[run] + index - self._first_indexes[run]
        return BranchLabel(name, path, index, copy_number, None, self._copies[name] > 1)
