"""How a model is asked for a typed answer: by a schema that the provider enforces, by a tool, or in the prompt.

A provider that enforces a schema first rewrites it to the subset that it supports, and that can change its meaning:
a dict becomes an object with no fields. So a schema is enforced only when it is within every provider's subset.
Otherwise Pydantic AI chooses the mode, unless its choice would rewrite the schema.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import InlineDefsJsonSchemaTransformer, ModelSettings
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelFeatureUnsupportedError,
    ModelHTTPError,
    ModelSchemaTooComplexError,
    UserError,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer

from quoral.models.exchange import RequestTemplate

_TYPING_KEYWORDS = ("type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const")
_ABOUT_SCHEMA_MODE = re.compile(r"response_format|json_schema|output_config|output_format|text\.format")


class _StrictCheck(OpenAIJsonSchemaTransformer):
    """Pydantic AI's test for strict mode. It lets a field of any type pass, and OpenAI does not."""

    has_any = False

    def __init__(self, schema: dict[str, Any]) -> None:
        super().__init__(schema)
        try:
            self.walk()
        except UserError:
            self.is_strict_compatible = False

    def transform(self, schema: dict[str, Any]) -> dict[str, Any]:
        self.has_any |= not any(keyword in schema for keyword in _TYPING_KEYWORDS)
        return super().transform(schema)


def strictness(schema: dict[str, Any]) -> bool | None:
    """`False` for a schema with a field of any type. Otherwise `None`, which leaves it to Pydantic AI."""
    return False if _StrictCheck(schema).has_any else None


def with_output_mode(
    parameters: ModelRequestParameters, template: RequestTemplate, candidates: Sequence[Model]
) -> ModelRequestParameters:
    """`parameters`, which offer the answer in every mode, set to one that suits all of `candidates`."""
    profiles = [each.profile for each in candidates]
    defaults = {profile.get("default_structured_output_mode", "tool") for profile in profiles}
    is_portable = _is_portable(template.form.schema or {})
    # With a schema, many servers constrain every token to it, and the model can then call no tool.
    if not template.tools and all(profile.get("supports_json_schema_output") for profile in profiles):
        takes_any = all(map(_takes_any_schema, candidates))
        native = parameters.with_default_output_mode("native")
        if (is_portable or takes_any) and all(_accepts(each, template, native) for each in candidates):
            return native
    if is_portable and "native" not in defaults:
        return parameters
    return parameters.with_default_output_mode("tool" if all(map(_may_answer_by_tool, candidates)) else "prompted")


def keeping_schema_whole(parameters: ModelRequestParameters, candidates: Sequence[Model]) -> ModelRequestParameters:
    """The `parameters` of a user's own agent. If it left the mode open, one that cannot rewrite its schema."""
    form = parameters.output_object
    is_open = parameters.output_tools and parameters.output_mode in ("auto", "native")
    if not is_open or form is None or not all(map(_may_answer_by_tool, candidates)):
        return parameters
    if all(map(_takes_any_schema, candidates)) or _is_portable(form.json_schema):
        return parameters
    return replace(parameters, output_mode="tool", allow_text_output=False)


def after_refusal(parameters: ModelRequestParameters, error: Exception) -> ModelRequestParameters | None:
    """Another way to ask for the same answer, if `error` says that the server does not take this one."""
    if not parameters.output_tools:
        return None
    is_by_tool = parameters.output_mode == "tool"
    if isinstance(error, ModelFeatureUnsupportedError) and error.feature == "tool_choice":
        is_unforced = is_by_tool and parameters.allow_text_output
        return None if is_unforced else replace(parameters, output_mode="tool", allow_text_output=True)
    is_about_schema = isinstance(error, ModelSchemaTooComplexError) or (
        isinstance(error, ModelHTTPError)
        and error.status_code in (400, 422)
        and _ABOUT_SCHEMA_MODE.search(str(error.body)) is not None
    )
    if is_about_schema and not is_by_tool:
        return replace(parameters, output_mode="tool", allow_text_output=False)
    return None


def answers_by_tool(parameters: ModelRequestParameters, template: RequestTemplate, model: Model) -> bool:
    mode = parameters.output_mode
    if mode == "auto":
        mode = model.prepare_request(cast(ModelSettings, template.settings), parameters)[1].output_mode
    return mode in ("tool", "auto")


def _may_answer_by_tool(model: Model) -> bool:
    profile = model.profile
    return profile.get("supports_tools", True) and profile.get("default_structured_output_mode") != "prompted"


def _takes_any_schema(model: Model) -> bool:
    """A self-hosted server compiles the schema as it is, and must be shown it in the prompt."""
    return model.profile.get("native_output_requires_schema_in_instructions", False)


def _is_portable(schema: dict[str, Any]) -> bool:
    """Whether every object is closed, every field is required and typed, and nothing is recursive."""
    check = _StrictCheck(schema)
    is_strict = check.is_strict_compatible and not check.has_any
    return is_strict and "$defs" not in InlineDefsJsonSchemaTransformer(schema).walk()


def _accepts(model: Model, template: RequestTemplate, parameters: ModelRequestParameters) -> bool:
    """Pydantic AI knows each provider's limits, such as how many unions a schema may have."""
    try:
        model.prepare_request(cast(ModelSettings, template.settings), parameters)
    except (UserError, ModelAPIError):
        return False
    return True
