"""`response_format`. A workflow has one output type, so a format is honoured only if that type meets it."""

from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match
from msgspec import json
from referencing import Registry
from referencing.exceptions import Unresolvable

from quoral.analysis.plan import Plan
from quoral.server.errors import HttpError, invalid


def wanted_schema(plan: Plan, response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    """The schema that the answer must meet, if any. One that the output plainly cannot meet is refused now."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            wanted: dict[str, Any] = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as wanted}}:
            try:
                Draft202012Validator.check_schema(wanted)
            except (SchemaError, RecursionError) as error:
                raise _refusal(f"its schema is not valid: {getattr(error, 'message', error)}") from None
        case _:
            raise _refusal("it must be of type text, json_object, or json_schema with a schema")
    if not any(_may_meet(finish.codec.whole.json_schema(mode="serialization"), wanted) for finish in plan.finishes):
        raise _refusal(f"{plan.name} answers with {plan.output.name}, which does not meet it")
    return wanted


def check_answer(answer: bytes, schema: dict[str, Any]) -> None:
    try:  # With an empty registry, a `$ref` can never fetch anything.
        problem = best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(json.decode(answer)))
    except (Unresolvable, RecursionError):
        raise _refusal("its schema has a $ref that cannot be followed") from None
    if problem is not None:
        raise _refusal(f"the workflow's answer does not meet it at {problem.json_path}: {problem.message}")


def _may_meet(own: dict[str, Any], wanted: dict[str, Any]) -> bool:
    if "type" in own and "object" in (own["type"], wanted.get("type")) and own["type"] != wanted.get("type", "object"):
        return False
    return "properties" not in own or set(wanted.get("required", ())) <= own["properties"].keys()


def _refusal(reason: str) -> HttpError:
    return invalid(f"response_format cannot be honoured: {reason[:400]}", "response_format", "unsupported_value")
