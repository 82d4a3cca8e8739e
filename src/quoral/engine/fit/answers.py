"""Whether a question whose type has changed still takes the answers that an open pause asks for."""

from typing import Any

Schema = dict[str, Any]

_BOUNDS = (
    ("minimum", "exclusiveMinimum", "minLength", "minItems"),
    ("maximum", "exclusiveMaximum", "maxLength", "maxItems"),
)
_EXACT = ("format", "pattern", "multipleOf", "prefixItems", "uniqueItems")


def takes_answers_of(asked: Schema, now: Schema) -> bool:
    """Whether JSON that passes the schema `asked` passes `now`. In doubt it says no."""
    return _SchemaPair(asked.get("$defs", {}), now.get("$defs", {})).covers(asked, now)


class _SchemaPair:
    def __init__(self, old_definitions: Schema, new_definitions: Schema) -> None:
        self._definitions = old_definitions, new_definitions
        self._known: dict[tuple[int, int], bool] = {}

    def covers(self, old: Any, new: Any) -> bool:
        if not isinstance(old, dict) or not isinstance(new, dict):
            return old is False or new is True or new == {}
        old, new = map(_resolved, (old, new), self._definitions)
        if (pair := (id(old), id(new))) not in self._known:
            self._known[pair] = True  # A recursive type comes back to itself.
            self._known[pair] = self._compare(old, new)
        return self._known[pair]

    def _compare(self, old: Schema, new: Schema) -> bool:
        if members := _members(old):
            return all(self.covers(member, new) for member in members)
        if members := _members(new):
            return any(self.covers(old, member) for member in members)
        kinds = old.get("type"), new.get("type", old.get("type"))
        fields: Schema = old.get("properties", {})
        choices = _choices(new)
        return (
            (kinds[0] == kinds[1] or kinds == ("integer", "number"))
            and (choices is None or all(each in choices for each in _choices(old) or [...]))
            and _is_within_bounds(old, new)
            and {*new.get("required", ())} <= {*old.get("required", ())}
            and ({*fields} <= {*new.get("properties", [*fields])} or bool(new.get("additionalProperties")))
            and all(
                self.covers(fields[name], new["properties"][name])
                for name in fields
                if name in new.get("properties", ())
            )
            and all(
                self.covers(old.get(key, True), new[key]) for key in ("items", "additionalProperties") if key in new
            )
        )


def _resolved(schema: Schema, definitions: Schema) -> Any:
    return definitions.get(schema["$ref"].rpartition("/")[2], schema) if "$ref" in schema else schema


def _members(schema: Schema) -> Any:
    return schema.get("anyOf") or schema.get("oneOf")


def _choices(schema: Schema) -> Any:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _is_within_bounds(old: Schema, new: Schema) -> bool:
    lower, upper = _BOUNDS
    return (
        all(key in old and old[key] >= new[key] for key in lower if key in new)
        and all(key in old and old[key] <= new[key] for key in upper if key in new)
        and all(old.get(key) == new[key] for key in _EXACT if key in new)
    )
