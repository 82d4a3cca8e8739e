"""The shape of a plan, which a later one is compared with, and the version of its prompts.

A shape maps each place in the flow to its facts: order, kind, join options and a fingerprint of each stored type. Names
of classes and functions, and all prose, are left out, so they may change. Digests are stored: keep every byte stable.
"""

from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from typing import Any

from msgspec import json
from msgspec.structs import replace
from pydantic import TypeAdapter
from pydantic.errors import PydanticUserError

from quoral.analysis import plan
from quoral.analysis.joins import functions_in, join_text
from quoral.analysis.walk import all_nodes, sequences_in
from quoral.core.encoding.codec import Codec, codec_for, type_name
from quoral.core.paths import StepPath, below, beside
from quoral.flow.agents import ModelArbiter, PydanticAgent

_IGNORED = frozenset({"title", "description", "examples", "deprecated", "default", "$defs", "discriminator"})
"""A default is left out too: stored values have every field, and some defaults differ in each process."""
_MAX_FIELDS_SHOWN = 8
CHILD = "child workflow "
"""Begins the places of a descendant, which are listed once however many ways lead to it."""
VARIANTS_APART = " | "

Places = dict[str, dict[str, Any]]


def digest_of(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]


def shape_of(checked: plan.Plan) -> bytes:
    state = checked.state and fingerprint(codec_for(checked.state))
    places: Places = {"workflow": {"version": checked.version, "state": state}}
    if checked.undos:
        places["workflow"]["undos"] = {
            key: {param.name: fingerprint(param.codec) for param in undo.params if param.codec}
            for key, undo in sorted(checked.undos.items())
        }
    for number, start in enumerate(checked.starts):
        name = start_place(number)
        places[name] = {"input": fingerprint(start.output.codec)}
        _add(places, checked, start.nodes, name)
    for child in checked.children.values():
        for place, facts in json.decode(child.shape).items():
            own = child_place(child.name) if place == "workflow" else below(child_place(child.name), place)
            places[place if place.startswith(CHILD) else own] = facts
    return json.encode(places)


def start_place(index: int) -> StepPath:
    first = StepPath("start")
    return beside(first, str(index + 1)) if index else first


def child_place(name: str) -> StepPath:
    return StepPath(CHILD + name)


def prompt_version_of(checked: plan.Plan) -> str:
    prompts: list[Any] = [[step.name, prompt_text_of(step)] for step in checked.model_steps]
    for node in all_nodes(checked):
        if isinstance(node, plan.RouteNode) and node.router.function is None:
            prompts += [[route.when, [branch.when for branch in route.optional]] for route in node.routes]
    return digest_of(json.encode(prompts))


def prompt_text_of(step: Any) -> Any:
    if isinstance(step, ModelArbiter):
        return [step.prompt, [criterion for _, criterion in step.criteria]]
    if isinstance(step, PydanticAgent):
        agent = step.agent
        while hasattr(agent, "wrapped"):
            agent = agent.wrapped
        # Pydantic AI has no public way to read these. If it renames them, this must fail and not skip them.
        parts = [*agent._system_prompts, *agent._instructions]
        return [text for part in parts if isinstance(text := getattr(part, "instruction", part), str)]
    return getattr(step, "instructions", None) or getattr(step, "prompt", "")


def _add(places: Places, checked: plan.Plan, nodes: tuple[plan.Node, ...], above: StepPath) -> None:
    before = None
    for node in nodes:
        place = below(above, node.key)
        facts = {"after": before, **facts_of(checked, node), "errors handled": errors_handled(node)}
        places[place] = {name: fact for name, fact in facts.items() if fact}
        for key, inner in sequences_in(node):
            _add(places, checked, inner, below(place, key))
        before = node.key


def errors_handled(node: plan.Node) -> list[list[str]]:
    return [sorted(error.__name__ for error in handler.catches) for handler in node.handlers]


def facts_of(checked: plan.Plan, node: plan.Node) -> dict[str, Any]:
    if isinstance(node, plan.StepNode):
        inputs = [fingerprint(param.codec) for param in node.params if param.codec]
        return {"kind": node.kind, "inputs": inputs, "output": fingerprint(node.output.codec)}
    if isinstance(node, plan.FinishNode):
        finish = checked.finishes[node.index]
        return {"name": finish.name, "number": node.index, "output": fingerprint(finish.codec)}
    if isinstance(node, plan.SwitchNode):
        return {"cases": sorted(case.key for case in node.cases)}
    if isinstance(node, plan.RouteNode):
        return {"routes": sorted(route.name for route in node.routes)}
    if isinstance(node, plan.LoopNode):
        return {"max_iterations": node.max_iterations}
    assert isinstance(node, plan.LaunchNode)
    return dict(_launch_facts(node))


def _launch_facts(node: plan.LaunchNode) -> Iterator[tuple[str, Any]]:
    yield "branches", [f"{one.name} x{one.count}" + " (optional)" * one.is_optional for one in node.branches]
    yield "arbiters", [[check.name for check in either] for either in node.branches[0].checks]
    yield "revisions", list(node.branches[0].revisions)
    yield "join", join_text(replace(node.join, **dict.fromkeys(functions_in(node.join))))
    if node.items:
        yield "max_items", node.items.max_items
        yield "batch_size", node.items.batch_size


@lru_cache(maxsize=4096)
def fingerprint(codec: Codec) -> str:
    """The schema of each variant in stored order. It ignores the names of classes and all prose."""
    return VARIANTS_APART.join(map(_variant_fingerprint, codec.variants, codec.adapters))


def _variant_fingerprint(variant: Any, adapter: TypeAdapter[Any]) -> str:
    try:
        schema = adapter.json_schema()
    except PydanticUserError:
        return type_name(variant)
    fields = sorted(schema.get("properties", ()))
    shown = ", ".join(fields[:_MAX_FIELDS_SHOWN]) + ", ..." * (len(fields) > _MAX_FIELDS_SHOWN)
    plain = _without_prose(schema, schema.get("$defs", {}), {})
    return f"{f'{{{shown}}}' if fields else schema.get('type', 'value')} {digest_of(json.encode(plain))[:8]}"


def _without_prose(schema: Any, definitions: dict[str, Any], visited: dict[str, int]) -> Any:
    """Each definition is written out where it is first used, and is a number after that."""
    if isinstance(schema, list):
        return [_without_prose(part, definitions, visited) for part in schema]
    if not isinstance(schema, dict):
        return schema
    plain: dict[str, Any] = {}
    for keyword in sorted(schema.keys() - _IGNORED):
        value = schema[keyword]
        if keyword == "$ref" and (name := value.rpartition("/")[2]) in definitions:
            is_new = name not in visited
            number = visited.setdefault(name, len(visited))
            plain[keyword] = _without_prose(definitions[name], definitions, visited) if is_new else number
        elif keyword == "properties":
            plain[keyword] = {field: _without_prose(value[field], definitions, visited) for field in sorted(value)}
        elif keyword in ("required", "enum"):
            plain[keyword] = sorted(map(repr, value))
        else:
            plain[keyword] = value if keyword == "const" else _without_prose(value, definitions, visited)
    return plain
