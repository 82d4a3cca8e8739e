"""The OpenAPI document. Routes read their own bodies, so that users' types validate JSON once; this describes them."""

from collections.abc import Mapping
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from msgspec.json import schema_components
from pydantic import TypeAdapter

from quoral.analysis.plan import StepNode
from quoral.analysis.walk import all_nodes
from quoral.analysis.workflow import Workflow
from quoral.dispatch.dispatcher import plans_below
from quoral.engine.starts import input_codec
from quoral.server.chat_reply import ChatCompletion, ModelList
from quoral.server.chat_request import ChatRequest
from quoral.server.errors import ErrorBody
from quoral.server.schemas import AnswerBody, ExecutionBody, ExecutionPage, PausePage, StartBody

_COMPONENTS = "#/components/schemas/"
_OWN = "quoral."
"""Before the names of the server's schemas, which a user's types may also have."""
_BODIES = (
    AnswerBody,
    ChatCompletion,
    ChatRequest,
    ErrorBody,
    ExecutionBody,
    ExecutionPage,
    ModelList,
    PausePage,
    StartBody,
)


def documented(
    *,
    takes: str | None = None,
    gives: str | None = None,
    may_go_on: bool = False,
    may_stream: bool = False,
    is_keyed: bool = False,
) -> dict[str, Any]:
    """A route's options, from the names of its bodies.

    With `may_go_on` its status may be 202, with `may_stream` it may send events, and `is_keyed` adds that header.
    """
    responses: dict[str, Any] = {"default": {"description": "An error", **_content("ErrorBody")}}
    if gives is not None:
        responses |= {status: _content(gives) for status in (("200", "202") if may_go_on else ("200",))}
    if may_stream:
        responses.setdefault("200", {"content": {}})["content"]["text/event-stream"] = {"schema": {"type": "string"}}
    extra: dict[str, Any] = {"requestBody": {"required": True, **_content(takes)}} if takes else {}
    if is_keyed:
        about = "A repeat with the same key joins the first request's execution."
        extra["parameters"] = [
            {"name": "Idempotency-Key", "in": "header", "description": about, "schema": {"type": "string"}}
        ]
    return {"responses": responses, "openapi_extra": extra}


def document(site: FastAPI, workflows: Mapping[str, Workflow[Any, Any]]) -> dict[str, Any]:
    own = schema_components(_BODIES, ref_template=_COMPONENTS + _OWN + "{name}")[1]
    adapters: list[tuple[str, Literal["validation", "serialization"], TypeAdapter[Any]]] = []
    for name, workflow in workflows.items():
        adapters += (
            (name, "validation", input_codec(workflow.plan).whole),
            (name, "serialization", workflow.plan.output.whole),
        )
    questions = {
        f"{plan.name}/{node.name}": node.output.codec.whole
        for workflow in workflows.values()
        for plan in plans_below(workflow.plan).values()
        for node in all_nodes(plan)
        if isinstance(node, StepNode) and node.kind == "question"
    }
    adapters += [(f"answer to {name}", "validation", adapter) for name, adapter in questions.items()]
    typed, shared = TypeAdapter.json_schemas(adapters, ref_template=_COMPONENTS + "{model}")
    for name in workflows:
        output = {"anyOf": [typed[name, "serialization"], {"type": "null"}]}
        own[f"StartBody.{name}"] = _with_property(own["StartBody"], f"Start {name}", "input", typed[name, "validation"])
        own[f"ExecutionBody.{name}"] = _with_property(own["ExecutionBody"], f"Execution of {name}", "output", output)
    answers = [{**typed[f"answer to {name}", "validation"], "title": name} for name in questions]
    other = {"title": "Any other pause", "description": "As that pause's `schema` says."}
    own["AnswerBody"] = _with_property(own["AnswerBody"], "AnswerBody", "answer", {"anyOf": [*answers, other]})
    described = get_openapi(title=site.title, version=site.version, routes=site.routes)
    components = described.setdefault("components", {})
    schemas = {_OWN + name: schema for name, schema in own.items()} | shared.get("$defs", {})
    components["schemas"] = components.get("schemas", {}) | schemas
    components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    return described | {"security": [{"bearer": []}]}


def _content(name: str) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": _COMPONENTS + _OWN + name}}}}


def _with_property(schema: dict[str, Any], title: str, name: str, own: dict[str, Any]) -> dict[str, Any]:
    return {**schema, "title": title, "properties": {**schema["properties"], name: own}}
