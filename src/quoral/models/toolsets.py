"""Pydantic AI toolsets, such as MCP servers, shared by all the branches of an app.

Each is opened on first use by a task of its own, which keeps it open until the app closes. So no branch owns a
session, and it does not matter which one ends or is cancelled first.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextvars import Context
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import AbstractToolset, ModelRetry, RunContext, RunUsage, ToolReturn, ToolReturnPart
from pydantic_ai.exceptions import ApprovalRequired, ToolFailed
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import ToolsetTool
from pydantic_core import to_jsonable_python

from quoral.core.codec import explain
from quoral.core.error_records import describe_error
from quoral.core.runtime import StepRuntime
from quoral.flow.tools import Tool, ToolError, ToolRequest
from quoral.models.exchange import Prompt, ToolSpec
from quoral.models.forms import Misfit
from quoral.models.meter import Meter
from quoral.models.tools import ReadyTool, check_size, get_approval
from quoral.models.translation import from_return


class Sessions:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._opened: dict[int, asyncio.Future[Exception | None]] = {}
        self._keepers: set[asyncio.Task[None]] = set()
        self._no_model = TestModel()

    async def tools_of(self, tool: Tool, runtime: StepRuntime) -> Sequence[ReadyTool]:
        await self._open(tool.target)
        context = RunContext(deps=runtime.deps, model=self._no_model, usage=RunUsage())
        with self._meter.waiting_outside():
            toolset = await (await tool.target.for_run(context)).for_run_step(context)
            listed = await toolset.get_tools(context)
        return [self._ready(tool, toolset, name, each, context) for name, each in listed.items()]

    async def open_servers(self, toolsets: Iterable[AbstractToolset[Any]]) -> None:
        """Keep the MCP servers of a user's own agent open between its runs."""
        leaves: list[AbstractToolset[Any]] = []
        for toolset in toolsets:
            toolset.apply(leaves.append)
        for leaf in leaves:
            if is_mcp(leaf):
                await self._open(leaf)

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        if self._keepers:
            await asyncio.wait(self._keepers)

    async def _open(self, toolset: AbstractToolset[Any]) -> None:
        opened = self._opened.get(id(toolset))
        if opened is None:
            opened = self._opened[id(toolset)] = asyncio.get_running_loop().create_future()
            keeper = asyncio.create_task(self._keep_open(toolset, opened), context=Context())
            self._keepers.add(keeper)
            keeper.add_done_callback(self._keepers.discard)
        with self._meter.waiting_outside():
            error = await asyncio.shield(opened)
        if error is not None:
            raise ConnectionError(f"{toolset.label} cannot be opened: {describe_error(error)}")

    async def _keep_open(self, toolset: AbstractToolset[Any], opened: "asyncio.Future[Exception | None]") -> None:
        try:
            async with toolset:
                opened.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if not opened.done():
                opened.set_result(error)
        finally:
            opened.cancel()
            del self._opened[id(toolset)]  # The next step tries again.

    def _ready(
        self, tool: Tool, toolset: AbstractToolset[Any], name: str, listed: ToolsetTool[Any], context: RunContext[Any]
    ) -> ReadyTool:
        definition = listed.tool_def

        def read(arguments: str) -> Any:
            try:
                return listed.args_validator.validate_json(arguments)
            except ValidationError as error:
                raise Misfit(explain(error)) from None

        async def run(part: StepRuntime, arguments: Any) -> Prompt:
            async def call(*, is_approved: bool) -> Any:
                here = replace(
                    context, tool_name=name, tool_call_id=part.idempotency_key, tool_call_approved=is_approved
                )
                with self._meter.waiting_outside():
                    return await toolset.call_tool(name, arguments, here, listed)

            try:
                try:
                    value = await call(is_approved=False)
                except ApprovalRequired:
                    await get_approval(part, ToolRequest(part.step.name, name, to_jsonable_python(arguments)))
                    await part.durable()
                    value = await call(is_approved=True)
            except (ModelRetry, ToolFailed) as error:
                raise ToolError(error.message) from None
            result = from_return(ToolReturnPart(name, value.return_value if isinstance(value, ToolReturn) else value))
            return check_size(name, Prompt(result.content, result.files))

        spec = ToolSpec(name, definition.description or "", definition.parameters_json_schema)
        return ReadyTool(spec, read, run, definition.kind == "unapproved" or tool.needs_approval)


def is_mcp(toolset: AbstractToolset[Any]) -> bool:
    """Told by name, since the MCP packages are optional."""
    return any(kind.__module__ == "pydantic_ai.mcp" for kind in type(toolset).__mro__)
