"""A request as Pydantic AI's messages and parameters, with the work that does not change done once for each brief."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal
from weakref import WeakKeyDictionary

from pydantic_ai import InstructionPart, ModelMessage, ModelResponse, ToolDefinition
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition

from quoral.flow.tools import ANSWER_TOOL
from quoral.models.agents.forms import Repair
from quoral.models.exchange import Prompt, Request, RequestTemplate, ToolSpec
from quoral.models.providers.output_modes import (
    after_refusal,
    answers_by_tool,
    keeping_schema_whole,
    strictness,
    with_output_mode,
)
from quoral.models.providers.translation import to_messages

_PLAIN_TEXT_MODELS = ("pydantic_ai.models.openai.", "pydantic_ai.models.anthropic.")
_MAY_OPEN_TAG = re.compile(r"[<&]|\\u")

Send = Callable[[list[ModelMessage], ModelRequestParameters], Awaitable[ModelResponse]]


class Preparer:
    def __init__(self, model: Model, candidates: Sequence[Model]) -> None:
        self._model = model
        self._candidates = candidates
        self._parameters: WeakKeyDictionary[RequestTemplate, ModelRequestParameters] = WeakKeyDictionary()
        self._takes_plain_text = f"{type(model).__module__}.".startswith(_PLAIN_TEXT_MODELS) and not model.profile.get(
            "may_tokenize_special_tokens_in_content"
        )

    async def send(self, request: Request, send: Send) -> ModelResponse:
        """The response of `send`. If the server refuses the output mode, another is tried, and kept for the brief."""
        messages, parameters = request.native or self._prepare(request)
        if request.native is not None:
            parameters = keeping_schema_whole(parameters, self._candidates)
        while True:
            try:
                return await send(messages, parameters)
            except ModelAPIError as error:
                if (other := after_refusal(parameters, error)) is None:
                    raise
            parameters = other
            if request.native is None:
                self._parameters[request.brief] = other

    def _prepare(self, request: Request) -> tuple[list[ModelMessage], ModelRequestParameters]:
        brief = request.brief
        parameters = self._parameters.get(brief)
        if parameters is None:
            parameters = self._parameters[brief] = self._describe(brief)
        said = request.messages
        if any(isinstance(each, Repair) for each in said) and answers_by_tool(parameters, brief, self._model):
            hint = f" Give it by calling the tool {ANSWER_TOOL}."
            said = [Prompt(each.text + hint) if isinstance(each, Repair) else each for each in said]
        messages = to_messages(said)
        if self._takes_plain_text and _is_plain_text(request):
            return messages, parameters
        return self._model.prepare_messages(messages, parameters), parameters

    def _describe(self, brief: RequestTemplate) -> ModelRequestParameters:
        parameters = ModelRequestParameters(
            function_tools=[_define(tool, "function") for tool in brief.tools],
            instruction_parts=[InstructionPart(brief.instructions)] if brief.instructions else None,
            allow_image_output=brief.form.is_file,
        )
        if (schema := brief.form.schema) is None:
            return parameters
        parameters.output_mode = "auto"
        tool = _define(ToolSpec(ANSWER_TOOL, "Give your answer.", schema), "output")
        parameters.output_tools = [tool]
        parameters.output_object = OutputObjectDefinition(schema, name=brief.form.name, strict=tool.strict)
        return with_output_mode(parameters, brief, self._candidates)


def _define(tool: ToolSpec, kind: Literal["function", "output"]) -> ToolDefinition:
    return ToolDefinition(
        name=tool.name,
        description=tool.description,
        parameters_json_schema=tool.schema,
        strict=strictness(tool.schema),
        kind=kind,
    )


def _is_plain_text(request: Request) -> bool:
    """Whether it is one user message with nothing that could pass for a tag, so that there is nothing to defuse."""
    prompt = request.messages[0]
    if len(request.messages) > 1 or prompt.files or "framing_announcement" in request.brief.settings:
        return False
    return isinstance(prompt, Prompt) and prompt.text.isascii() and not _MAY_OPEN_TAG.search(prompt.text)
