"""How many branches of a launch run at once, when each is a child that would only wait in the tree's queue."""

from quoral.analysis.plan import LaunchNode, StepNode
from quoral.journal.events import Terms

SPARE_CHILDREN = 256
"""Those that a launch creates beyond `max_concurrent_executions`. Each takes about 20 kB while it waits."""


def branch_limit(node: LaunchNode, terms: Terms) -> int | None:
    """Nothing is held back where that would show: under a deadline or hedging, for other workers, or from finishing."""
    join = node.join
    if node.max_concurrency is not None or terms.is_spread:
        return node.max_concurrency
    for branch in node.branches:
        step = branch.nodes[0]
        if type(step) is not StepNode or step.kind != "workflow" or len(branch.nodes) > 1 or branch.is_judged:
            return None
    is_timed = join.deadline is not None or join.hedge_after is not None
    return None if is_timed or join.losers == "finish" else terms.max_concurrent_executions + SPARE_CHILDREN
