"""Digests of what each step sends to its model, in named parts, so that a rerun can say what changed.

What may differ between two processes that run the same code is left out: secrets, defaults in schemas, and the tools
that a server lists at run time.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import json
from pydantic import PydanticUserError
from pydantic_core import to_jsonable_python

from quoral.analysis.plan import Plan, RouteNode, StepNode
from quoral.analysis.shape import digest_of, prompt_text_of
from quoral.analysis.walk import all_nodes
from quoral.core.encoding.codec import Codec
from quoral.core.redaction import redact, redact_json
from quoral.flow.agents import Agent, PydanticAgent
from quoral.flow.steps import Step
from quoral.models.agents.tools import function_tool

PARTS = ("prompt", "model", "settings", "tools", "output schema")
"""A step's version is a digest of each of these, with spaces between. It is stored, so add new parts at the end."""

_function_schemas: WeakKeyDictionary[Step, list[Any]] = WeakKeyDictionary()


class SettingsVersions:
    def __init__(self, model_of: Callable[[Step], Any]) -> None:
        self._model_of = model_of
        self._latest: dict[str, tuple[Plan, dict[str, str]]] = {}

    def of(self, plan: Plan) -> dict[str, str]:
        """The version of each of the plan's own model steps, by the step's name. The caller must not change it."""
        known, versions = self._latest.get(plan.name, (None, {}))
        if known is not plan:
            versions = {
                name: " ".join(digest_of(json.encode(parts[part], order="sorted"))[:8] for part in PARTS)
                for name, parts in self._sent_by(plan).items()
            }
            self._latest[plan.name] = plan, versions
        return versions

    def _sent_by(self, plan: Plan) -> dict[str, dict[str, list[Any]]]:
        sent: dict[str, dict[str, list[Any]]] = {step.name: {part: [] for part in PARTS} for step in plan.model_steps}
        for step in plan.model_steps:
            parts, model = sent[step.name], self._model_of(step)
            parts["prompt"].append(prompt_text_of(step))
            parts["model"].append(redact(getattr(model, "model_id", model) or ""))
            parts["settings"].append(_settings_of(step, model))
            parts["tools"].append(_tools_of(step, plan))
        for node in all_nodes(plan):
            if isinstance(node, StepNode) and isinstance(node.step, Agent | PydanticAgent):
                sent[node.step.name]["output schema"].append(_schema_of(node.output.codec))
            elif isinstance(node, RouteNode) and node.router.function is None:
                options = [[route.when, [branch.when for branch in route.optional]] for route in node.routes]
                sent[node.router.step.name]["prompt"].append(options)
        return sent


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each step and part that differ. A step or part that either side lacks is unknown, and not a change."""
    for step in old.keys() & new.keys():
        digests = zip(PARTS, old[step].split(), new[step].split(), strict=False)
        yield from ((step, part) for part, before, now in digests if before != now)


def _settings_of(step: Any, model: Any) -> Any:
    own = step.agent.model_settings if isinstance(step, PydanticAgent) else step.settings
    settings: dict[str, Any] = {}
    for layer in (getattr(model, "settings", None), own):
        settings |= layer if isinstance(layer, dict) else {}
    settings.pop("timeout", None)
    plain = to_jsonable_python(settings, bytes_mode="base64", fallback=lambda value: type(value).__name__)
    return [redact_json(plain), getattr(step, "history", False)]


def _tools_of(step: Step, plan: Plan) -> list[Any]:
    if isinstance(step, PydanticAgent):
        groups = (getattr(toolset, "tools", None) for toolset in step.agent.toolsets)
        specs = (tool.tool_def for group in groups if isinstance(group, dict) for tool in group.values())
        return [[spec.name, spec.description, _stable(spec.parameters_json_schema)] for spec in specs]
    if not isinstance(step, Agent):
        return []
    if step not in _function_schemas:
        functions = (function_tool(tool) for tool in step.tools if tool.kind == "function")
        _function_schemas[step] = [_stable(function.spec.schema) for function in functions]
    workflows = (plan.children.get(tool.target, plan) for tool in step.tools if tool.kind == "workflow")
    inputs = [_schema_of(start.output.codec) for workflow in workflows for start in workflow.starts]
    return [[[tool.kind, tool.name, tool.description] for tool in step.tools], _function_schemas[step], inputs]


@lru_cache(maxsize=4096)
def _schema_of(codec: Codec) -> Any:
    try:
        return [_stable(adapter.json_schema()) for adapter in codec.adapters]
    except PydanticUserError:
        return codec.name


def _stable(schema: Any, keyword: str = "") -> Any:
    """A JSON schema without its defaults, and with the members of each enum in one order."""
    if isinstance(schema, list):
        return sorted(map(repr, schema)) if keyword == "enum" else [_stable(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if keyword == "properties":  # A model answers the fields in their order.
        return [[name, _stable(field)] for name, field in schema.items()]
    return {name: _stable(value, name) for name, value in schema.items() if name != "default"}
