"""A request as Pydantic AI's messages and parameters, which are built once for each request template."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, cast
from weakref import WeakKeyDictionary

from msgspec import json
from pydantic_ai import InstructionPart, ModelMessage, ModelResponse, ModelSettings, ToolDefinition
from pydantic_ai.exceptions import ModelAPIError, UserError
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition

from quoral.flow.tools import ANSWER_TOOL
from quoral.journal.requests import FramingRecord
from quoral.models.agents.forms import Repair
from quoral.models.agents.reasoning import restore_tags
from quoral.models.exchange import Prompt, Request, RequestTemplate, ToolSpec
from quoral.models.providers.output_modes import (
    after_refusal,
    answers_by_tool,
    keeping_schema_whole,
    strictness,
    with_output_mode,
)
from quoral.models.providers.prepared import TemplateParameters
from quoral.models.providers.translation import to_messages

Send = Callable[[list[ModelMessage], ModelRequestParameters], Awaitable[ModelResponse]]
_REPAIR_BY_TOOL = f" Give it by calling the tool {ANSWER_TOOL}."


class Preparer:
    """Prepares the requests to `model`, any of whose `candidates` may serve them."""

    def __init__(self, model: Model, candidates: Sequence[Model]) -> None:
        self._model = model
        self._candidates = candidates
        self._parameters: WeakKeyDictionary[RequestTemplate, ModelRequestParameters] = WeakKeyDictionary()
        self._framings: WeakKeyDictionary[RequestTemplate, bytes] = WeakKeyDictionary()

    async def send(self, request: Request, send: Send) -> ModelResponse:
        """The response of `send`. If the server refuses the output mode, another is tried and remembered."""
        messages, parameters = request.native or self._prepare(request)
        if request.native is not None:
            parameters = keeping_schema_whole(parameters, self._candidates)
        while True:
            try:
                return restore_tags(await send(messages, parameters), self._candidates)
            except ModelAPIError as error:
                if (other := after_refusal(parameters, error)) is None:
                    raise
            parameters = request.fallback = other
            if request.native is None:
                self._parameters[request.template] = other
            self._framings.pop(request.template, None)

    def framing(self, request: Request) -> bytes:
        """How the first candidate is asked for the answer. Empty if it cannot be, which `send` then reports."""
        if (framing := self._framings.get(request.template)) is None:
            try:
                framing = self._framings[request.template] = json.encode(self._framing_record(request))
            except (UserError, ModelAPIError):
                return b""
        return framing

    def _framing_record(self, request: Request) -> FramingRecord:
        template = request.template
        if request.native is None:
            parameters = self._parameters_of(template)
        else:
            parameters = request.fallback or keeping_schema_whole(request.native[1], self._candidates)
        sent = self._candidates[0].prepare_request(cast(ModelSettings, template.settings), parameters)[1]
        has_suffix = request.native is None and answers_by_tool(parameters, template, self._model)
        return FramingRecord(sent.output_mode, sent.prompted_output_instructions or "", _REPAIR_BY_TOOL * has_suffix)

    def _parameters_of(self, template: RequestTemplate) -> ModelRequestParameters:
        if (parameters := self._parameters.get(template)) is None:
            parameters = self._parameters[template] = self._describe(template)
        return parameters

    def _prepare(self, request: Request) -> tuple[list[ModelMessage], ModelRequestParameters]:
        template, messages = request.template, request.messages
        parameters = self._parameters_of(template)
        if any(isinstance(each, Repair) for each in messages) and answers_by_tool(parameters, template, self._model):
            messages = [Prompt(each.text + _REPAIR_BY_TOOL) if isinstance(each, Repair) else each for each in messages]
        return self._model.prepare_messages(to_messages(messages), parameters), parameters

    def _describe(self, template: RequestTemplate) -> ModelRequestParameters:
        parameters = TemplateParameters(
            function_tools=[_define(tool, "function") for tool in template.tools],
            instruction_parts=[InstructionPart(template.instructions)] if template.instructions else None,
            allow_image_output=template.form.is_file,
        )
        if (schema := template.form.schema) is None:
            return parameters
        parameters.output_mode = "auto"
        tool = _define(ToolSpec(ANSWER_TOOL, "Give your answer.", schema), "output")
        parameters.output_tools = [tool]
        parameters.output_object = OutputObjectDefinition(schema, name=template.form.name, strict=tool.strict)
        return with_output_mode(parameters, template, self._candidates)


def _define(tool: ToolSpec, kind: Literal["function", "output"]) -> ToolDefinition:
    return ToolDefinition(
        name=tool.name,
        parameters_json_schema=tool.schema,
        description=tool.description,
        strict=strictness(tool.schema),
        kind=kind,
    )
