"""`response_format`. A workflow has one output type, so a format is honoured only if that type meets it."""

from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match
from msgspec import json
from referencing import Registry
from referencing.exceptions import Unresolvable

from quoral.analysis.plan import Plan
from quoral.server.errors import HttpError, invalid

_MAX_DEPTH = 32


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
    """False only where the types differ, at any depth. What depends on the value is left to `check_answer`."""
    seen: dict[tuple[int, int], bool] = {}

    def meets(ours: Any, theirs: Any, depth: int) -> bool:
        ours, theirs = _followed(ours, own), _followed(theirs, wanted)
        if not isinstance(ours, dict) or not isinstance(theirs, dict) or depth > _MAX_DEPTH:
            return True
        if (pair := (id(ours), id(theirs))) not in seen:
            seen[pair] = True  # A recursive type comes back here.
            seen[pair] = compare(ours, theirs, depth + 1)
        return seen[pair]

    def compare(ours: dict[str, Any], theirs: dict[str, Any], depth: int) -> bool:
        if members := ours.get("anyOf") or ours.get("oneOf"):
            return any(meets(member, theirs, depth) for member in members)
        members = theirs.get("anyOf") or theirs.get("oneOf")
        if isinstance(members, list) and not any(meets(ours, member, depth) for member in members):
            return False
        if "type" in ours and "type" in theirs and _types(ours).isdisjoint(_types(theirs)):
            return False
        fields, asked = ours.get("properties"), theirs.get("properties", {})
        if fields is None:
            return meets(ours.get("items"), theirs.get("items"), depth)
        is_closed = theirs.get("additionalProperties") is False and "patternProperties" not in theirs
        if is_closed and not set(ours.get("required", ())) <= asked.keys():
            return False
        has_required = set(theirs.get("required", ())) <= fields.keys()
        return has_required and all(meets(field, asked.get(name), depth) for name, field in fields.items())

    return meets(own, wanted, 0)


def _followed(schema: Any, root: dict[str, Any]) -> Any:
    if isinstance(schema, dict) and "$ref" in schema:
        return root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"))
    return schema


def _types(schema: dict[str, Any]) -> set[str]:
    names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    return {"number" if name == "integer" else name for name in names}


def _refusal(reason: str) -> HttpError:
    return invalid(f"response_format cannot be honoured: {reason[:400]}", "response_format", "unsupported_value")
