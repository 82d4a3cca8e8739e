"""Pydantic AI toolsets, such as MCP servers, shared by all the branches of an app.

Each is opened on first use by a task of its own, which keeps it open until the app closes. So no branch owns a
session, and it does not matter which one ends or is cancelled first. Each step first checks that the
servers still answer, and one that has died is started again.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from typing import Any

from pydantic_ai import AbstractToolset, ModelRetry, RunContext, RunUsage
from pydantic_ai.exceptions import ApprovalRequired, ToolFailed
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import ToolsetTool

from quoral.core.error_records import describe_error
from quoral.core.runtime import StepRuntime
from quoral.flow.tools import Tool, ToolError
from quoral.models.agents.own_agent_forms import describe_return
from quoral.models.agents.reported_usage import ReportedUsage
from quoral.models.agents.tools import ApprovalNeeded, ReadyTool
from quoral.models.exchange import Prompt, ToolSpec
from quoral.models.metering.meter import Meter


class _Session:
    """One toolset, held open by a task of its own."""

    def __init__(self, toolset: AbstractToolset[Any]) -> None:
        self._toolset = toolset
        self._servers = _servers_in(toolset)
        self._opened: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._keep_open(), context=Context())

    async def problem(self) -> Exception | None:
        """Why it cannot be used: it did not open, or a server has stopped answering since."""
        is_new = not self._opened.done()
        error = await asyncio.shield(self._opened)
        if error is not None or is_new:
            return error
        try:
            for server in self._servers:
                if server.is_running:
                    await server.client.list_tools()
        except Exception as failure:
            return failure
        return None

    async def close(self) -> None:
        if not self._task.cancelling():
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_open(self) -> None:
        try:
            async with self._toolset:
                self._opened.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if not self._opened.done():
                self._opened.set_result(error)
        finally:
            self._opened.cancel()
            for server in self._servers:
                if not server.is_running:
                    with suppress(Exception):  # By default a stdio server outlives its sessions.
                        await server.client.close()


class Sessions:
    """The open toolsets of one app."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._sessions: dict[int, _Session] = {}
        self._no_model = TestModel()

    async def tools_of(self, tool: Tool, runtime: StepRuntime) -> Sequence[ReadyTool]:
        """Open the toolset of `tool` and list its tools. Raises `ConnectionError` if it cannot be opened."""
        context = RunContext(deps=runtime.deps, model=self._no_model, usage=RunUsage())
        with self._meter.waiting_outside():
            await self._open(tool.target)
            toolset = await (await tool.target.for_run(context)).for_run_step(context)
            listed = await toolset.get_tools(context)
        return [self._ready(tool, toolset, name, each, context) for name, each in listed.items()]

    async def open_servers(self, toolsets: Iterable[AbstractToolset[Any]]) -> None:
        """Keep the MCP servers of a user's own agent open between its runs."""
        with self._meter.waiting_outside():
            for toolset in toolsets:
                for server in _servers_in(toolset):
                    await self._open(server)

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self._sessions.values()))

    async def _open(self, toolset: AbstractToolset[Any]) -> None:
        key = id(toolset)
        if (known := self._sessions.get(key)) is not None:
            if await known.problem() is None:
                return
            await known.close()
        if self._sessions.get(key) is known:  # Otherwise another step has replaced it meanwhile.
            self._sessions[key] = _Session(toolset)
        if (error := await self._sessions[key].problem()) is not None:
            raise ConnectionError(f"{toolset.label} cannot be opened: {describe_error(error)}")

    def _ready(
        self, tool: Tool, toolset: AbstractToolset[Any], name: str, listed: ToolsetTool[Any], context: RunContext[Any]
    ) -> ReadyTool:
        definition = listed.tool_def

        async def run(part: StepRuntime, arguments: Any, is_approved: bool) -> Prompt:
            reported = ReportedUsage(part)
            here = replace(context, tool_name=name, tool_call_id=part.idempotency_key, tool_call_approved=is_approved)
            here.usage = reported.shared
            try:
                async with reported.watching():
                    with self._meter.waiting_outside():
                        return describe_return(name, await toolset.call_tool(name, arguments, here, listed))
            except ApprovalRequired:
                if is_approved:
                    raise
                raise ApprovalNeeded from None
            except (ModelRetry, ToolFailed) as error:
                raise ToolError(error.message) from None

        spec = ToolSpec(name, definition.description or "", definition.parameters_json_schema)
        needs_approval = definition.kind == "unapproved" or tool.needs_approval
        return ReadyTool(spec, listed.args_validator.validate_json, run, needs_approval, definition.sequential)


def leaves_of(toolset: AbstractToolset[Any]) -> list[AbstractToolset[Any]]:
    """The toolsets that hold the tools, below any wrappers and combinations."""
    leaves: list[AbstractToolset[Any]] = []
    toolset.apply(leaves.append)
    return leaves


def _servers_in(toolset: AbstractToolset[Any]) -> list[Any]:
    """Its `MCPToolset`s, recognised by their module, since the MCP packages are optional."""
    return [leaf for leaf in leaves_of(toolset) if any(k.__module__ == "pydantic_ai.mcp" for k in type(leaf).__mro__)]
