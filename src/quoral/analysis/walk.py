"""Visits every node of a plan in the order that it was written."""

from collections.abc import Iterator

from quoral.analysis import plan


def sequences_in(node: plan.Node) -> Iterator[tuple[str, tuple[plan.Node, ...]]]:
    """The paths directly inside a node, each with a key that is unique among them."""
    if isinstance(node, plan.SwitchNode):
        yield from ((case.key, case.nodes) for case in node.cases)
    elif isinstance(node, plan.RouteNode):
        yield from ((route.name, route.nodes) for route in node.routes)
    elif isinstance(node, plan.LoopNode):
        yield "body", (*node.body, node.until) if node.until else node.body
    elif isinstance(node, plan.LaunchNode):
        yield from ((branch.name, branch.scored_nodes) for branch in node.branches if branch.first_copy == 1)
        yield from ((group.key, group.nodes) for group in node.groups)
    yield from ((handler.key, handler.nodes) for handler in node.handlers)


def walk(nodes: tuple[plan.Node, ...]) -> Iterator[plan.Node]:
    for node in nodes:
        yield node
        for _, inner in sequences_in(node):
            yield from walk(inner)


def all_nodes(checked: plan.Plan) -> Iterator[plan.Node]:
    return (node for start in checked.starts for node in walk(start.nodes))
