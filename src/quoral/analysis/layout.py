"""Which branch runs at each position of a launch."""

from collections.abc import Container, Sequence
from itertools import groupby

from quoral.analysis.plan import Layout, PlannedBranch


def lay_out(branches: Sequence[PlannedBranch], chosen: Container[str] = ()) -> Layout:
    """Every copy of each branch, leaving out the optional ones that were not `chosen`."""
    kinds: list[int] = []
    copies: list[int] = []
    for kind, branch in enumerate(branches):
        if not branch.is_optional or branch.name in chosen:
            kinds += [kind] * branch.count
            copies += range(branch.first_copy, branch.first_copy + branch.count)
    listed = tuple((branches[kind].name, len(list(run))) for kind, run in groupby(kinds))
    return Layout(tuple(kinds), tuple(copies), tuple(branches[kind].name for kind in kinds), listed)


def lay_out_items(branch: PlannedBranch, count: int) -> Layout:
    return Layout((0,) * count, (), (branch.name,) * count, ((branch.name, count),) if count else ())
