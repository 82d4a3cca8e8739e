"""A request as Pydantic AI's messages and parameters, with the work that does not change done once for each brief."""

import re
from collections.abc import Sequence
from copy import copy
from weakref import WeakKeyDictionary, finalize

from pydantic_ai import InstructionPart, ModelMessage, ModelSettings, ToolDefinition
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition

from quoral.flow.tools import ANSWER_TOOL
from quoral.models.exchange import Brief, Prompt, Request
from quoral.models.translation import to_messages

_MIXES_SCHEMA_AND_TOOLS = ("openai", "azure", "anthropic")
"""Elsewhere a schema may keep the model from calling any tool."""
_STATELESS_MODELS = ("pydantic_ai.models.openai.", "pydantic_ai.models.anthropic.")
_MAY_OPEN_TAG = re.compile(r"[<&]|\\u")

Prepared = tuple[ModelSettings | None, ModelRequestParameters]


class Preparer:
    def __init__(self, model: Model, candidates: Sequence[Model]) -> None:
        self.model = model
        """The model to send to."""
        self._candidates = candidates
        self._parameters: WeakKeyDictionary[Brief, ModelRequestParameters] = WeakKeyDictionary()
        self._prepared: dict[int, tuple[ModelSettings | None, Prepared] | None] = {}
        self._prepare_request = model.prepare_request
        self._takes_plain_text = False
        if f"{type(model).__module__}.".startswith(_STATELESS_MODELS):
            # These rewrite every schema on every request. A copy that remembers leaves the user's model alone.
            self.model = copy(model)
            vars(self.model)["prepare_request"] = self._prepare_once
            self._takes_plain_text = not model.profile.get("may_tokenize_special_tokens_in_content")

    def prepare(self, request: Request) -> tuple[list[ModelMessage], ModelRequestParameters]:
        brief = request.brief
        parameters = self._parameters.get(brief)
        if parameters is None:
            parameters = self._parameters[brief] = self._describe(brief)
            self._prepared[id(parameters)] = None
            finalize(parameters, self._prepared.pop, id(parameters))
        messages = to_messages(request.messages)
        if self._takes_plain_text and _is_plain_text(request):
            return messages, parameters
        return self.model.prepare_messages(messages, parameters), parameters

    def _prepare_once(
        self, model_settings: ModelSettings | None, model_request_parameters: ModelRequestParameters
    ) -> Prepared:
        key = id(model_request_parameters)
        if key not in self._prepared:
            return self._prepare_request(model_settings, model_request_parameters)
        known = self._prepared[key]
        if known is None or known[0] != model_settings:
            known = copy(model_settings), self._prepare_request(model_settings, model_request_parameters)
            self._prepared[key] = known
        settings, parameters = known[1]
        return copy(settings), parameters

    def _describe(self, brief: Brief) -> ModelRequestParameters:
        parameters = ModelRequestParameters(
            function_tools=[
                ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.schema)
                for tool in brief.tools
            ],
            instruction_parts=[InstructionPart(brief.instructions)] if brief.instructions else None,
            allow_image_output=brief.form.is_file,
        )
        if (schema := brief.form.schema) is None:
            return parameters
        parameters.output_object = OutputObjectDefinition(schema, name=brief.form.name)
        if all(_takes_schema(each, with_tools=bool(brief.tools)) for each in self._candidates):
            parameters.output_mode = "native"
        else:
            parameters.output_mode = "auto"
            parameters.output_tools = [
                ToolDefinition(
                    name=ANSWER_TOOL, description="Give your answer.", parameters_json_schema=schema, kind="output"
                )
            ]
        return parameters


def _takes_schema(model: Model, *, with_tools: bool) -> bool:
    has_it = model.profile.get("supports_json_schema_output", False)
    return has_it and (not with_tools or model.system in _MIXES_SCHEMA_AND_TOOLS)


def _is_plain_text(request: Request) -> bool:
    """Whether it is one user message with nothing that could pass for a tag, so that there is nothing to defuse."""
    prompt = request.messages[0]
    if len(request.messages) > 1 or prompt.files or "framing_announcement" in request.brief.settings:
        return False
    return isinstance(prompt, Prompt) and prompt.text.isascii() and not _MAY_OPEN_TAG.search(prompt.text)
