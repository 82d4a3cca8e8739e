"""A second version of a random workflow, with steps added anywhere in it and in its children.

Whether it fits an execution depends on how far that has come. If the engine moves one that it does not fit, the second
interpreter finds a step on the path that was never stored.
"""

from copy import copy
from functools import lru_cache
from random import Random

from msgspec.structs import replace

from quoral.analysis.plan import LaunchNode, LoopNode, RouteNode, StepNode, SwitchNode
from quoral.analysis.shape import digest_of, shape_of
from quoral.analysis.walk import all_nodes


@lru_cache(maxsize=64)
def changed_version(workflow, seed):
    changed = copy(workflow)
    changed.plan = _changed_plan(workflow.plan, Random(f"change {seed}"))
    return changed


@lru_cache(maxsize=64)
def rollback_version(workflow):
    """The same flow, which names the steps that the second version may add, so that executions can move back."""
    naming = copy(workflow)
    naming.plan = _naming_plan(workflow.plan)
    return naming


def _naming_plan(plan):
    return replace(
        plan,
        removed_steps=frozenset(f"{node.name}-again" for node in all_nodes(plan) if type(node) is StepNode),
        children={step: _naming_plan(child) for step, child in plan.children.items()},
    )


def _changed_plan(plan, rng):
    plan = replace(
        plan,
        starts=_each(plan.starts, rng),
        children={step: _changed_plan(child, rng) for step, child in plan.children.items()},
    )
    shape = shape_of(plan)
    return replace(plan, shape=shape, digest=digest_of(shape))


def _each(holders, rng):
    """Copies of one branch stay alike."""
    changed = {id(each.nodes): _changed_nodes(each.nodes, rng) for each in holders}
    return tuple(replace(each, nodes=changed[id(each.nodes)]) for each in holders)


def _changed_nodes(nodes, rng):
    changed = []
    for node in nodes:
        changed.append(replace(_changed_inside(node, rng), handlers=_each(node.handlers, rng)))
        if type(node) is StepNode and node.name.startswith("plain") and rng.random() < 0.3:
            changed.append(
                replace(
                    node, key=node.key.replace(node.name, f"{node.name}-again"), name=f"{node.name}-again", handlers=()
                )
            )
    return tuple(changed)


def _changed_inside(node, rng):
    if type(node) is LaunchNode:
        return replace(node, branches=_each(node.branches, rng), groups=_each(node.groups, rng))
    if type(node) is SwitchNode:
        return replace(node, cases=_each(node.cases, rng))
    if type(node) is RouteNode:
        return replace(node, routes=_each(node.routes, rng))
    return replace(node, body=_changed_nodes(node.body, rng)) if type(node) is LoopNode else node
