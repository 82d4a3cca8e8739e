"""Quoral's own agent: its prompt, history, hooks and tools around `dialogue.converse`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from itertools import chain

from msgspec import json

from quoral.core.encoding.codec import Codec, CodecError
from quoral.core.encoding.equality import is_same
from quoral.core.errors import ConfigurationError, ExecutionCancelledError, InvalidOutputError, LimitError, StoreError
from quoral.core.revisions import RejectedAnswer
from quoral.core.runtime import Input, StepRuntime
from quoral.core.values import Reject
from quoral.flow.agents import Agent
from quoral.flow.steps import ThisWorkflow
from quoral.flow.tools import ANSWER_TOOL, Tool
from quoral.models.agents.dialogue import UseTools, converse, recall
from quoral.models.agents.forms import InvalidReplyError, OutputForm
from quoral.models.agents.functions import Hook
from quoral.models.agents.history import Exchange, history_for, tool_rounds_in
from quoral.models.agents.prompts import prompt_of
from quoral.models.agents.tools import ReadyTool, function_tool, run_calls, workflow_tool
from quoral.models.agents.transcript import Transcript
from quoral.models.exchange import Backend, Message, ModelTurn, Prompt, RequestTemplate

OpenToolset = Callable[[Tool, StepRuntime], Awaitable[Sequence[ReadyTool]]]


class AgentInterface:
    """What a model is shown of an agent at one depth: its instructions, its output and its tools."""

    def __init__(self, agent: Agent, form: OutputForm, tools: Mapping[str, ReadyTool]) -> None:
        self.form = form
        self.tools = tools
        self.template = RequestTemplate(agent.instructions, form, agent.settings, [one.spec for one in tools.values()])


class ReadyAgent:
    """All that can be worked out about an agent before it runs. It does not keep the agent alive."""

    def __init__(self, agent: Agent) -> None:
        names = agent.local_names
        self.before_prompt = agent.before_prompt and Hook("before_prompt", agent.before_prompt, names)
        self.after_response = agent.after_response and Hook("after_response", agent.after_response, names)
        self.on_error = agent.on_error and Hook("on_error", agent.on_error, names)
        self._functions = {tool.name: function_tool(tool) for tool in agent.tools if tool.kind == "function"}
        self._interfaces: dict[object, AgentInterface] = {}

    def interface(self, agent: Agent, output: Codec, withheld: frozenset[int], runtime: StepRuntime) -> AgentInterface:
        workflows = {
            tool: runtime.input_of(tool.target)
            for tool in agent.tools
            if tool.kind == "workflow" and (tool.target is not ThisWorkflow or runtime.can_recurse)
        }
        key = (output, withheld, *workflows.items())
        if key not in self._interfaces:
            tools = self._functions | {tool.name: workflow_tool(tool, input) for tool, input in workflows.items()}
            self._interfaces[key] = AgentInterface(agent, OutputForm(output, withheld), tools)
        return self._interfaces[key]


class AgentRun:
    """One run of an agent from its start."""

    def __init__(self, agent: Agent, ready: ReadyAgent, backend: Backend, transcript: Transcript) -> None:
        self._agent = agent
        self._ready = ready
        self._backend = backend
        self._transcript = transcript
        self._runtime = transcript.runtime
        self._prompt = Prompt("")
        self._dialogue: Sequence[Message] = ()
        """What followed the prompt."""

    async def answer(
        self,
        inputs: Sequence[Input],
        output: Codec,
        withheld: frozenset[int],
        open_toolset: OpenToolset,
        rejected: Sequence[RejectedAnswer] | None = None,
    ) -> object:
        agent, runtime = self._agent, self._runtime
        self._prompt = prompt_of(inputs)
        try:
            interface = await self._add_toolsets(self._ready.interface(agent, output, withheld, runtime), open_toolset)
            answer, is_valid = await self._converse(interface, inputs, output, rejected or ())
        except (LimitError, StoreError, ExecutionCancelledError, ConfigurationError):
            raise
        except Exception as error:
            if self._ready.on_error is None or (answer := await self._ready.on_error(runtime, error)) is None:
                raise
            is_valid = False
        if agent.history is True:
            shown = prompt_of([Input(output, answer)]).text
            rounds = tool_rounds_in(self._dialogue) if agent.history_tools else ()
            runtime.add_history(json.encode(Exchange(agent.name, self._prompt.text, shown, rounds)))
        return output.validated(answer) if is_valid else answer

    async def _add_toolsets(self, interface: AgentInterface, open_toolset: OpenToolset) -> AgentInterface:
        listed = [await open_toolset(tool, self._runtime) for tool in self._agent.tools if tool.kind == "toolset"]
        if not listed:
            return interface
        tools = dict(interface.tools)
        for tool in chain.from_iterable(listed):
            name = tool.spec.name
            if name in tools or name == ANSWER_TOOL:
                raise ConfigurationError(
                    f"two tools of {self._agent.name} are named {name!r}; use the toolset's .prefixed() or .renamed()"
                )
            tools[name] = tool
        return AgentInterface(self._agent, interface.form, tools)

    async def _converse(
        self, interface: AgentInterface, inputs: Sequence[Input], output: Codec, rejected: Sequence[RejectedAnswer]
    ) -> tuple[object, bool]:
        agent, transcript = self._agent, self._transcript
        history = history_for(agent, self._runtime)
        if rejected:
            self._resume_prompt(rejected)
        else:
            await self._finish_prompt(history.exchanges)
        messages = history.messages
        messages.append(self._prompt)
        opening = len(messages)
        for each in rejected:
            earlier, answer = transcript.at(each.runtime), prompt_of([each.answer]).text
            messages += await recall(earlier, self._tools_in(earlier, interface), answer, each.feedback)
        request = transcript.request(agent, interface.template, messages, inputs)
        request.history = history
        try:
            return await converse(
                transcript,
                self._backend,
                request,
                partial(self._read, interface.form, output),
                max_repairs=agent.max_repairs,
                max_turns=agent.max_turns,
                use_tools=self._tools_in(transcript, interface),
            )
        finally:  # `on_error` may still answer, after tools that have had their effect.
            self._dialogue = request.messages[opening:]

    def _tools_in(self, transcript: Transcript, interface: AgentInterface) -> UseTools | None:
        return partial(run_calls, transcript, interface.tools) if self._agent.tools else None

    def _resume_prompt(self, rejected: Sequence[RejectedAnswer]) -> None:
        """A revision keeps the prompt of the first run, and records the feedback as its own."""
        if (first := self._transcript.at(rejected[0].runtime).recorded_prompt()) and first.is_rewritten:
            self._prompt = Prompt(first.text, self._prompt.files)
        self._transcript.record_prompt(Prompt(rejected[-1].feedback), self._agent.instructions)

    async def _finish_prompt(self, history: int) -> None:
        """Let the hook rewrite the prompt, once: a later run of the step takes the recorded one."""
        hook, prompt = self._ready.before_prompt, self._prompt
        text = None
        if recorded := self._transcript.recorded_prompt():
            text = recorded.text if recorded.is_rewritten else None
        elif hook is not None:
            await self._runtime.durable()
            text = await hook(self._runtime, prompt.text)
            if not isinstance(text, str | None):
                raise TypeError(f"before_prompt must return the prompt as text, or None, not {type(text).__name__}")
        if text is not None:
            self._prompt = Prompt(text, prompt.files)
        self._transcript.record_prompt(
            self._prompt, self._agent.instructions, history=history, is_rewritten=self._prompt.text != prompt.text
        )

    async def _read(self, form: OutputForm, output: Codec, turn: ModelTurn) -> tuple[object, bool]:
        """The answer, and whether it has been validated, which one that a hook put in its place has not."""
        answer = form.read(turn)
        if self._ready.after_response is None:
            return answer, True
        await self._runtime.durable()
        given = deepcopy(answer) if output.traits.bare_validators else answer
        revised = await self._ready.after_response(self._runtime, given)
        if isinstance(revised, Reject):
            raise InvalidReplyError(revised.reason)
        revised = given if revised is None else revised
        if not output.traits.bare_validators:
            return revised, revised is answer
        try:
            return answer if is_same(revised, answer) else output.derived(revised, [(output, answer)]).value, True
        except CodecError as error:
            raise InvalidOutputError(f"what after_response gave cannot be used: {error}") from None
