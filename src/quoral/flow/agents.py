"""The steps that call a model, as data. No model library is loaded until one runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from inspect import isroutine, signature
from typing import Any, Literal, Union

from quoral.core.checks import check_count
from quoral.core.runtime import Placement
from quoral.flow.checks import check_bound, check_type
from quoral.flow.functions import MISSING, local_names, resolve
from quoral.flow.steps import Retry, Step, input_types, refuse_undo
from quoral.flow.tools import Tool, tool


class Agent(Step):
    """A model with instructions, typed inputs and a typed answer.

    Each hook takes one value, and the `Context` if it annotates a parameter so. Returning `None` changes nothing.
    `before_prompt(prompt)` may return another prompt. `after_response(answer)` may return another answer, or
    `Reject(reason)` to send it back for repair. `on_error(error)` may return a substitute answer.

    Args:
        name: The step's name.
        input: One type or a tuple of types, bound from the scope.
        output: The type of the answer.
        instructions: The system prompt.
        model: A model's name or a Pydantic AI model. By default, the app's.
        tools: Functions, workflows and Pydantic AI toolsets that the model may call.
        settings: Pydantic AI's `ModelSettings`.
        history: `True` to read and add to the shared conversation, `"read"` only to read it.
        max_history: How many of the latest exchanges it reads; by default, all. System messages are always read.
        history_tools: Whether the history that it adds and reads includes tool calls and their results.
        max_turns: The most responses that a conversation with tools may take, besides repairs.
        max_repairs: How often an invalid answer is sent back.
        before_prompt: A hook on the user message.
        after_response: A hook on the validated answer.
        on_error: A hook on the error that would fail the step.
        timeout: The longest that one attempt may take.
        retry: When to run a failed step again.

    Raises:
        TypeError: An option is of the wrong type.
        ValueError: An option is out of range, or two tools have one name.
    """

    def __init__(
        self,
        name: str,
        *,
        input: Any,
        output: Any = str,
        instructions: str = "",
        model: Any = None,
        tools: Sequence[Any] = (),
        settings: Mapping[str, Any] | None = None,
        history: bool | Literal["read"] = False,
        max_history: int | None = None,
        history_tools: bool = False,
        max_turns: int = 10,
        max_repairs: int = 2,
        before_prompt: Callable[..., Any] | None = None,
        after_response: Callable[..., Any] | None = None,
        on_error: Callable[..., Any] | None = None,
        timeout: timedelta | None = None,
        retry: Retry | None = None,
    ) -> None:
        super().__init__(name, timeout=timeout, retry=retry)
        if history is not True and history is not False and history != "read":
            raise ValueError(f'history takes True, False or "read", not {history!r}')
        check_count("max_history", max_history, least=0)
        if not history and (max_history is not None or history_tools):
            raise ValueError('max_history and history_tools need history=True or history="read"')
        self.inputs = input_types(input)
        self.output = output
        self.instructions = _text("instructions", instructions)
        self.model = check_model(model)
        self.tools = _tools(tools)
        self.settings = _settings(settings)
        self.history = history
        self.max_history = max_history
        self.history_tools = check_type("history_tools", history_tools, bool, "True or False")
        self.max_turns = _loop_bound("max_turns", max_turns)
        self.max_repairs = _loop_bound("max_repairs", max_repairs, least=0)
        self.before_prompt = check_type("before_prompt", before_prompt, Callable | None, "a function")
        self.after_response = check_type("after_response", after_response, Callable | None, "a function")
        self.on_error = check_type("on_error", on_error, Callable | None, "a function")
        hooks = [hook for hook in (before_prompt, after_response, on_error) if hook is not None]
        for hook in hooks:
            refuse_undo(hook, "an agent's hook")
        self.local_names = {name: value for hook in hooks for name, value in local_names(hook).items()}
        """What the hooks' string annotations may mention, besides their modules' names."""

    @property
    def children(self) -> tuple[tuple[Any, Placement], ...]:
        """Each workflow (or `ThisWorkflow`) among the tools, with its placement."""
        return tuple((each.target, each.placement) for each in self.tools if each.kind == "workflow")

    @property
    def max_calls(self) -> int:
        """The most answered requests in one attempt."""
        return (self.max_turns if self.tools else 1) + self.max_repairs


class PydanticAgent(Step):
    """A `pydantic_ai.Agent` as a step. A flow wraps a bare one in this by itself.

    Args:
        agent: The agent.
        name: The step's name. By default, the agent's.
        input: One type or a tuple of types. By default, the value produced just before it.
        output: The type of the answer. By default, what the agent's `output_type` gives.
        max_calls: The most requests in one attempt.
        timeout: The longest that one attempt may take.
        retry: When to run a failed step again.

    Raises:
        TypeError: `agent` is not such an agent, its output function has no return annotation, or one of its tools is
            an action with an undo.
    """

    def __init__(
        self,
        agent: Any,
        *,
        name: str | None = None,
        input: Any = None,
        output: Any = None,
        max_calls: int = 50,
        timeout: timedelta | None = None,
        retry: Retry | None = None,
    ) -> None:
        if not hasattr(agent, "output_type") or not hasattr(agent, "run"):
            raise TypeError(f"PydanticAgent takes a pydantic_ai.Agent, not {agent!r}")
        super().__init__(name or agent.name or "agent", timeout=timeout, retry=retry)
        for toolset in getattr(agent, "toolsets", ()):
            toolset.apply(_refuse_undos)
        self.agent = agent
        self.inputs = None if input is None else input_types(input)
        """`None` means the value produced just before it."""
        kinds = tuple(_kinds_of_output(agent.output_type))
        self.output = Union[tuple(map(_answer_type, kinds))] if output is None else output  # noqa: UP007
        self.validates_output = not any(map(isroutine, kinds)) and (output is None or (output,) == kinds)
        """Whether the agent itself validates its answer as `output`."""
        self.model = agent.model
        self.max_calls = _loop_bound("max_calls", max_calls)


def _refuse_undos(toolset: Any) -> None:
    tools = getattr(toolset, "tools", None)
    for each in tools.values() if isinstance(tools, dict) else ():
        refuse_undo(getattr(each, "function", None), "a pydantic_ai.Agent")


class ModelArbiter(Step):
    """A model that says whether an answer counts, by the criterion of the step that gave it.

    Args:
        name: The arbiter's name.
        prompt: Its instructions for every answer.
        criteria: For each step of the launch, what its answer must meet.
        model: A model's name or a Pydantic AI model. By default, the app's.
        settings: Pydantic AI's `ModelSettings`.

    Raises:
        TypeError: An option is of the wrong type.
        ValueError: A criterion is empty.
    """

    max_calls = 1

    def __init__(
        self,
        name: str,
        *,
        prompt: str,
        criteria: Mapping[Any, str],
        model: Any = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(name)
        if not isinstance(criteria, Mapping):
            raise TypeError(f'criteria maps each step to its criterion, as in {{skills: "..."}}, not {criteria!r}')
        self.prompt = _text("prompt", prompt)
        self.criteria = tuple((step, _criterion(step, text)) for step, text in criteria.items())
        self.model = check_model(model)
        self.settings = _settings(settings)


class ModelRouter(Step):
    """A model that picks a route by the routes' descriptions.

    Args:
        name: The router's name.
        input: One type or a tuple of types, bound from the scope.
        prompt: Instructions that come before the list of routes.
        model: A model's name or a Pydantic AI model. By default, the app's.
        settings: Pydantic AI's `ModelSettings`.

    Raises:
        TypeError: An option is of the wrong type.
    """

    max_calls = 3

    def __init__(
        self, name: str, *, input: Any, prompt: str = "", model: Any = None, settings: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(name)
        self.inputs = input_types(input)
        self.prompt = _text("prompt", prompt)
        self.model = check_model(model)
        self.settings = _settings(settings)


def check_model(model: Any) -> Any:
    """Give `model` back if it is absent, a name, a Pydantic AI model or a scripted one."""
    if model is None or isinstance(model, str) or hasattr(model, "model_id"):
        return model
    raise TypeError(
        f'model takes a name such as "openai:gpt-6.1-terra" or a Pydantic AI model, not a {type(model).__name__}'
    )


def _loop_bound(option: str, count: int, *, least: int = 1) -> int:
    return check_bound(option, count, least=least, reason="every loop is bounded")


def _text(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{option} must be text, not {value!r}")
    return value


def _criterion(step: Any, text: object) -> str:
    criterion = _text("a criterion", text)
    if not criterion.strip():
        raise ValueError(f"the criterion for {getattr(step, 'name', step)} is empty; say what its answer must meet")
    return criterion


def _settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    check_type("settings", settings, Mapping | None, 'a mapping such as {"temperature": 0}')
    copy = dict(settings or {})
    check_count('settings["max_tokens"]', copy.get("max_tokens"))
    return copy


def _tools(given: Sequence[Any]) -> tuple[Tool, ...]:
    check_type("tools", given, list | tuple, "a list")
    tools = tuple(each if isinstance(each, Tool) else tool(each) for each in given)
    for name, count in Counter(each.name for each in tools if each.name).items():
        if count > 1:
            raise ValueError(f"{count} tools are named {name!r}; rename one with tool(..., name=)")
    return tools


def _kinds_of_output(spec: Any) -> Iterator[Any]:
    """The types and output functions in the `output_type` of a Pydantic AI agent."""
    is_marker = type(spec).__module__.startswith("pydantic_ai.")
    field = next((name for name in ("output", "outputs", "output_function") if is_marker and hasattr(spec, name)), None)
    if isinstance(spec, list | tuple):
        # The step itself answers requests for approval, so they are never its output.
        for member in spec:
            if getattr(member, "__name__", "") != "DeferredToolRequests":
                yield from _kinds_of_output(member)
    elif field:
        yield from _kinds_of_output(getattr(spec, field))
    else:
        yield spec


def _answer_type(spec: Any) -> Any:
    if not isroutine(spec):
        return spec
    returns = resolve(spec, signature(spec).return_annotation, local_names(spec))
    if returns is MISSING:
        raise TypeError(f"annotate what {spec.__name__} returns, or write PydanticAgent(agent, output=...)")
    return returns
