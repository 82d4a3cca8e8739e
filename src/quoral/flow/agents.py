"""The steps that call a model, as data. No model library is loaded until one runs."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

from quoral.core.checks import check_count
from quoral.flow.steps import Retry, Step


class Agent(Step):
    """A model with instructions, typed inputs and a typed answer."""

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
        max_turns: int = 10,
        max_repairs: int = 2,
        before_prompt: Callable[..., Any] | None = None,
        after_response: Callable[..., Any] | None = None,
        on_error: Callable[..., Any] | None = None,
        timeout: timedelta | None = None,
        retry: Retry | None = None,
    ) -> None:
        super().__init__(name, timeout=timeout, retry=retry)
        check_count("max_turns", max_turns)
        check_count("max_repairs", max_repairs, least=0)
        self.inputs: tuple[Any, ...] = input if isinstance(input, tuple) else (input,)
        self.output = output
        self.instructions = instructions
        self.model = model
        self.tools = tuple(tools)
        self.settings = dict(settings or {})
        self.history = history
        self.max_turns = max_turns
        self.max_repairs = max_repairs
        self.before_prompt = before_prompt
        self.after_response = after_response
        self.on_error = on_error

    @property
    def children(self) -> tuple[tuple[Any, str], ...]:
        """Each workflow (or `ThisWorkflow`) among the tools, with its placement."""
        return ()

    @property
    def max_calls(self) -> int:
        """The most answered requests in one attempt."""
        return (self.max_turns if self.tools else 1) + self.max_repairs


class PydanticAgent(Step):
    """A `pydantic_ai.Agent` as a step. A flow wraps a bare one in this by itself."""

    def __init__(
        self,
        agent: Any,
        *,
        name: str | None = None,
        input: Any = None,
        timeout: timedelta | None = None,
        retry: Retry | None = None,
    ) -> None:
        super().__init__(name or agent.name or "agent", timeout=timeout, retry=retry)
        self.agent = agent
        self.inputs: tuple[Any, ...] | None = input if isinstance(input, tuple | None) else (input,)
        """`None` means the value produced just before it."""
        self.output = agent.output_type
        self.model = agent.model
        self.max_calls = 50


class ModelArbiter(Step):
    """A model that says whether an answer counts, by the criterion of the step that gave it."""

    def __init__(self, name: str, *, prompt: str, criteria: Mapping[Any, str], model: Any = None) -> None:
        super().__init__(name)
        self.prompt = prompt
        self.criteria = tuple(criteria.items())
        self.model = model
        self.max_calls = 1


class ModelRouter(Step):
    """A model that picks a route by the routes' descriptions."""

    def __init__(self, name: str, *, input: Any, prompt: str = "", model: Any = None) -> None:
        super().__init__(name)
        self.inputs: tuple[Any, ...] = input if isinstance(input, tuple) else (input,)
        self.prompt = prompt
        self.model = model
        self.max_calls = 3
